"""Drives CMake, which holds all the build logic."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

OLDEST_TORCH = (2, 11)


def find_tool(name: str) -> str | None:
    """Prefers this environment's tool, even if it is not activated: the system's may be too old."""
    try:
        package = distribution(name)
        for file in package.files or []:
            if file.name == name and (tool := shutil.which(str(package.locate_file(file)))):
                return str(Path(tool).resolve())
    except PackageNotFoundError:
        pass
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)


class CMakeBuild(build_ext):
    def run(self) -> None:
        source = Path(__file__).resolve().parent
        build = Path(os.environ.get("ONNXRNN_BUILD_DIR", self.build_temp)).resolve()
        in_place = self.inplace or self.editable_mode
        package = (source / "python" if in_place else Path(self.build_lib).resolve()) / "onnxrnn"
        cmake, ninja = find_tool("cmake"), find_tool("ninja")
        if cmake is None:
            sys.exit(
                "Building onnxrnn needs CMake 3.24 or later, and found none: pip install cmake"
            )
        generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(min(os.cpu_count() or 1, 8))
        python = f"-DPython_EXECUTABLE={sys.executable}"
        for arguments in (
            ["--fresh", "-S", str(source), "-B", str(build), python, *generator],
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(package), "--strip"],
        ):
            subprocess.run([cmake, *arguments], check=True)

    def get_output_mapping(self) -> dict[str, str]:
        return {}  # CMake has put everything in its place


def torch_requirement() -> str:
    """LibTorch's ABI changes with each minor version, so a wheel needs the one that built it."""
    supported = "torch>={}.{}".format(*OLDEST_TORCH)
    if {"sdist", "egg_info"} & set(sys.argv):
        return supported
    try:
        found = version("torch")
    except PackageNotFoundError:
        sys.exit(f'Building onnxrnn needs torch, and found none: pip install "{supported}"')
    major, minor = map(int, found.split(".")[:2])
    if (major, minor) < OLDEST_TORCH:
        sys.exit(f"Building onnxrnn needs {supported}, got {found}")
    return f"torch=={major}.{minor}.*"


setup(
    ext_modules=[Extension("onnxrnn._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[
        torch_requirement(),
        "numpy",
        "onnx>=1.19.1",
        "networkx>=2.5",
        "onnx2fx>=0.0.1,<0.1",
        "onnx_ir>=0.1.16",
        "onnxscript>=0.6",
        "protobuf>=4.25.1",
    ],
)
