"""What is constant. `freeze`, the loops and `over_time` all decide it by the rule here."""

import operator
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from torch import fx

from ..._torch import pytree
from ..._torch.rehearsal import Step, is_random

_WRITING_OPERATORS = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")


class Depends(IntEnum):
    """On what a value depends. Each may also depend on those before it."""

    NOTHING = 0
    WEIGHTS = 1
    INPUTS = 2  # or on chance, so that it differs from one run to the next


def of_call(arguments: Iterable[Depends], steps: Iterable[Step] = ()) -> Depends:
    """`steps` are the operators that the call ran, if it has been run."""
    if any(is_random(step.op) for step in steps):
        return Depends.INPUTS
    return max(arguments, default=Depends.NOTHING)


def of_nodes(graph: fx.Graph, given: Mapping[fx.Node, Depends]) -> dict[fx.Node, Depends]:
    """For every node, where the caller knows more about those in `given`."""
    found: dict[fx.Node, Depends] = {}
    for node in graph.nodes:
        if node in given:
            found[node] = given[node]
        elif node.op in ("call_function", "call_method"):
            found[node] = of_call(found[each] for each in node.all_input_nodes)
        else:  # a submodule may do anything
            found[node] = Depends.WEIGHTS if node.op == "get_attr" else Depends.INPUTS
    written = (each for node in graph.nodes for each in _written_by(node))
    if any(found[each] < Depends.INPUTS for each in written):  # any constant may be its alias
        return dict.fromkeys(found, Depends.INPUTS)
    return found


def run_call(target: Any, args: Any, kwargs: Any) -> Any:
    """A target that is a string names a method of the first argument."""
    if isinstance(target, str):
        return operator.methodcaller(target, *args[1:], **kwargs)(args[0])
    return target(*args, **kwargs)


def _written_by(node: fx.Node) -> list[fx.Node]:
    if node.op not in ("call_function", "call_method"):
        return []
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    is_builtin = getattr(node.target, "__module__", "") == "_operator"
    in_place = name in _WRITING_OPERATORS if is_builtin else name.endswith("_")
    written = node.args[:1] if in_place or node.kwargs.get("inplace") else node.kwargs.get("out")
    return [x for x in pytree.tree_leaves(written) if isinstance(x, fx.Node)]
