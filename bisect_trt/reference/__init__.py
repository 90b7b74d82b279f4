"""The right answers: ONNX Runtime node by node, with rounding simulated on request."""
