"""Finds state that a module keeps from call to call, which an exported graph would forget."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .._runtime import ConvertedModule, If, ImportedNode, Loop

_STATELESS = (ConvertedModule, If, ImportedNode, Loop)
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_OVERWRITING = (torch.ops.aten.copy_, torch.ops.aten.fill_, torch.ops.aten.zero_)


def refuse_kept_state(module: nn.Module, inputs: tuple[Any, ...], buffers_carry: bool) -> None:
    """Runs the module twice. With `buffers_carry`, the saved form keeps its buffers' changes."""
    if all(isinstance(each, _STATELESS) for each in module.modules()):
        return
    with left_as_it_was(module), torch.no_grad():
        before = _stamps(module)
        first = _run(module, inputs)
        changed = [name for name, stamp in _stamps(module).items() if before.get(name) != stamp]
        if not changed:
            return
        before, flow = _stamps(module), _Flow()
        for name, value in _members(module):
            flow.mark(value, {name} if name in changed else set())
        with flow:
            second = _run(module, inputs)
        after = _stamps(module)
    changed = [name for name in changed if before.get(name) != after.get(name)]
    kept = sorted(flow.sources(second) & set(changed))
    if not kept and not _same(first, second):  # then the state is no tensor, but a count, say
        kept = changed
    if buffers_carry:
        kept = [name for name in kept if name not in dict(module.named_buffers())]
    if kept:
        raise RuntimeError(
            f"the module keeps state in {kept[0]!r} from one call to the next, and the export "
            "would start from the same state each time. Take the state as an argument, and return "
            "the new one."
        )


@contextmanager
def left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Lends the module copies of its buffers and attributes, and restores the random generator."""
    tables = [table for _, each in _owners(module) for table in (vars(each), each._buffers)]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({k: _lent(v) for k, v in table.items() if k not in _MODULE_INTERNALS})
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)


def _lent(value: Any) -> Any:
    if not isinstance(value, Tensor | list | dict | tuple) and not pytree.tree_leaves(value)[1:]:
        return value
    return pytree.tree_map_only(
        Tensor, lambda x: x if isinstance(x, nn.Parameter) else x.detach().clone(), copy.copy(value)
    )


def _owners(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, each in module.named_modules():
        if not isinstance(each, _STATELESS) and isinstance(each._buffers, dict):  # not TorchScript
            yield name, each


def _members(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, each in _owners(module):
        for name, value in (vars(each) | each._buffers).items():
            if name not in _MODULE_INTERNALS:
                yield f"{prefix}.{name}".lstrip("."), value


class _Identity:
    """Holds an object, so that its address is not used again."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.version = (
            value._version if isinstance(value, Tensor) and not value.is_inference() else 0
        )

    def __eq__(self, other: Any) -> bool:
        return self.value is other.value and self.version == other.version


def _stamps(module: nn.Module) -> dict[str, list[_Identity]]:
    return {name: [*map(_Identity, pytree.tree_leaves(value))] for name, value in _members(module)}


def _tensors(tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]


def _run(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    with torch.random.fork_rng(devices=[]):
        results = module(*pytree.tree_map_only(Tensor, Tensor.clone, inputs))
    return pytree.tree_map_only(Tensor, Tensor.clone, results)


def _same(first: Any, second: Any) -> bool:
    pairs = zip(_tensors(first), _tensors(second), strict=False)
    return all(a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in pairs)


class _Flow(TorchDispatchMode):
    """Follows which members each piece of memory was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, set[str]] = {}

    def mark(self, tree: Any, names: set[str]) -> None:
        self._sources.update((x.untyped_storage().data_ptr(), names) for x in _tensors(tree))

    def sources(self, tree: Any) -> set[str]:
        places = (x.untyped_storage().data_ptr() for x in _tensors(tree) if x.numel())
        return set().union(*(self._sources.get(place, ()) for place in places))

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        overwrites = function.overloadpacket in _OVERWRITING and (
            args[0].nbytes == args[0].untyped_storage().nbytes()
        )
        names = self.sources((args[1:] if overwrites else args, kwargs))
        result = function(*args, **kwargs or {})
        self.mark(result, names)
        return result
