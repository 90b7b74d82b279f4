"""Loading, indexing, cutting and rewriting ONNX graphs."""
