"""Convolutions with a few output frames. Saved modules name `as_product`, and hold recipes."""

from typing import Any

import torch
from torch import Tensor

from ..._operators import shortcuts
from ..._packed.feedforward import Feedforward

_RANK_BYTE = 16  # of a packed layer
_LARGE = 2.0**40  # a weight times this leaves the bias in the rounding


def as_product(
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    width: int,
    frames: int,
) -> Tensor:
    """conv1d, for a kernel that is flattened to [outputs, inputs * width]."""
    if padding > 0:
        x = torch.constant_pad_nd(x, [padding, padding], 0)
    windows = [x.narrow(2, frame * stride, width) for frame in range(frames)]
    rows = torch.cat(windows, 1).reshape([-1, frames, kernel.size(1)])
    return torch.nn.functional.linear(rows, kernel, bias).permute([0, 2, 1])


def migrate(recipes: dict[str, dict[str, Any]], state: dict[str, Any], prefix: str) -> None:
    """Version 0.2.0 packed such a layer as a linear one, which absorbed none of its neighbours.

    So other layers were shared then. A packed layer's recipe has the names that it `was` held by,
    and the `keys` of the tensors that it has absorbed since. A short convolution's also has the
    kernel's `shape`, the `settings` of its Feedforward, and the `steps` that it has absorbed. A
    string in a step is such a key.
    """
    sources = {
        f"{prefix}{name}.packed": [f"{prefix}{x}.packed" for x in recipe.get("was", [name])]
        for name, recipe in recipes.items()
    }
    old = {key for keys in sources.values() for key in keys}
    if {key for key in (*old, *sources) if key in state} != old:
        return
    packed = {key: state[keys[0]] for key, keys in sources.items()}
    short = {key: x for key, x in zip(sources, recipes.values(), strict=True) if "shape" in x}
    if any(packed[key].numel() <= _RANK_BYTE or packed[key][_RANK_BYTE] != 0 for key in short):
        return
    for key, recipe in short.items():
        packed[key] = _packed_anew(packed[key], recipe, lambda own: state[prefix + own])
    for key in old.union(prefix + key for recipe in recipes.values() for key in recipe["keys"]):
        del state[key]
    state.update(packed)


def _packed_anew(old: Tensor, recipe: dict[str, Any], stored: Any) -> Tensor:
    outputs, inputs, width = recipe["shape"]
    form = [0, 0, 0, inputs * width, outputs, 1, *[1, 1, 1, 0, 0] * 2]
    # The old layer shows its bias on zeros, and its weights on the rows of an identity.
    probes = torch.eye(inputs * width + 1, dtype=torch.float32, device="cpu")[:, :-1] * _LARGE
    results = shortcuts.packed_feedforward(probes, old, form)
    kernel = ((results[:-1] - results[-1]) / _LARGE).t().reshape(outputs, inputs, width)
    layer = Feedforward(kernel, results[-1], **recipe["settings"])
    for method, *operands in recipe["steps"]:
        getattr(layer, method)(*(stored(x) if isinstance(x, str) else x for x in operands))
    packed: Any = layer.pack(torch.float32, channels_last=True)
    return packed.packed
