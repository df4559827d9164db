"""libnd4j's recurrent operators, with its tensor layouts, so that its weights load unchanged.

T is the number of steps, N the batch, I the input size, H the hidden size, Q the projection size
and K an SRU's width. Pass options by keyword; they are not keyword-only because TorchScript could
not compile that. A wrong shape or dtype raises RuntimeError, and a wrong option ValueError.
"""

from onnxrnn.nd4j._gru import gru, gru_cell
from onnxrnn.nd4j._lstm import lstm, lstm_block, lstm_block_cell, lstm_cell
from onnxrnn.nd4j._rnn import (
    dynamic_bidirectional_rnn,
    dynamic_rnn,
    static_bidirectional_rnn,
    static_rnn,
)
from onnxrnn.nd4j._sru import sru, sru_bi, sru_cell

__all__ = [
    "dynamic_bidirectional_rnn",
    "dynamic_rnn",
    "gru",
    "gru_cell",
    "lstm",
    "lstm_block",
    "lstm_block_cell",
    "lstm_cell",
    "sru",
    "sru_bi",
    "sru_cell",
    "static_bidirectional_rnn",
    "static_rnn",
]
