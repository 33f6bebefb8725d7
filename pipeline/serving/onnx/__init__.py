"""A model as one ONNX graph, from raw values to its final output."""
