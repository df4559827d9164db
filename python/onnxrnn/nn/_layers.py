"""The three layers: their constructors, their calls and their operators.

GRU and RNN cannot share a `forward`: TorchScript finds overloads by the name of their class.
"""

from typing import overload

import torch
from torch import Tensor
from torch._jit_internal import _overload_method
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from onnxrnn import _shortcuts
from onnxrnn.nn._calls import Flags, Results, check_types
from onnxrnn.nn._stack import ReverseWeights, Stack, Weights, belongs_to_torch
from onnxrnn.nn._tools import as_leaf, is_symbolic


class LSTM(Stack):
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
        super().__init__("LSTM", input_size, hidden_size, *options, device=device, dtype=dtype)

    # torch.nn.LSTM.forward calls these, and so do some models.
    check_forward_args = torch.nn.LSTM.check_forward_args  # type: ignore[assignment]
    get_expected_cell_size = torch.nn.LSTM.get_expected_cell_size
    permute_hidden = torch.nn.LSTM.permute_hidden  # type: ignore[assignment]

    @overload  # type: ignore[misc]
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        pass

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        pass

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Returns the output, packed if the input is, and (h_n, c_n)."""
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            check_types(self, input, hx, lengths, resets, mask)
            if lengths is None and resets is None and mask is None and belongs_to_torch(input):
                return torch.nn.LSTM.forward(self, input, hx)  # type: ignore[call-overload]
        h = None if hx is None else hx[0]
        c = None if hx is None else hx[1]
        if isinstance(input, PackedSequence):
            output, h_n, c_n = self._run_packed(input, h, c, lengths, (resets, mask))
        else:
            output, h_n, c_n = self._run_tensor(input, h, c, lengths, (resets, mask))
        assert c_n is not None
        return output, (h_n, c_n)

    def _run_layer(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        forward: Weights,
        reverse: ReverseWeights,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            return _shortcuts.nn_lstm(x, lengths, h, c, *forward, *reverse, batch_first, *flags)
        return torch.ops.onnxrnn.nn_lstm(x, lengths, h, c, *forward, *reverse, batch_first, *flags)


class GRU(Stack):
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
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)

    @overload  # type: ignore[misc]
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, packed if the input is, and h_n."""
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            check_types(self, input, hx, lengths, resets, mask)
            if lengths is None and resets is None and mask is None and belongs_to_torch(input):
                return torch.nn.GRU.forward(self, input, hx)  # type: ignore[call-overload]
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx, None, lengths, (resets, mask))[:2]
        else:
            return self._run_tensor(input, hx, None, lengths, (resets, mask))[:2]

    def _run_layer(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        forward: Weights,
        reverse: ReverseWeights,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        arguments = (x, lengths, h, *forward[:4], *reverse[:4], batch_first, *flags)
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            return _shortcuts.nn_gru(*arguments) + (None,)  # noqa: RUF005
        y, h_n = torch.ops.onnxrnn.nn_gru(*arguments)
        return y, h_n, None


class RNN(Stack):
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
        mode = f"RNN_{nonlinearity.upper()}"
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(mode, input_size, hidden_size, *options, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity

    @overload  # type: ignore[misc]
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, packed if the input is, and h_n."""
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            check_types(self, input, hx, lengths, resets, mask)
            if lengths is None and resets is None and mask is None and belongs_to_torch(input):
                return torch.nn.RNN.forward(self, input, hx)  # type: ignore[call-overload]
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx, None, lengths, (resets, mask))[:2]
        else:
            return self._run_tensor(input, hx, None, lengths, (resets, mask))[:2]

    def _run_layer(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        forward: Weights,
        reverse: ReverseWeights,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        # As in torch.nn, `mode` decides, whatever `nonlinearity` is later set to.
        nonlinearity = "relu" if self.mode == "RNN_RELU" else "tanh"
        arguments = (x, lengths, h, *forward[:4], *reverse[:4], batch_first, nonlinearity, *flags)
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            return _shortcuts.nn_rnn(*arguments) + (None,)  # noqa: RUF005
        y, h_n = torch.ops.onnxrnn.nn_rnn(*arguments)
        return y, h_n, None
