"""Ends the model's graph. No output shares memory with an input, the module or another output."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ..._operators.calls import ONNX_OPERATORS
from .. import _runtime
from .._graph.builder import Builder
from .._graph.moves import viewed_node
from .._graph.values import OTHER_TYPE, Value, dtype_of

# Calls that always give a new tensor. The result of any other is copied, to be safe.
_ALLOCATING = {F.batch_norm, F.linear, F.relu} | {
    getattr(torch, name)
    for name in """add argmax cat clamp conv1d conv2d conv_transpose1d conv_transpose2d div
    index_put layer_norm log_softmax matmul mul sigmoid slice_scatter softmax stack sub
    tanh""".split()  # noqa: SIM905
}
_SEQUENCES = (
    _runtime.as_sequence,
    _runtime.empty_sequence,
    _runtime.with_erased,
    _runtime.with_inserted,
)


def return_outputs(b: Builder, outputs: list[Value]) -> None:
    given_away: set[fx.Node] = set()
    results = []
    for node in b.localize(outputs):
        owner = viewed_node(node)
        if _allocates(owner) and owner not in given_away:
            given_away.add(owner)
            results.append(node)
        elif OTHER_TYPE in node.meta or node.target in _SEQUENCES:
            results.append(b.emit_anew(_runtime.copy_each, node))
        else:
            results.append(b.emit_anew("clone" if dtype_of(node) else _runtime.copy_any, node))
    b.graph.output(results[0] if len(results) == 1 else tuple(results))


def _allocates(node: Any) -> bool:
    if node.target is operator.getitem:
        return node.args[0].target in ONNX_OPERATORS
    return node.op == "call_function" and node.target in _ALLOCATING
