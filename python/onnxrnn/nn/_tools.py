"""What keeps the tools that know torch.nn's layers working with ours, or makes them say why not."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from onnxrnn._torch.modules import has_forward_hooks, own_parameters
from onnxrnn._torch.scripting import is_tracing


class Replacement(torch.nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and isinstance(self, torch.nn.RNNBase | torch.nn.RNNCellBase):
            warnings.warn(
                "torch.ao's quantisation passes over onnxrnn's layers. Call onnxrnn.restore first, "
                "or use onnxrnn.freeze(model, weights=torch.int8).",
                stacklevel=2,
            )
        super().__setattr__(name, value)


def look_up(module: torch.nn.Module, names: Sequence[str]) -> list[Any]:
    """On every call: pruning, parametrizations and functional_call all replace the weights."""
    own = own_parameters(module)
    return [own[name] if name in own else getattr(module, name) for name in names]


def with_batch(x: Tensor | None, axis: int) -> Tensor | None:
    return None if x is None else x.unsqueeze(axis)


def widened(state: Tensor | None, x: Tensor) -> Tensor | None:
    """A state that autocast has made may go on into a call in float32."""
    if not isinstance(state, Tensor) or not isinstance(x, Tensor) or state.dtype == x.dtype:
        return state
    is_half = state.dtype == torch.bfloat16 or state.dtype == torch.float16
    return state.float() if is_half and x.dtype == torch.float32 else state


def is_symbolic(input: Any, hx: Any) -> bool:
    if type(input) is torch.Tensor and (hx is None or type(hx) is torch.Tensor):
        return False
    return _proxy_in(input) is not None or _proxy_in(hx) is not None


def _proxy_in(value: Any) -> Any:
    for each in value if isinstance(value, tuple) else (value,):
        if isinstance(each, fx.Proxy):
            return each
    return None


def as_leaf(layer: torch.nn.Module, input: Any, *others: Any) -> Any:
    """torch.fx keeps a call of one of torch.nn's layers whole, so ours do the same."""
    tracer = _proxy_in((_proxy_in(input), _proxy_in(others[0]))).tracer
    path = tracer.path_of_module(layer)
    if not path or has_forward_hooks(layer):
        raise fx.proxy.TraceError(
            "an onnxrnn layer that is the root or has hooks cannot be traced: name its class in "
            "the tracer's is_leaf_module, or call onnxrnn.restore first"
        )
    arguments = [input, *others]
    while arguments[-1] is None:  # so that the graph still runs after `restore`
        arguments.pop()
    return tracer.create_proxy("call_module", path, tuple(arguments), {})


def is_traced_for_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return is_tracing() and onnx is not None and onnx.is_in_onnx_export()
