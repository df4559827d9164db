"""Drives CMake, which holds all the build logic."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        source = Path(__file__).resolve().parent
        build = Path(os.environ.get("ONNXRNN_BUILD_DIR", self.build_temp)).resolve()
        in_place = self.inplace or self.editable_mode
        package = (source / "python" if in_place else Path(self.build_lib).resolve()) / "onnxrnn"
        # An environment that is not activated still has its own CMake and Ninja.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        generator = ["-GNinja"] if shutil.which("ninja", path=path) else []
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(min(os.cpu_count() or 1, 8)))
        python = f"-DPython_EXECUTABLE={sys.executable}"
        for arguments in (
            ["--fresh", "-S", str(source), "-B", str(build), python, *generator],
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(package), "--strip"],
        ):
            subprocess.run(["cmake", *arguments], check=True, env={**os.environ, "PATH": path})

    def get_output_mapping(self) -> dict[str, str]:
        return {}  # CMake has put everything in its place


def torch_requirement() -> str:
    """LibTorch's ABI changes with each minor version, so a wheel needs the one that built it."""
    if {"sdist", "egg_info"} & set(sys.argv):
        return "torch>=2.11"
    major, minor = version("torch").split(".")[:2]
    return f"torch=={major}.{minor}.*"


setup(
    ext_modules=[Extension("onnxrnn._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[
        torch_requirement(),
        "numpy",
        "onnx>=1.19.1",
        "onnx2fx>=0.0.1,<0.1",
        "onnxscript>=0.6",
    ],
)
