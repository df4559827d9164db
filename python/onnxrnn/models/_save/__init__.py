"""Writes a module as TorchScript, as an exported program or as ONNX."""
