"""`update_onnx`: puts a module's weights back into the model that it came from."""

import os
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, nn

from ..._packed import Packed
from ..._process.files import writable
from .._convert import Conversion
from .._over_time import OverTime
from .._read.loading import Model, load_as_stored, load_model
from .._read.signature import source_of
from .._read.stored import described, fingerprint, places_in
from .._runtime import ConvertedModule
from .._runtime.checkpoints import some
from .writing import put, save

_MARK = "onnxrnn place "


def update_onnx(model: Model, module: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` again with the weights of `module`. All else stays as it is.

    Args:
        model: A path or a `ModelProto`, which is not changed.
        module: What `convert(model, trainable=...)` returned, or `over_time` of that.
        path: The file to write, which may be `model` itself. It is replaced in one step. If the
            model has external data, that goes to a file whose name has `.data` added.

    Raises:
        OSError: A file cannot be read or written.
        TypeError, ValueError: The module is from another model, is folded or frozen, or has a
            changed weight that the model has no place for, such as a quantised one.
    """
    module = _converted(module)
    writable(path)
    result, external = load_as_stored(model)
    if result is model:
        result = _copy(result)
    places, before = list(places_in(result)), _conversion(_numbered(result), module)
    old, new = before.module.state_dict(), module.state_dict()
    _check_fit(old, new)
    names = {key: before.translator.name_of(before.origins[key]) for key in old}
    changed = [key for key in old if not _same(old[key], new[key])]
    homeless = []
    for key in changed:
        place = before.translator.place_of(before.origins[key])
        if place is None or not described(place).doc_string.startswith(_MARK):
            homeless.append(names[key])
        else:
            number = int(described(place).doc_string.removeprefix(_MARK))
            put(places[number], _as_stored(new[key], old[key], names[key]))
    if homeless:
        raise ValueError(
            f"module's {some(homeless)} changed, and cannot be put back: the model holds that "
            "quantised, or only what it was computed from. Choose the other weights with "
            "trainable=[...], or write a new graph with to_onnx"
        )
    if changed:
        _check_result(before, _conversion(result, module), new, names)
    is_own = not isinstance(model, ModelProto) and _entry(model) == _entry(path)
    save(result, external, _entry(path), is_own)


def _converted(module: Any) -> nn.Module:
    module = module.module if isinstance(module, OverTime) else module
    if not isinstance(module, ConvertedModule) or not source_of(module):
        raise TypeError(
            f"module must come from onnxrnn.convert, got {type(module).__name__}. Pass the "
            "converted module itself; to write a wrapper around it, use to_onnx"
        )
    if source_of(module).get("trainable") is False or not [*module.parameters()]:
        raise ValueError(
            "module must come from convert(..., trainable=True), got one without parameters: its "
            "weights are folded or frozen"
        )
    if any(isinstance(each, Packed) for each in module.modules()):
        raise ValueError(
            "module must not be frozen, got one with packed weights: pass the original"
        )
    return module


def _entry(path: str | os.PathLike[str]) -> Path:
    """Not through a link, which may lead into a download cache. External data lies beside it."""
    return Path(path).parent.resolve() / Path(path).name


def _copy(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    return result


def _numbered(model: ModelProto) -> ModelProto:
    """Names do not tell places apart: branches repeat them, and inlining changes them."""
    result = _copy(model)
    for number, place in enumerate(places_in(result)):
        described(place).doc_string = f"{_MARK}{number}"
    return result


def _conversion(model: ModelProto, module: nn.Module) -> Conversion:
    """With the module's arguments. Version 0.1.0 recorded only the first two."""
    source, model = source_of(module), load_model(model)
    problem = "module must have been converted from model, got one from another model"
    if "fingerprint" in source and source["fingerprint"] != fingerprint(model):
        raise ValueError(f"{problem}: their nodes, settings or weights' shapes differ")
    try:
        arguments = source["constants"], source["input_shapes"], source.get("trainable", True)
        return Conversion(model, *arguments, source.get("outputs"))
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from error


def _check_fit(old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
    missing, foreign = ([key for key in a if key not in b] for a, b in ((old, new), (new, old)))
    if missing or foreign:
        raise ValueError(
            "module must have the members that convert gives for model, but it lacks "
            f"{some(missing) or 'none'} and has {some(foreign) or 'none'} besides. It is from "
            "another model, or was frozen, pruned, parametrized or extended"
        )
    for key, x in old.items():
        if new[key].shape != x.shape:
            raise ValueError(
                f"module's {key!a} must keep its shape {list(x.shape)}, got {list(new[key].shape)}"
            )


def _same(a: Tensor, b: Tensor) -> bool:
    """In the type of either, so that a cast alone is no change."""
    return a.shape == b.shape and any(
        torch.allclose(x.cpu(), y.cpu().to(x.dtype), 0, 0, equal_nan=True)
        for x, y in ((a, b), (b, a))
    )


def _as_stored(new: Tensor, old: Tensor, name: str) -> Tensor:
    stored = new.to(old)
    if bool((old.isfinite() & ~stored.isfinite()).any()):
        raise ValueError(
            f"module's {name!a} must be finite in {old.dtype}, got values of up to "
            f"{float(new.abs().max())}"
        )
    return stored


def _check_result(
    before: Conversion, after: Conversion, wanted: dict[str, Tensor], names: dict[str, str]
) -> None:
    """A model may hold equal tensors once, for uses of which only some were trained."""
    found = after.module.state_dict()
    wrong = [names[k] for k, x in wanted.items() if k not in found or not _same(found[k], x)]
    codes = [[getattr(x, "code", "") for x in each.module.modules()] for each in (before, after)]
    if wrong or codes[0] != codes[1]:
        raise ValueError(
            f"module's {some(wrong) or 'weights'} cannot be put back: the model holds one tensor "
            "for uses that now differ, such as a weight and a statistic. Leave it out with "
            "trainable=[...], or write a new graph with to_onnx"
        )
