"""How a call's tensors are nested, in a form that JSON holds.

A structure is "tensor", or a pair of a kind and its content: a tuple or list of structures, a dict
of them, a named tuple's name and dict, or a constant.
"""

import collections
import functools
import json
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from onnxrnn._torch.scripting import scriptable_assert

TENSOR = "tensor"


def describe(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the tensors to `tensors`, each under the path that leads to it."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return TENSOR
    if value is None or type(value) in (bool, int, float, str):
        return ["constant", value]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = {x: describe(getattr(value, x), f"{name}.{x}", tensors) for x in value._fields}
        return ["namedtuple", [type(value).__name__, fields]]
    if isinstance(value, tuple | list):
        items = [describe(x, f"{name}[{i}]", tensors) for i, x in enumerate(value)]
        return ["tuple" if isinstance(value, tuple) else "list", items]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return ["dict", {key: describe(x, f"{name}[{key!r}]", tensors) for key, x in value.items()}]
    raise TypeError(
        f"{name} must be a tensor, a number, a string or None, or a tuple, list or dict of them "
        f"with strings for keys, got {type(value).__name__}"
    )


def is_flat_tuple(structure: Any) -> bool:
    return structure[0] == "tuple" and all(each == TENSOR for each in structure[1])


def build(structure: Any, tensors: Iterator[Any]) -> Any:
    if structure == TENSOR:
        return next(tensors)
    kind, content = structure
    if kind == "constant":
        return content
    if kind == "dict":
        return {key: build(each, tensors) for key, each in content.items()}
    if kind == "namedtuple":
        return _named_tuple(content[0], *content[1])(*build(["dict", content[1]], tensors).values())
    items = [build(each, tensors) for each in content]
    return tuple(items) if kind == "tuple" else items


@functools.cache
def _named_tuple(name: str, *fields: str) -> Any:
    return collections.namedtuple(name, fields)


def tensors_of_call(
    expected: dict[str, Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, ...]:
    given = dict(zip(expected, args, strict=False)) | kwargs
    if len(args) + len(kwargs) != len(expected) or given.keys() != expected.keys():
        raise TypeError(
            f"the fused module takes the arguments {list(expected)}, as its examples did, got "
            f"{len(args)} by position and {list(kwargs)} by name"
        )
    tensors: list[Tensor] = []
    for name, structure in expected.items():
        _collect(structure, given[name], name, tensors)
    return tuple(tensors)


def _items(structure: Any) -> list[tuple[Any, Any]]:
    kind, content = structure
    if kind == "dict":
        return list(content.items())
    return list(enumerate(content[1].values() if kind == "namedtuple" else content))


def _collect(structure: Any, value: Any, name: str, tensors: list[Tensor]) -> None:
    if structure == TENSOR:
        if not isinstance(value, Tensor):
            raise TypeError(f"input {name!r} must be a tensor, got {type(value).__name__}")
        return tensors.append(value)
    if structure[0] == "constant":
        if type(value) is not type(structure[1]) or value != structure[1]:
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"input {name!r} was fused as {structure[1]!r}, got {shown}")
        return
    items, is_dict = _items(structure), structure[0] == "dict"
    keys = [key for key, _ in items]
    if not isinstance(value, dict if is_dict else (tuple, list)):
        raise TypeError(f"input {name!r} must be a {structure[0]}, got {type(value).__name__}")
    if len(value) != len(items) or (is_dict and any(key not in value for key in keys)):
        wanted, got = (
            (f"the keys {keys}", list(value)) if is_dict else (f"{len(keys)} items", len(value))
        )
        raise ValueError(f"input {name!r} must have {wanted}, got {got}")
    for key, each in items:
        _collect(each, value[key], f"{name}[{key!r}]", tensors)


def annotation_of(structure: Any) -> Any:
    """For TorchScript, whose lists and dicts hold one type."""
    if structure == TENSOR:
        return Tensor
    if structure[0] == "constant":
        return Tensor | None if structure[1] is None else type(structure[1])
    types = tuple(annotation_of(each) for _, each in _items(structure))
    if structure[0] in ("tuple", "namedtuple"):
        return tuple[types]  # type: ignore[valid-type]
    first = types[0] if types else Tensor
    return list[first] if structure[0] == "list" else dict[str, first]  # type: ignore[valid-type]


def tensors_in_graph(structure: Any, node: fx.Node, name: str) -> list[fx.Node]:
    """What `tensors_of_call` does, as nodes."""
    if structure == TENSOR:
        return [node]
    call = node.graph.call_function
    if structure[0] == "constant":
        test = torch.ops.aten.__is__ if structure[1] is None else operator.eq
        message = f"input {name} was fused as {json.dumps(structure[1])}"
        call(scriptable_assert, (call(test, (node, structure[1])), message))
        return []
    items = _items(structure)
    is_whole = call(operator.eq, (call(len, (node,)), len(items)))
    call(scriptable_assert, (is_whole, f"input {name} must have {len(items)} items"))
    return [
        tensor
        for key, each in items
        for tensor in tensors_in_graph(each, call(operator.getitem, (node, key)), name)
    ]
