"""Turns ONNX nodes into calls in an FX graph."""
