"""Runs an AOTInductor package from `to_aoti`, whose own code checks no input."""

import json
import math
import platform
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._operators.library import minor_version
from ..._torch import pytree

VERSION = 1
MANIFEST = "extra/onnxrnn.json"
_NEVER_GENERATED = {"aes", "clflush", "clflushopt", "clwb", "sha", "sha1", "sha2"}


def this_machine() -> dict[str, Any]:
    """Inductor compiles for the processor that it runs on, and may use any of its extensions."""
    found = {name for name, has in torch.cpu.get_capabilities().items() if has is True}
    return {
        "torch": minor_version(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
        "extensions": sorted(found - _NEVER_GENERATED),
    }


def read_manifest(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    """Refuses a package that would crash here."""
    manifest, here = json.loads(archive.read(name)), this_machine()
    start, remedy = f"{archive.filename} was", "Write it again here, with onnxrnn.to_aoti."
    if manifest["version"] > VERSION:
        raise RuntimeError(
            f"{start} saved in format {manifest['version']}, and this onnxrnn reads up to "
            f"{VERSION}: upgrade it"
        )
    for key in ("torch", "platform"):
        if manifest[key] != here[key]:
            raise RuntimeError(
                f"{start} compiled for {key} {manifest[key]}, and this is {here[key]}. {remedy}"
            )
    if lacking := sorted(set(manifest["extensions"]) - set(here["extensions"])):
        raise RuntimeError(
            f"{start} compiled for a processor with {', '.join(lacking)}, which this one lacks. "
            f"{remedy}"
        )
    return manifest


class Package:
    """A compiled model. It takes and returns what its module did, without gradients."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self.onnx_source = manifest["onnx_source"]
        self._storage_types = {getattr(torch, name) for name in manifest.get("weights", ())}
        self._arguments, self._inputs = manifest["arguments"], manifest["inputs"]
        self._conditions = [
            (text, compile(text, "<condition>", "eval")) for text in manifest["conditions"]
        ]
        self._loader = _C.Package(str(path))
        self._structure, self._results = map(pytree.treespec_loads, self._loader.call_spec())
        self._is_flat = _is_flat(self._structure.child(0)) and all(
            "dtype" in each for each in self._inputs
        )
        self._returns_one, self._returns_flat = self._results.is_leaf(), _is_flat(self._results)
        self._accepted: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not self._is_flat:
            args = self._tensors_in(args, kwargs)
        try:
            kinds = [(x.dtype, x.shape, x.is_cpu, x.layout, x.is_neg()) for x in args]
        except (AttributeError, RuntimeError):
            kinds = None
        if kinds is None or kinds != self._accepted:
            args = self._checked(args, kinds)
        results = self._loader.run([x.contiguous() for x in args])
        if self._returns_one:
            return results[0]
        return (
            tuple(results) if self._returns_flat else pytree.tree_unflatten(results, self._results)
        )

    def _tensors_in(self, args: Any, kwargs: dict[str, Any]) -> Any:
        later = self._arguments[len(args) :]
        if len(args) > len(self._arguments) or kwargs.keys() != set(later):
            raise self._miscounted(f"{len(args)}" + f" and {sorted(kwargs)}" * bool(kwargs))
        try:
            leaves = self._structure.flatten_up_to(((*args, *map(kwargs.get, later)), {}))
        except ValueError as error:
            raise TypeError(f"the arguments must be nested as the examples were: {error}") from None
        tensors = []
        for wanted, given in zip(self._inputs, leaves, strict=True):
            if "dtype" in wanted:
                tensors.append(given)
            elif type(given) is not type(wanted["value"]) or given != wanted["value"]:
                raise ValueError(
                    f"input {wanted['name']!r} was compiled as {wanted['value']!r}, got {given!r}"
                )
        return tensors

    def _miscounted(self, got: str) -> TypeError:
        return TypeError(f"the model takes the arguments {self._arguments}, got {got}")

    def _checked(self, tensors: Any, kinds: Any) -> Any:
        inputs = [each for each in self._inputs if "dtype" in each]
        if len(tensors) != len(inputs):
            raise self._miscounted(str(len(tensors)))
        sizes, places = {}, {}
        for wanted, x in zip(inputs, tensors, strict=True):
            _check_input(wanted, x)
            for axis, (symbol, size) in enumerate(zip(wanted["shape"], x.shape, strict=True)):
                if isinstance(symbol, str):
                    sizes[symbol], places[symbol] = size, f"{wanted['name']}.shape[{axis}]"
        for text, code in self._conditions:
            if not eval(code, {"math": math, "torch": torch}, sizes):
                named = sorted(sizes.keys() & code.co_names, key=len, reverse=True)
                for symbol in named:
                    text = text.replace(symbol, f"{{{symbol}}}")
                got = " and ".join(f"{places[symbol]} = {sizes[symbol]}" for symbol in named)
                raise ValueError(f"the inputs must have {text.format(**places)}, got {got}")
        if not any(x.is_neg() for x in tensors):
            self._accepted = kinds
        return [x.resolve_neg() for x in tensors]


def _is_flat(structure: pytree.TreeSpec) -> bool:
    return structure == pytree.tree_structure((0,) * structure.num_leaves)


def _check_input(wanted: dict[str, Any], x: Any) -> None:
    name, shape = f"input {wanted['name']!r}", wanted["shape"]
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if not x.is_cpu or x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be dense and on the CPU, got {x.layout} on {x.device}")
    if str(x.dtype) != wanted["dtype"]:
        raise TypeError(f"{name} must have dtype {wanted['dtype']}, got {x.dtype}")
    pairs = zip(shape, x.shape, strict=True)
    if len(shape) != x.dim() or any(n == 0 if type(m) is str else n != m for m, n in pairs):
        shown = [-1 if type(size) is str else size for size in shape]
        hint = " (-1 is any size above 0)" * (-1 in shown)
        raise ValueError(f"{name} must have shape {shown}{hint}, got {list(x.shape)}")
