"""Drop-in replacements for `torch.nn.LSTM`, `GRU` and `RNN`."""

from onnxrnn.nn._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN"]
