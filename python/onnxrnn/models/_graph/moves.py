"""The calls that only move data, by name. A function, a method and an operator share a name."""

import operator
from typing import Any

from torch import fx


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give their first argument's elements, in the same order and without a copy if they can.
RESHAPES = _names(
    "_unsafe_view flatten reshape squeeze squeeze_ unflatten unsqueeze unsqueeze_ view"
)
# These do so with a copy.
COPIES = _names("clone contiguous")
# These show some of its elements, each at most once.
VIEWS = RESHAPES | _names("chunk movedim narrow permute select slice split t transpose unbind")
# These may repeat elements, or join those of several tensors.
REARRANGEMENTS = (
    VIEWS
    | COPIES
    | _names("cat expand flip repeat roll select_scatter slice_scatter stack tile unfold")
)
# These move the elements that a tensor of indices picks.
INDEXING = _names("__getitem__ gather index_put index_select scatter")


def name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target)).removesuffix(".default")


def is_call_of(node: Any, names: frozenset[str]) -> bool:
    is_call = isinstance(node, fx.Node) and node.op in ("call_function", "call_method")
    return is_call and name_of(node.target) in names


def viewed_node(node: Any) -> fx.Node:
    """The node whose elements this one only picks or rearranges, through any number of calls."""
    while is_call_of(node, VIEWS) or (
        node.target is operator.getitem
        and (not isinstance(node.args[1], int) or is_call_of(node.args[0], VIEWS))
    ):
        node = node.args[0]
    return node
