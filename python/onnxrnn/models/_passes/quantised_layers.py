"""Packs the LSTMs and large products of a quantised model, with the file's own integers."""

from typing import Any

import torch
from torch import Tensor, fx

from ..._operators.calls import RecurrentCall
from ..._packed import Packed, pack_call
from ..._packed.feedforward import Feedforward
from .. import _runtime
from .._graph.builder import Builder
from .._graph.values import constant_of

TARGETS = (torch.ops.onnxrnn.lstm, torch.matmul)


def weights_to_pack(integers: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Marks the weights that this pass leaves to `_freeze/stand_ins.py`."""
    return _runtime.dequantise(integers, scale, zero)


def in_place_of(layer: Tensor, exact: Tensor) -> Tensor:
    """Keeps an exact layer in the graph, beside its stand-in, until the members have names."""
    return layer


def rewrite(b: Builder, node: fx.Node) -> None:
    packed = (
        _product(*node.args[:2]) if node.target is torch.matmul else _lstm(RecurrentCall.of(node))
    )
    if packed is None:
        return
    layer, inputs = packed
    alike = (name for name, other in b.modules.items() if is_same(other, layer))
    b.modules.setdefault(name := next(alike, f"_packed_{len(b.modules)}"), layer)
    node.op, node.target, node.args, node.kwargs = "call_module", name, inputs, {}


def is_same(other: Any, layer: Packed) -> bool:
    return getattr(other, "form", None) == layer.form and torch.equal(other.packed, layer.packed)


def _read(node: Any, terms_axis: int) -> tuple[Tensor, Tensor] | None:
    if getattr(node, "target", None) is not _runtime.dequantise:
        return None
    return grid_of([constant_of(each) for each in node.args], terms_axis)


def grid_of(parts: list[Any], terms_axis: int) -> tuple[Tensor, Tensor] | None:
    """The weights, and the scale and zero point, as a signed byte's, of each of their sums."""
    if any(each is None for each in parts) or parts[0].dtype not in (torch.int8, torch.uint8):
        return None
    integers, scale, zero = parts
    weights = _runtime.dequantise(*parts)
    if weights.dtype != torch.float32 or weights.shape != integers.shape or weights.dim() < 2:
        return None
    shifted = zero.float() - 128 * (integers.dtype == torch.uint8)
    grid = torch.stack([each.expand_as(weights) for each in (scale, shifted)], -1)
    first = grid.narrow(terms_axis - 1, 0, 1)
    return (weights, first.contiguous()) if weights.numel() and (grid == first).all() else None


def _product(x: Any, right: Any) -> tuple[Packed, tuple[Any, ...]] | None:
    if (read := _read(right, -2)) is None or read[0].dim() != 2:
        return None
    layer = Feedforward.read(read[0].t())
    packed = layer and layer.is_large and layer.pack(torch.int8, False, [read[1]])
    return (packed, (x,)) if packed else None


def _lstm(call: Any) -> tuple[Packed, tuple[Any, ...]] | None:
    given = call.weights
    W, R = _read(given["W"], -1), _read(given["R"], -1)
    others = {name: constant_of(given[name]) for name in ("B", "P") if name in given}
    if W is None or R is None or any(each is None for each in others.values()):
        return None
    tensors = {"W": W[0], "R": R[0]} | others
    layer = pack_call("lstm", tensors, torch.int8, call.attributes, [W[1], R[1]])
    return layer, call.inputs
