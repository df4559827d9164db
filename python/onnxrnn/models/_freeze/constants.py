"""Computes the nodes of an FX graph that follow from a module's members alone."""

import operator
from typing import Any

from torch import fx

from ..._torch.rehearsal import watched
from .._graph import dependence
from .._graph.dependence import Depends


class Varies(Exception):
    """A value is not the same in every call."""


class Constants:
    def __init__(self, module: fx.GraphModule, outer: "Constants | None", operands: Any) -> None:
        self._module, self._outer = module, outer
        self._operands: dict[int, fx.Node] = operands  # of a subgraph, by their place in its list
        self._known: dict[fx.Node, Any] = {}
        passed = {
            node: outer._depends[operands[node.args[1]]]
            for node in module.graph.nodes
            if outer and self._is_operand(node)
        }
        self._depends: dict[fx.Node, Depends] = dependence.of_nodes(module.graph, passed)

    def _is_operand(self, node: Any) -> bool:
        is_read = node.target is operator.getitem and node.args[0].op == "placeholder"
        return is_read and self._outer is not None and node.args[1] in self._operands

    def follows_inputs(self, node: fx.Node) -> bool:
        return self._depends.get(node) == Depends.INPUTS

    def key_of(self, node: Any) -> str | None:
        """The name of the outermost module's member that the node reads, if it only does that."""
        if not isinstance(node, fx.Node):
            return None
        if self._outer and self._is_operand(node):
            return self._outer.key_of(self._operands[node.args[1]])  # type: ignore[index]
        return str(node.target) if node.op == "get_attr" else None

    def __getitem__(self, node: Any) -> Any:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Any) -> Any:
        if self.follows_inputs(node):
            raise Varies
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        if self._outer and self._is_operand(node):
            return self._outer[self._operands[node.args[1]]]
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.__getitem__)
        result, steps = watched(dependence.run_call, node.target, args, kwargs)
        if dependence.of_call((), steps) == Depends.INPUTS:
            raise Varies
        return result
