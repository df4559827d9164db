"""Drop-in replacements for `torch.nn`'s recurrent layers and cells."""

from onnxrnn._imports import when_imported as _when_imported
from onnxrnn.nn import _accelerate, _tools
from onnxrnn.nn._cells import GRUCell, LSTMCell, RNNCell
from onnxrnn.nn._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_when_imported("torch.utils.flop_counter", _tools.register_flop_formulas)
_when_imported("opacus.validators", _accelerate.register_with_opacus)
