"""`load`."""

import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..._process.quiet import ignoring_torchscripts_warnings
from ..._program.format import MAGIC
from ..._program.module import load_fused
from ..._torch.scripting import has_torchscript
from .package import MANIFEST, Package, read_manifest

_EXPECTED = "path must be TorchScript, an exported program, or a file from onnxrnn.fuse or to_aoti"


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Load a saved model. All but a fused one hold code, so load only those that you trust.

    Args:
        path: A fused module's file, TorchScript, an exported program, or an AOTInductor package
            from `to_aoti`. Its content tells which, not its name.

    Returns:
        The fused module, a `ScriptModule`, the program's module, or a function that checks its
        inputs and runs the package.

    Raises:
        ValueError: The file is damaged, or none of these.
        RuntimeError: The file cannot run with this torch or on this processor.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    with Path(path).open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return load_fused(Path(path))
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            if MANIFEST in members:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
                return Package(Path(path), read_manifest(archive, members[MANIFEST]))
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"{_EXPECTED}, got {os.fspath(path)!r}: {error}. An ONNX model goes to onnxrnn.convert."
        ) from None
    if "constants.pkl" in members:
        return _load_torchscript(Path(path))
    if any(name.startswith("data/aotinductor/") for name in members):
        raise ValueError(f"{_EXPECTED}, got a package that does not say which inputs it takes")
    if "archive_format" not in members:
        raise ValueError(f"{_EXPECTED}, got {os.fspath(path)!r}, which torch.load may read")
    with Path(path).open("rb") as file:
        return torch.export.load(file).module()


def _load_torchscript(path: Path) -> Callable[..., Any]:
    if not has_torchscript():
        raise RuntimeError(
            f"{path} is TorchScript, which torch {torch.__version__} lacks: it ended with 2.15"
        )
    with ignoring_torchscripts_warnings():
        return torch.jit.load(path)
