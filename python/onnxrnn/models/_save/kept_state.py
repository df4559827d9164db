"""Finds state that a module keeps from call to call, which an exported graph would forget."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import pytree
from ..._torch.modules import has_forward_hooks
from ..._torch.rehearsal import Rehearsal
from .._copying import memo_for
from .._over_time import OverTime
from .._runtime import ConvertedModule, If, ImportedNode, Loop

_STATELESS = (ConvertedModule, If, ImportedNode, Loop, OverTime)
_MOST_CALLS = 16  # a delay line may hide its state for some


def refuse_kept_state(module: nn.Module, inputs: tuple[Any, ...], buffers_carry: bool) -> None:
    """Asks whether earlier calls change a call's result. Only copies of the module are run.

    With `buffers_carry`, the saved form keeps its buffers' changes, so those do not count.
    """
    if all(_is_stateless(each) for each in module.modules()):
        return
    try:
        fresh, twin, used = (_scratch_copy(module) for _ in range(3))
    except Exception as error:
        warnings.warn(
            f"cannot copy the module to see whether it keeps state: {error}", stacklevel=3
        )
        return
    expected = _run(fresh, inputs)
    is_random = not _same(expected, _run(twin, inputs))  # in a way that a rehearsal cannot repeat
    for _ in range(_MOST_CALLS):
        try:
            _run(used, pytree.tree_map_only(Tensor, disturbed, inputs))
        except Exception:  # other values need not be valid
            _run(used, inputs)
        if buffers_carry:
            for name, buffer in module.named_buffers():
                owner, _, member = name.rpartition(".")
                setattr(used.get_submodule(owner), member, buffer.clone())
        changed = _changed_members(module, used)
        if is_random and not changed:
            message = "the module is random, so state in a private attribute could go unnoticed"
            return warnings.warn(message, stacklevel=3)
        if not _same(expected, _run(used, inputs)):
            raise RuntimeError(
                f"the module keeps state in {repr(changed[0]) if changed else 'an attribute'} from "
                "one call to the next, and this form would start from the same state each time. "
                "Take the state as an argument, and return the new one."
            )
        if not changed:
            return


def run_a_copy(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Raises what the module would. One that cannot be copied is not run."""
    try:
        scratch = _scratch_copy(module)
    except Exception:
        return
    _run(scratch, inputs)


def _is_stateless(module: nn.Module) -> bool:
    return isinstance(module, _STATELESS) and not has_forward_hooks(module)


def _scratch_copy(module: nn.Module) -> nn.Module:
    """It shares the trained parameters, which a call does not write."""
    shared = {id(each): each for _, each in module.named_parameters() if each.requires_grad}
    return copy.deepcopy(module, memo_for(module) | shared)


def disturbed(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x
    return x + torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)


def _run(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    with Rehearsal(), torch.no_grad():
        results = module(*pytree.tree_map_only(Tensor, Tensor.clone, inputs))
    return pytree.tree_map_only(Tensor, Tensor.clone, results)


def _changed_members(module: nn.Module, used: nn.Module) -> list[str]:
    """Those that hold tensors or numbers."""
    before, after = (
        {
            f"{prefix}.{name}".lstrip("."): value
            for prefix, each in root.named_modules()
            for name, value in [*each.named_buffers(recurse=False), *vars(each).items()]
            if not name.startswith("_") or isinstance(value, Tensor)
        }
        for root in (module, used)
    )
    return [name for name, value in after.items() if not _same(before.get(name), value)]


def _same(first: Any, second: Any) -> bool:
    a, b = (
        [
            torch.as_tensor(x)
            for x in pytree.tree_leaves(tree)
            if isinstance(x, Tensor | int | float)
        ]
        for tree in (first, second)
    )
    return len(a) == len(b) and all(
        x.shape == y.shape and torch.allclose(x, y.to(x), 1e-6, 0, equal_nan=True)
        for x, y in zip(a, b, strict=True)
    )
