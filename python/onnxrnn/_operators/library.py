"""Finds, checks and loads the operator library."""

import importlib
import json
import shlex
import sys
from pathlib import Path

import torch

try:
    _built_with = importlib.import_module("onnxrnn._built_with")
except ModuleNotFoundError as error:
    raise ImportError("onnxrnn's library is not built: run `make setup` in its checkout") from error

VERSION: str = _built_with.VERSION


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _installed_source() -> list[str] | None:
    """pip's arguments for the source of this installation, or None if a wheel was all it had."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("onnxrnn").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url = origin.get("url")
    if url is None or url.endswith(".whl"):
        return None
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    return ["--editable", url] if origin.get("dir_info", {}).get("editable") else [url]


def _require_same_torch() -> None:
    built = minor_version(_built_with.TORCH)
    if built == minor_version(torch.__version__):
        return
    pip = [sys.executable, "-m", "pip", "install"]
    rebuild = [*pip, "--no-build-isolation", "--no-deps", "--force-reinstall", "--no-cache-dir"]
    source = _installed_source()
    raise ImportError(
        f"onnxrnn was built for torch {built}, but torch {torch.__version__} is installed. "
        "Either install that torch:\n"
        f"    {shlex.join([*pip, f'torch=={built}.*'])}\n"
        f"or rebuild onnxrnn for this one{'' if source else ', in its source folder'}:\n"
        f"    {shlex.join([*pip, 'setuptools>=77', 'pybind11>=2.13', 'cmake>=3.24', 'ninja'])}\n"
        f"    {shlex.join(rebuild + (source or ['.']))}"
    )


# Another torch's ABI could crash the library, and its Python API could break our other modules.
_require_same_torch()


def library_path() -> str:
    """The shared library that holds the operators, for C++ programs to link or load."""
    return str(Path(__file__).resolve().parents[1] / "lib" / _built_with.LIBRARY)


def runtime_path() -> str:
    """The C runtime's shared library, which runs fused models without torch or Python."""
    return str(Path(library_path()).with_name(_built_with.RUNTIME))


torch.ops.load_library(library_path())
_C = importlib.import_module("onnxrnn._C")  # it also lets Ctrl-C end a long call


def build_info() -> dict[str, str]:
    """The versions that this build was made with, and the instruction set in use."""
    return {
        "version": VERSION,
        "torch": _built_with.TORCH,
        "compiler": _C.compiler,
        "instruction_set": _C.instruction_set(),
    }
