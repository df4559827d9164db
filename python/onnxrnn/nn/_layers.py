"""The three layers: their constructors and their operators. `torch.save`'s files name them."""

import torch
from torch import Tensor, nn

from onnxrnn._operators import shortcuts
from onnxrnn.nn._calls import Flags, Results
from onnxrnn.nn._forward import OneState, TwoStates
from onnxrnn.nn._stack import Stack


class LSTM(TwoStates, Stack, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, parameters and results.

    Beyond it, `forward` takes `lengths`: one int32 or int64 in [0, T] for each row of a padded
    batch, in any order. The output is 0 past a row's length, and the final states are those at its
    length, or 0 if that is 0. It also takes `resets` and `mask`, as `onnxrnn.lstm` does.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)

    def _run_layer(
        self,
        layer: int,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        forward, reverse = self._weights_of_layer(layer)
        return shortcuts.nn_lstm(x, lengths, h, c, *forward, *reverse, batch_first, *flags)


class GRU(OneState, Stack, nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters and results, and more as in LSTM."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)

    def _run_layer(
        self,
        layer: int,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        forward, reverse = self._weights_of_layer(layer)
        arguments = (x, lengths, h, *forward[:4], *reverse[:4], batch_first, *flags)
        y, h_n = shortcuts.nn_gru(*arguments)
        return y, h_n, None


class RNN(OneState, Stack, nn.RNN):
    """`torch.nn.RNN`, with the same arguments, parameters and results, and more as in LSTM."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        options = (num_layers, nonlinearity, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)

    def _run_layer(
        self,
        layer: int,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        forward, reverse = self._weights_of_layer(layer)
        # As in torch.nn, `mode` decides, whatever `nonlinearity` is later set to.
        nonlinearity = "relu" if self.mode == "RNN_RELU" else "tanh"
        arguments = (x, lengths, h, *forward[:4], *reverse[:4], batch_first, nonlinearity, *flags)
        y, h_n = shortcuts.nn_rnn(*arguments)
        return y, h_n, None
