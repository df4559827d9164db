"""What the three layers share: their weights, dropout, and the calls that torch.nn runs best.

TorchScript compiles all of this but the `is_scripting()` branches that it does not take.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn._torch.capture import is_compiling
from onnxrnn._torch.scripting import is_scripting, is_tracing
from onnxrnn.nn._forward import Forward
from onnxrnn.nn._packing import packed_rows
from onnxrnn.nn._tools import is_traced_for_onnx, look_up

# One direction's weight_ih, weight_hh, bias_ih, bias_hh and weight_hr.
Weights = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]
# The same for a reverse direction, which may be absent.
ReverseWeights = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def _dropout(x: Tensor, p: float, batch_first: bool, rows: Tensor | None) -> Tensor:
    """Draws in torch.nn's order, by time and without padding, so a seed drops the same units."""
    if rows is not None:
        kept = torch.dropout(packed_rows(x, rows), p, True)
        return x.flatten(0, 1).index_copy(0, rows, kept).view_as(x)
    if batch_first:
        return torch.dropout(x.transpose(0, 1).contiguous(), p, True).transpose(0, 1)
    return torch.dropout(x, p, True)


def belongs_to_torch(input: Any) -> bool:
    """Whether torch.nn's own call is the best.

    With cuDNN it runs all layers at once, and only it can export a PackedSequence to ONNX.
    """
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    if not data.is_cuda or is_compiling() or is_tracing():
        return is_packed and is_traced_for_onnx()
    return data.numel() > 0


class Stack(Forward, torch.nn.RNNBase):
    """The base of the layers.

    They cannot derive from `torch.nn.LSTM`, `GRU` or `RNN`: `torch.compile` refuses to trace any
    instance of those. They hold no state beyond those classes', so `accelerate` only changes a
    module's class.
    """

    def _between_layers(self, x: Tensor, batch_first: bool, rows: Tensor | None) -> Tensor:
        if self.training and self.dropout > 0:
            return _dropout(x, self.dropout, batch_first, rows)
        return x

    def _handed_over(self, input: Any, hx: Any) -> Any:
        if not belongs_to_torch(input):
            return None
        return getattr(torch.nn, self.mode.partition("_")[0]).forward(self, input, hx)

    def _weights_of_layer(self, layer: int) -> tuple[Weights, ReverseWeights]:
        absent: ReverseWeights = (None, None, None, None, None)
        if self.bidirectional:
            return self._weights(2 * layer), self._weights(2 * layer + 1)
        return self._weights(layer), absent

    def _weights(self, index: int) -> Weights:
        """The weights of one direction of one layer, which are counted as the states are."""
        names = self._all_weights[index]
        if not is_scripting():
            own = look_up(self, names)
        else:
            own = self._flat_weights[index * len(names) : (index + 1) * len(names)]
        projection = own[-1] if self.proj_size > 0 else None
        if self.bias:
            return own[0], own[1], own[2], own[3], projection
        return own[0], own[1], None, None, projection

    def __prepare_scriptable__(self) -> Any:
        computed = [name for name in self._flat_weights_names if name not in self._parameters]
        if computed:
            raise RuntimeError(
                f"cannot script a layer whose {computed[0]} is not a Parameter, as the script would"
                " keep today's value: remove its parametrization, weight norm or pruning, or trace"
            )
        self._flat_weights = look_up(self, self._flat_weights_names)
        return super().__prepare_scriptable__()
