"""Finds, checks and loads the operator library."""

import importlib
from pathlib import Path

import torch

try:
    _built_with = importlib.import_module("onnxrnn._built_with")
except ModuleNotFoundError as error:
    raise ImportError("onnxrnn's library is not built: run `make setup` in its checkout") from error


def _minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def library_path() -> str:
    """The shared library that holds the operators, for C++ programs to link or load."""
    return str(Path(__file__).resolve().parent / "lib" / _built_with.LIBRARY)


def build_info() -> dict[str, str]:
    """The versions that this build was made with, and the instruction set in use."""
    from onnxrnn import _C

    return {
        "version": _built_with.VERSION,
        "torch": _built_with.TORCH,
        "compiler": _C.compiler,
        "instruction_set": _C.instruction_set(),
    }


def load() -> None:
    """Registers the operators. Another torch's ABI could crash, so that is refused first."""
    built, running = _minor_version(_built_with.TORCH), _minor_version(torch.__version__)
    if built != running:
        raise ImportError(
            f"onnxrnn was built for torch {built}, but torch {torch.__version__} is installed. "
            f'Either install that torch:\n    pip install "torch=={built}.*"\n'
            "or rebuild onnxrnn for this one, from its source folder:\n"
            "    pip install setuptools pybind11 cmake ninja\n"
            "    pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir ."
        )
    torch.ops.load_library(library_path())
