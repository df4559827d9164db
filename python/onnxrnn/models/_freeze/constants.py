"""Computes the nodes of an FX graph that follow from a module's members alone."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

_WRITING_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")


class Varies(Exception):
    """A value is not the same in every call."""


class Constants:
    def __init__(self, module: fx.GraphModule, outer: "Constants | None", operands: Any) -> None:
        self._module, self._outer = module, outer
        self._operands: dict[int, fx.Node] = operands  # of a subgraph, by their place in its list
        self._known: dict[fx.Node, Any] = {}
        self._varying: set[fx.Node] = set()
        for node in module.graph.nodes:
            if self._is_operand(node):
                varies = outer.follows_inputs(operands[node.args[1]])  # type: ignore[union-attr]
            elif node.op in ("call_function", "call_method"):
                varies = not self._varying.isdisjoint(node.all_input_nodes)
            else:
                varies = node.op != "get_attr"
            if varies:
                self._varying.add(node)
        written = (x for node in module.graph.nodes for x in _written_by(node))
        if not self._varying.issuperset(written):  # any member may be an alias of that one
            self._varying.update(module.graph.nodes)

    def _is_operand(self, node: Any) -> bool:
        is_read = node.target is operator.getitem and node.args[0].op == "placeholder"
        return is_read and self._outer is not None and node.args[1] in self._operands

    def follows_inputs(self, node: fx.Node) -> bool:
        return node in self._varying

    def __getitem__(self, node: Any) -> Any:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Any) -> Any:
        if node in self._varying:
            raise Varies
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        if self._outer and self._is_operand(node):
            return self._outer[self._operands[node.args[1]]]
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.__getitem__)
        before = torch.get_rng_state()
        if node.op == "call_method":
            result = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            result = node.target(*args, **kwargs)
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)
            raise Varies
        return result


def _written_by(node: fx.Node) -> list[fx.Node]:
    if node.op not in ("call_function", "call_method"):
        return []
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    is_builtin = getattr(node.target, "__module__", "") == "_operator"
    in_place = name in _WRITING_OPERATORS if is_builtin else name.endswith("_")
    written = node.args[:1] if in_place or node.kwargs.get("inplace") else node.kwargs.get("out")
    return [x for x in pytree.tree_leaves(written) if isinstance(x, fx.Node)]
