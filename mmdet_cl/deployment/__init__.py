"""Export to ONNX. Importing a submodule may import ``onnx``."""
