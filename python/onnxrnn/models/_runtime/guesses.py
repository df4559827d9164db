"""A copy of a loop's body that reads no data into Python, so that a program can hold it.

A number that is read from a tensor stays a tensor for as long as it can. Where it must become a
size, the program assumes the value of the first steps, and checks that at every step. If a check
fails, the plain loop runs instead.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ..._torch.rehearsal import assumed

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
# A branch of only these can run when it is not taken.
_HARMLESS = {"to", "reshape", "add", "sub", "mul", "neg", "logical_not", "logical_and", "where"}


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", node.target)  # type: ignore[arg-type, return-value]


def with_guesses(body: fx.GraphModule) -> fx.GraphModule | None:
    """None if it reads nothing."""
    if not any(
        _name_of(node) in ("read_ints", "read_flag") or _is_repeat(body, node)
        for node in body.graph.nodes
    ):
        return None
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    tensors: dict[fx.Node, fx.Node] = {}  # for numbers and lists of them

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.call_function(assumed, (tensors[node],))
        return copies[node]

    def kept(arguments: Any) -> Any:
        return fx.map_arg(arguments, lambda node: tensors.get(node) or copies[node])

    for node in body.graph.nodes:
        name, args = _name_of(node), node.args
        is_of_data = any(each in tensors for each in node.all_input_nodes)
        if name in ("read_ints", "read_flag"):
            tensors[node] = graph.call_function(_ints if name == "read_ints" else _flag, kept(args))
        elif name == "getitem" and args[0] in tensors and isinstance(args[1], int):
            tensors[node] = graph.call_function(operator.getitem, kept(args))
        elif is_of_data and (node.target is _ARITHMETIC.get(name) or _is_of_ints(node, "maximum")):
            tensors[node] = graph.call_function(_ARITHMETIC.get(name, _larger), kept(args))
        elif name == "getitem" and is_of_data and _are_plain_slices(args[1]):
            copies[node] = graph.call_function(_sliced, kept(args))
        elif _is_repeat(body, node):
            repeat = graph.get_attr(str(node.target))
            copies[node] = graph.call_function(_repeated, (repeat, *kept(args)))
        elif node.op == "call_module" and args[0] in tensors and _is_harmless(body, node):
            branches = graph.get_attr(str(node.target))
            copies[node] = graph.call_function(_either, (branches, *kept(args)))
        else:
            copies[node] = graph.node_copy(node, copy_of)
    return fx.GraphModule(body, graph)


def _is_of_ints(node: fx.Node, name: str) -> bool:
    return _name_of(node) == name and getattr(node.target, "__module__", "") == __package__


def _is_repeat(body: fx.GraphModule, node: fx.Node) -> bool:
    is_call = node.op == "call_module"
    return is_call and type(body.get_submodule(str(node.target))).__name__ == "Repeated"


def _repeated(node: Any, x: Tensor, sizes: Tensor) -> Tensor:
    return node._by(x, assumed(_ints(sizes)))


def _ints(values: Tensor) -> Tensor:
    return values.long().reshape(-1)


def _flag(condition: Tensor) -> Tensor:
    return condition.reshape([]).bool()


def _larger(a: Any, b: Any) -> Tensor:
    return a.clamp(min=b) if isinstance(a, Tensor) else b.clamp(min=a)


def _are_plain_slices(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(isinstance(each, slice) and each.step in (None, 1) for each in parts)


def _sliced(x: Tensor, index: Any) -> Tensor:
    """Only a slice's length is assumed. Its start may move."""
    for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
        ends, size = [part.start, part.stop], x.size(axis)
        if not any(isinstance(each, Tensor) for each in ends):
            x = x[(slice(None),) * axis + (part,)]
            continue
        start, stop = (
            torch.where(end < 0, end + size, end).clamp(0, size) if isinstance(end, Tensor) else own
            for end, own in zip(ends, _fixed(ends, size), strict=False)
        )
        length = assumed((stop - start).clamp(min=0))  # type: ignore[union-attr]
        x = x.index_select(axis, start + torch.arange(length, device=x.device))
    return x


def _fixed(ends: list[Any], size: int) -> tuple[int, int, int]:
    return slice(*(None if isinstance(each, Tensor) else each for each in ends)).indices(size)


def _is_harmless(body: fx.GraphModule, call: fx.Node) -> bool:
    branches = list(body.get_submodule(str(call.target)).children())
    nodes = (node for each in branches for node in each.graph.nodes)  # type: ignore[union-attr]
    return len(branches) == 2 and all(
        node.op in ("placeholder", "output")
        or _name_of(node) in _HARMLESS
        or (node.target is operator.getitem and node.args[0].op == "placeholder")
        for node in nodes
    )


def _either(node: Any, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
    try:
        pairs = list(zip(node.then_branch(operands), node.else_branch(operands), strict=True))
    except RuntimeError:  # the sizes suit only one
        return node(assumed(condition), operands)
    # A gradient of zero through the other branch can still be NaN.
    if any(a.shape != b.shape or a.requires_grad or b.requires_grad for a, b in pairs):
        return node(assumed(condition), operands)
    return [torch.where(condition, a, b) for a, b in pairs]
