"""Reads a model: its file, signature, tensors and names."""
