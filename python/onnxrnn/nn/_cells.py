"""Single steps, on the cells' own weights or on packed ones. `torch.save`'s files name these."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from onnxrnn import _shortcuts
from onnxrnn._packed import Packed, pack
from onnxrnn.nn._tools import Replacement, as_leaf, is_symbolic

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CELL_LAYOUT = 4  # of the packed operators
_LARGE_GATE, _MANY_ROWS = 2**16, 32  # one step cannot repay packing so many weights


def _with_batch(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.unsqueeze(0)


def _is_unbatched(input: Tensor) -> bool:
    if not torch.jit.is_scripting() and not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    rank = input.dim()
    if rank != 2 and rank != 1:
        raise ValueError(f"input must be [N, I] or [I], got shape {list(input.shape)}")
    return rank == 1


def _check_pair(hx: Any) -> None:
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise TypeError(f"hx must be a pair of Tensors (h_0, c_0), got {type(hx).__name__}")


def _weights_of(cell: Any) -> list[Any]:
    """On every call: pruning, parametrizations and functional_call all replace the tensors."""
    own = cell._parameters
    return [own[name] if name in own else getattr(cell, name) for name in WEIGHTS]


class _TwoStates(Replacement):
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx)
            if hx is not None:
                _check_pair(hx)
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        if not _is_unbatched(input):
            return self._step(input, h, c)
        h_1, c_1 = self._step(input.unsqueeze(0), _with_batch(h), _with_batch(c))
        return h_1.squeeze(0), c_1.squeeze(0)

    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class _OneState(Replacement):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a whole condition
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx)
        if not _is_unbatched(input):
            return self._step(input, hx)
        return self._step(input.unsqueeze(0), _with_batch(hx)).squeeze(0)

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        raise NotImplementedError


class LSTMCell(_TwoStates, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            if _suits_torch(self, x) and (h is None) == (c is None):
                return nn.LSTMCell.forward(self, x, None if h is None else (h, c))  # type: ignore[arg-type]
            return _shortcuts.nn_lstm_cell(x, h, c, *_weights_of(self))
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return torch.ops.onnxrnn.nn_lstm_cell(x, h, c, *weights)


class GRUCell(_OneState, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            if _suits_torch(self, x):
                return nn.GRUCell.forward(self, x, h)
            return _shortcuts.nn_gru_cell(x, h, *_weights_of(self))
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return torch.ops.onnxrnn.nn_gru_cell(x, h, *weights)


class RNNCell(_OneState, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            if _suits_torch(self, x):
                return nn.RNNCell.forward(self, x, h)
            return _shortcuts.nn_rnn_cell(x, h, *_weights_of(self), self.nonlinearity)
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return torch.ops.onnxrnn.nn_rnn_cell(x, h, *weights, self.nonlinearity)


def _suits_torch(cell: Any, x: Tensor) -> bool:
    """On a GPU, torch has fused cells of its own. Large products are the BLAS library's."""
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):  # which must not round the states
        return not torch.compiler.is_compiling()
    return (
        cell.hidden_size * (cell.hidden_size + cell.input_size) >= _LARGE_GATE
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and (torch.is_grad_enabled() or x.size(0) >= _MANY_ROWS)
    )


def pack_cell(cell: Any, weights: torch.dtype) -> None:
    """Turns a cell of torch.nn or onnxrnn.nn into a packed one, in place."""
    is_lstm = isinstance(cell, nn.LSTMCell)
    op = "nn_lstm" if is_lstm else "nn_gru" if isinstance(cell, nn.GRUCell) else "nn_rnn"
    absent = dict.fromkeys(["lengths", "h_0", *["c_0"] * is_lstm])
    keywords = {"nonlinearity": cell.nonlinearity} if op == "nn_rnn" else {}
    packed = pack(op, absent, dict(zip(WEIGHTS, _weights_of(cell), strict=True)), weights, keywords)
    for name in WEIGHTS:
        del cell._parameters[name]
    cell.__class__ = FrozenLSTMCell if is_lstm else FrozenRNNCell
    cell.form = cell.hidden_size, cell.hidden_size, 1, _CELL_LAYOUT, False
    cell.register_buffer("packed", packed)


class FrozenLSTMCell(_TwoStates, Packed):
    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            packed = self._buffers["packed"]
            return _shortcuts.packed_lstm(x, None, h, c, packed, *self.form, None, None)[1:]
        return torch.ops.onnxrnn._packed_lstm(x, None, h, c, self.packed, *self.form)[1:]


class FrozenRNNCell(_OneState, Packed):
    """A GRU's too."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            packed = self._buffers["packed"]
            return _shortcuts.packed_rnn(x, None, h, None, packed, *self.form, None, None)[1]
        return torch.ops.onnxrnn._packed_rnn(x, None, h, None, self.packed, *self.form)[1]
