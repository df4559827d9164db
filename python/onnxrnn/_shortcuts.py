"""Cheaper eager calls of the operators that run one frame at a time. Each takes all arguments.

TorchScript and Dynamo cannot see into these, so callers give them `torch.ops` instead.
"""

import torch

from onnxrnn import _C

_ops = torch.ops.onnxrnn
packed_lstm = _C.shortcut_to(_ops._packed_lstm.default)
packed_rnn = _C.shortcut_to(_ops._packed_rnn.default)
packed_feedforward = _C.shortcut_to(_ops._packed_feedforward.default)
nn_lstm = _C.shortcut_to(_ops.nn_lstm.default)
nn_gru = _C.shortcut_to(_ops.nn_gru.default)
nn_rnn = _C.shortcut_to(_ops.nn_rnn.default)
nn_lstm_cell = _C.shortcut_to(_ops.nn_lstm_cell.default)
nn_gru_cell = _C.shortcut_to(_ops.nn_gru_cell.default)
nn_rnn_cell = _C.shortcut_to(_ops.nn_rnn_cell.default)
