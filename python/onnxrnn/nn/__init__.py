"""Drop-in replacements for `torch.nn`'s recurrent layers and cells."""

from onnxrnn._process.imports import when_imported as _when_imported
from onnxrnn.nn import _accelerate
from onnxrnn.nn._cells import GRUCell, LSTMCell, RNNCell
from onnxrnn.nn._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_when_imported("opacus.validators", _accelerate.register_with_opacus)
