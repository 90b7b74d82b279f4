"""Find the first node that TensorRT gets wrong in an ONNX model."""
