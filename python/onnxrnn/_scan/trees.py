"""Tensors in tuples, lists and dicts. Each is named by the path that leads to it."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

Leaves = dict[str, Tensor]


def leaves_of(tree: Any, name: str, leaves: Leaves | None = None) -> Leaves:
    leaves = {} if leaves is None else leaves
    if isinstance(tree, Tensor):
        leaves[name] = tree
    elif isinstance(tree, (tuple, list, dict)):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            leaves_of(each, f"{name}[{key!r}]", leaves)
    elif tree is not None:
        raise TypeError(
            f"{name} must be a tensor, or a tuple, list or dict of them, got {type(tree).__name__}"
        )
    return leaves


def filled(tree: Any, name: str, leaves: Mapping[str, Any]) -> Any:
    """The same nest, with other leaves."""
    if isinstance(tree, dict):
        pairs = {key: filled(each, f"{name}[{key!r}]", leaves) for key, each in tree.items()}
        return pairs if type(tree) is dict else _dict_like(tree, pairs)
    if isinstance(tree, (tuple, list)):
        items = [filled(each, f"{name}[{i}]", leaves) for i, each in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else leaves[name]


def _dict_like(original: Any, pairs: dict[Any, Any]) -> Any:
    result = copy.copy(original)
    result.update(pairs)
    return result


def in_order_of(first: Leaves, later: Leaves, name: str) -> Leaves:
    if later.keys() != first.keys():
        raise ValueError(
            f"step must keep the structure of {name}, whose tensors are {list(first)}, got "
            f"{list(later)}"
        )
    return {path: later[path] for path in first}


def pair_from(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        length = f" of {len(result)}" if isinstance(result, (tuple, list)) else ""
        raise TypeError(
            f"step must return a pair (y, state), got a {type(result).__name__}{length}"
        )
    return result[0], result[1]


def sequences_in(xs: Any) -> Leaves:
    leaves = leaves_of(xs, "xs")
    if not leaves:
        raise ValueError(f"xs must hold a tensor, whose axis 0 counts the steps, got {xs!r}")
    first = next(iter(leaves))
    for name, x in leaves.items():
        if x.dim() == 0:
            raise ValueError(f"{name} must have an axis 0 for the steps, got shape []")
        if x.size(0) != leaves[first].size(0):
            raise ValueError(
                f"{name} must have {leaves[first].size(0)} steps, as {first} has, got {x.size(0)}"
            )
    return leaves
