"""What the three layers share: their weights, and the loop over layers.

TorchScript compiles all of this but the `torch.jit.is_scripting()` branches that it does not take.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn.nn._calls import Calls, Flags, Results
from onnxrnn.nn._packing import packed_rows
from onnxrnn.nn._tools import is_traced_for_onnx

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
    if not data.is_cuda or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return is_packed and is_traced_for_onnx()
    return data.numel() > 0


class Stack(Calls, torch.nn.RNNBase):
    """The base of the layers.

    They cannot derive from `torch.nn.LSTM`, `GRU` or `RNN`: `torch.compile` refuses to trace any
    instance of those. They hold no state beyond those classes', so `accelerate` only changes a
    module's class.
    """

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
        raise NotImplementedError

    def _run_layers(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        rows: Tensor | None,
        flags: Flags,
    ) -> Results:
        absent: ReverseWeights = (None, None, None, None, None)
        if self.num_layers == 1:
            reverse = self._weights(1) if self.bidirectional else absent
            return self._run_layer(x, lengths, h, c, self._weights(0), reverse, batch_first, flags)

        each_h = None if h is None else h.chunk(self.num_layers)
        each_c = None if c is None else c.chunk(self.num_layers)
        all_h: list[Tensor] = []
        all_c: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout > 0:
                x = _dropout(x, self.dropout, batch_first, rows)
            x, h_n, c_n = self._run_layer(
                x,
                lengths,
                None if each_h is None else each_h[layer],
                None if each_c is None else each_c[layer],
                self._weights(2 * layer if self.bidirectional else layer),
                self._weights(2 * layer + 1) if self.bidirectional else absent,
                batch_first,
                flags,
            )
            all_h.append(h_n)
            if c_n is not None:
                all_c.append(c_n)
        return x, torch.cat(all_h), torch.cat(all_c) if len(all_c) > 0 else None

    def _weights(self, index: int) -> Weights:
        """The weights of one direction of one layer, which are counted as the states are."""
        names = self._all_weights[index]
        if not torch.jit.is_scripting():
            own = self._look_up(names)
        else:
            own = self._flat_weights[index * len(names) : (index + 1) * len(names)]
        projection = own[-1] if self.proj_size > 0 else None
        if self.bias:
            return own[0], own[1], own[2], own[3], projection
        return own[0], own[1], None, None, projection

    def _look_up(self, names: list[str]) -> list[Any]:
        # On every call: pruning, parametrizations and functional_call all replace the tensors.
        parameters = self._parameters
        return [parameters[name] if name in parameters else getattr(self, name) for name in names]

    def __prepare_scriptable__(self) -> "Stack":
        computed = [name for name in self._flat_weights_names if name not in self._parameters]
        if computed:
            raise RuntimeError(
                f"cannot script a layer whose {computed[0]} is not a Parameter, as the script would"
                " keep today's value: remove its parametrization, weight norm or pruning, or trace"
            )
        self._flat_weights = self._look_up(self._flat_weights_names)
        return super().__prepare_scriptable__()
