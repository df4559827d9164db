"""Single steps, on the cells' own weights or on packed ones. `torch.save`'s files name these."""

# TorchScript skips a block only if its whole condition is `not is_scripting()`.
# ruff: noqa: SIM102

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from onnxrnn._operators import shortcuts
from onnxrnn._packed import Packed, pack_torch_layer, storage_type_of
from onnxrnn._torch.capture import is_compiling
from onnxrnn._torch.scripting import is_scripting, is_tracing
from onnxrnn.nn._sealed import Sealed, seal
from onnxrnn.nn._tools import Replacement, as_leaf, is_symbolic, look_up, widened, with_batch

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_CELL_LAYOUT = 4  # of the packed operators
# Our backward pass packs the weights in each call, which so few rows cannot repay.
_LARGE_GATE, _FEW_ROWS = 200_000, 2


def _is_unbatched(input: Tensor) -> bool:
    if not is_scripting() and not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    rank = input.dim()
    if rank != 2 and rank != 1:
        raise ValueError(f"input must be [N, I] or [I], got shape {list(input.shape)}")
    return rank == 1


def _check_pair(hx: Any) -> None:
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise TypeError(f"hx must be a pair of Tensors (h_0, c_0), got {type(hx).__name__}")


class _TwoStates(Replacement):
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if not is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx)
            if hx is not None:
                _check_pair(hx)
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        h, c = widened(h, input), widened(c, input)
        if not _is_unbatched(input):
            return self._step(input, h, c)
        h_1, c_1 = self._step(input.unsqueeze(0), with_batch(h, 0), with_batch(c, 0))
        return h_1.squeeze(0), c_1.squeeze(0)

    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class _OneState(Replacement):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if not is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx)
        hx = widened(hx, input)
        if not _is_unbatched(input):
            return self._step(input, hx)
        return self._step(input.unsqueeze(0), with_batch(hx, 0)).squeeze(0)

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        raise NotImplementedError


class _OwnWeights(Replacement, nn.RNNCellBase):
    def _weights_of_cell(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        if not is_scripting():
            return look_up(self, WEIGHTS)  # type: ignore[return-value]
        return self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh


class LSTMCell(_TwoStates, _OwnWeights, nn.LSTMCell):
    """`torch.nn.LSTMCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        if not is_scripting():
            if _suits_torch(self, x) and (h is None) == (c is None):
                return nn.LSTMCell.forward(self, x, None if h is None else (h, c))  # type: ignore[arg-type]
        return shortcuts.nn_lstm_cell(x, h, c, *self._weights_of_cell())


class GRUCell(_OneState, _OwnWeights, nn.GRUCell):
    """`torch.nn.GRUCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        if not is_scripting():
            if _suits_torch(self, x):
                return nn.GRUCell.forward(self, x, h)
        return shortcuts.nn_gru_cell(x, h, *self._weights_of_cell())


class RNNCell(_OneState, _OwnWeights, nn.RNNCell):
    """`torch.nn.RNNCell`, with the same arguments, parameters and results."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        if not is_scripting():
            if _suits_torch(self, x):
                return nn.RNNCell.forward(self, x, h)
        return shortcuts.nn_rnn_cell(x, h, *self._weights_of_cell(), self.nonlinearity)


def _suits_torch(cell: Any, x: Tensor) -> bool:
    """On a GPU, torch has fused cells of its own. Autocast must not round the states."""
    if is_dynamo_compiling():
        return False
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return not is_compiling()
    return (
        cell.hidden_size * (cell.hidden_size + cell.input_size) >= _LARGE_GATE
        and torch.is_grad_enabled()
        and not (is_compiling() or is_tracing())
        and x.size(0) <= _FEW_ROWS
    )


def pack_cell(cell: Any, storage: torch.dtype, is_part: bool) -> None:
    """Turns a cell of torch.nn or onnxrnn.nn into a packed one, in place."""
    pairs = zip(WEIGHTS, look_up(cell, WEIGHTS), strict=True)
    weights = {name: weight for name, weight in pairs if weight is not None}
    cell.form = cell.hidden_size, cell.hidden_size, 1, _CELL_LAYOUT, False
    cell.register_buffer("packed", _packed_cell(cell, weights, storage))
    front = FrozenLSTMCell if isinstance(cell, nn.LSTMCell) else FrozenRNNCell
    seal(cell, front, list(weights), is_part)


def _packed_cell(cell: Any, weights: dict[str, Tensor], storage: Any) -> Tensor:
    if isinstance(cell, nn.RNNCell):
        return pack_torch_layer(f"RNN_{cell.nonlinearity}", weights, storage)
    return pack_torch_layer("LSTM" if isinstance(cell, nn.LSTMCell) else "GRU", weights, storage)


class _FrozenCell(Sealed, Packed):
    _SETTINGS = ("hidden_size", "nonlinearity")

    def _packed_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"packed": _packed_cell(self, weights, storage_type_of(self.packed))}


class FrozenLSTMCell(_TwoStates, _FrozenCell):
    def _step(self, x: Tensor, h: Tensor | None, c: Tensor | None) -> tuple[Tensor, Tensor]:
        return shortcuts.packed_lstm(x, None, h, c, self._packed_bytes(), *self.form, None, None)[
            1:
        ]


class FrozenRNNCell(_OneState, _FrozenCell):
    """A GRU's too."""

    def _step(self, x: Tensor, h: Tensor | None) -> Tensor:
        return shortcuts.packed_rnn(x, None, h, None, self._packed_bytes(), *self.form, None, None)[
            1
        ]
