"""What keeps the tools that know torch.nn's layers working with ours, or makes them say why not."""

import sys
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import fx


class Replacement(torch.nn.Module):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and isinstance(self, torch.nn.RNNBase | torch.nn.RNNCellBase):
            warnings.warn(
                "torch.ao's quantisation passes over onnxrnn's layers. Call onnxrnn.restore first, "
                "or use onnxrnn.freeze(model, weights=torch.int8).",
                stacklevel=2,
            )
        super().__setattr__(name, value)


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
    if not path or layer._forward_hooks or layer._forward_pre_hooks:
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
    return torch.jit.is_tracing() and onnx is not None and onnx.is_in_onnx_export()


def register_flop_formulas(flop_counter: ModuleType) -> None:
    """Two for each multiply-add of the products, padding and skipped steps included."""
    for name in ("lstm", "gru", "rnn", "extended_lstm", "sru"):
        _register(flop_counter, name)
    for kind in ("lstm", "gru", "rnn"):
        _register(flop_counter, f"nn_{kind}")
        _register(flop_counter, f"nn_{kind}_cell")


def _register(flop_counter: ModuleType, name: str) -> None:
    op = getattr(torch.ops.onnxrnn, name)
    parameters = [each.name for each in op.default._schema.arguments]

    def products(args: Any) -> list[tuple[int, int]]:
        """Each matrix's position and its count."""
        return [
            (position, 2 * args[0].shape[:-1].numel() * x.numel())
            for position, (key, x) in enumerate(zip(parameters, args, strict=False))
            if x is not None and (key in ("W", "R", "projection") or key.startswith("weight_"))
        ]

    def forward(*args: Any, **_: Any) -> int:
        return sum(count for _, count in products(args))

    def backward(_: Any, needed: int, *args: Any, **__: Any) -> int:
        def passes(position: int) -> int:  # for its own gradient, and for its operand's
            is_input = parameters[position] == "W" or "weight_ih" in parameters[position]
            return (needed >> position & 1) + (needed & 1 if is_input else 1)

        return sum(count * passes(position) for position, count in products(args))

    flop_counter.register_flop_formula(op, get_raw=True)(forward)
    backward_op = getattr(torch.ops.onnxrnn, f"_{name}_backward")
    flop_counter.register_flop_formula(backward_op, get_raw=True)(backward)
