"""What the three layers share: their weights, and the calls that torch.nn runs best.

TorchScript compiles all of this but the `is_scripting()` branches that it does not take.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from onnxrnn import _C
from onnxrnn._torch import pytree, transforms
from onnxrnn._torch.capture import is_compiling, let_dynamo_trace_recurrent_layers
from onnxrnn._torch.modules import lists_its_parameters, weights_in_use
from onnxrnn._torch.scripting import is_scripting, is_tracing
from onnxrnn.nn._forward import Forward
from onnxrnn.nn._tools import is_traced_for_onnx, look_up

# One direction's weight_ih, weight_hh, bias_ih, bias_hh and weight_hr.
Weights = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]
# The same for a reverse direction, which may be absent.
ReverseWeights = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]

_HAS_AMX = _C.torch_uses_amx()


def belongs_to_torch(input: Any) -> bool:
    """Whether torch.nn's own call is the best.

    With cuDNN it runs all layers at once, and only it can export a PackedSequence to ONNX.
    """
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    if not data.is_cuda or is_compiling() or is_tracing():
        return is_packed and is_traced_for_onnx()
    return data.numel() > 0 and not transforms.are_active()  # cuDNN's call has no rule for them


def _suits_amx(stack: Any, input: Any) -> bool:
    """torch multiplies bfloat16 on Intel's matrix unit. Only its plain LSTM is one call there, so
    the other layers need steps that are long beside their overhead."""
    if not isinstance(input, Tensor) or input.dim() != 3 or not input.is_cpu or is_compiling():
        return False
    dtype = input.dtype
    if dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    if dtype != torch.bfloat16 or input.numel() == 0 or is_tracing() or transforms.are_active():
        return False
    rows = input.size(0 if stack.batch_first else 1)
    is_one_call = stack.mode == "LSTM" and not stack.proj_size
    return rows >= 4 and rows * stack.hidden_size**2 >= (2**15 if is_one_call else 2**21)


def _listed_weights(stack: Any, first: int, count: int) -> list[Any]:
    """As torch's own `forward` finds them, which brings its list up to date once in a call."""
    if is_dynamo_compiling() or not lists_its_parameters(stack):
        if is_compiling():  # which puts its own tensors in the parameters' places only
            return look_up(stack, stack._flat_weights_names[first : first + count])
        if first == 0:
            weights_in_use(stack)
    return stack._flat_weights[first : first + count]


class _ComputedWeights(list[Any]):
    """Its copy is a plain list without the autograd graph, which `copy.deepcopy` refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([x if x is None or x.is_leaf else x.detach() for x in self],)


class Stack(Forward, torch.nn.RNNBase):
    """The base of the layers.

    They hold no state beyond torch.nn's classes', so `accelerate` only changes a module's class.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        let_dynamo_trace_recurrent_layers()
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        let_dynamo_trace_recurrent_layers()
        super().__setstate__(state)

    def _init_flat_weights(self) -> None:
        super()._init_flat_weights()
        if any(x is not None and not x.is_leaf for x in self._flat_weights):
            self._flat_weights = _ComputedWeights(self._flat_weights)

    def _handed_over(self, input: Any, hx: Any) -> Any:
        if _HAS_AMX and _suits_amx(self, input):
            return pytree.tree_map(Tensor.bfloat16, super().forward(input, hx))  # as ours are
        return super().forward(input, hx) if belongs_to_torch(input) else None

    def _weights_of_layer(self, layer: int) -> tuple[Weights, ReverseWeights]:
        # From the settings, as in torch: a model may lower num_layers to run its first layers only.
        each = (4 if self.bias else 2) + (1 if self.proj_size > 0 else 0)
        count = 2 * each if self.bidirectional else each
        if not is_scripting():
            own = _listed_weights(self, layer * count, count)
        else:
            own = self._flat_weights[layer * count : (layer + 1) * count]
        if self.bidirectional:
            return self._as_operands(own[:each]), self._as_operands(own[each:])
        absent: ReverseWeights = (None, None, None, None, None)
        return self._as_operands(own), absent

    def _as_operands(self, own: list[Tensor]) -> Weights:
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
