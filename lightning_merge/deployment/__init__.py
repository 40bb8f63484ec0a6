"""A model on its way to where it is served: as one ONNX graph, or on the Hugging Face Hub."""
