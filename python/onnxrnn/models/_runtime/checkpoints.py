"""Loads state dicts into converted modules, whose keys depend on what conversion folded."""

import copy
import warnings
from typing import Any

import torch

from ..._torch.modules import unsaved_buffers
from . import graph_records


def fit(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Brings the module's part of `state` to today's keys, and raises if it cannot belong."""
    _drop_copies(module, state, prefix)
    if module._stand_ins:
        _pack_exact_layers(module, state, prefix)
    own = {*module._parameters, *module._buffers} - unsaved_buffers(module)
    own.update(module._folded)  # those of packed layers lie in submodules
    given = {key.removeprefix(prefix) for key in state if key.startswith(prefix)}
    given = {key for key in given if "." not in key or key in own}
    missing, foreign = sorted(own - given), sorted(given - own - module._copies.keys())
    if module._parameters:
        if foreign and not given.issuperset([*module._parameters, *module._folded]):
            warnings.warn(
                f"the state dict lacks {some(missing)} and has {some(foreign)} instead. If it is "
                "from a module converted without trainable=True, or with other patterns, its "
                "weights are folded in another way, and fit only such a module.",
                stacklevel=1,
            )
    elif given and ((missing and foreign) or not given.issuperset(module._folded)):
        raise RuntimeError(
            f"the state dict lacks {some(missing)}, so none of this module was loaded. It holds "
            "tensors that conversion computed from the model's weights, and they would stay as "
            "they are. Load a fine-tuned checkpoint into convert(..., trainable=True), with the "
            "same constants and input_shapes as when it was saved, and freeze that if you wish."
        )


def snapshot_of(module: Any) -> tuple[Any, Any]:
    """Its graph and subgraphs, which hold no weights."""
    return graph_records.write(module.graph), copy.deepcopy(dict(module.named_children()))


def restore(module: Any, snapshot: tuple[Any, Any]) -> None:
    records, children = snapshot
    for name, child in copy.deepcopy(children).items():
        setattr(module, name, child)
    module.graph, module._for_freezing = graph_records.read(records), None


def forget_snapshots(module: Any) -> None:
    """For a change that they lack."""
    module._for_freezing = None
    module._before_loops = module._before_loops and (module._before_loops[0], None)


def undo_stale_loops(module: Any, state: dict[str, Any], prefix: str) -> None:
    """A loop was rewritten for the values that some scalars had. Other values need the loop."""
    numbers, snapshot = module._before_loops or ({}, None)
    given = {key: state[prefix + key] for key in numbers if prefix + key in state}
    changed = [key for key, x in given.items() if not _is_still(x, numbers[key])]
    if not changed:
        return
    if snapshot is None:
        raise RuntimeError(
            f"the state dict changes {some(changed)}, on which a packed loop rests. Load it into "
            "the module from convert, and freeze that."
        )
    restore(module, snapshot)
    module._before_loops = None


def _is_still(x: Any, number: float) -> bool:
    """The state dict may have been saved in another float type."""
    if not isinstance(x, torch.Tensor) or x.dim() > 0 or x.is_meta:
        return True  # torch will name it
    return x.item() == x.new_tensor(number, device="cpu").item()


def _drop_copies(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Version 0.1.0 saved a copy of a shared weight for each use."""
    for twin, original in module._copies.items():
        if prefix + twin in state and prefix + original in state:
            pair = state.pop(prefix + twin), state[prefix + original]
            if pair[0].shape != pair[1].shape or not torch.allclose(*pair, 0, 0, equal_nan=True):
                raise RuntimeError(
                    f"the state dict's {twin!r} and {original!r} must be equal, as they are one "
                    "weight of the model, but they differ"
                )


def _pack_exact_layers(module: Any, state: dict[str, Any], prefix: str) -> None:
    """Up to version 0.2.0, a state dict held the integers and scales of these layers."""
    recipe, retired, earlier = module._stand_ins
    if not all(prefix + key in state for key in retired):
        return
    from .._freeze.stand_ins import packed_again  # which loading a saved module must not import

    given = {key: state[prefix + key].cpu() for key in earlier if prefix + key in state}
    members = {key: x.float() if x.is_floating_point() else x for key, x in given.items()}
    packed = packed_again(recipe, module._buffers | members)
    for key in given.keys() - module._buffers.keys():
        del state[prefix + key]
    state.update((prefix + key, x) for key, x in packed.items())


def some(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:3])) + (f" and {len(keys) - 3} more" if keys[3:] else "")
