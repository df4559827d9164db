"""Builds the sdist, and from it a manylinux wheel for each supported minor version of torch.

A wheel has that version in its name, as in 0.3.0+torch2.15, and requires it. It serves the Python
that runs this script, on systems whose C and C++ libraries are no older than this one's.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TORCH_VERSIONS = ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
BUILD_TOOLS = ["setuptools>=77", "pybind11>=2.13", "cmake>=3.24", "ninja"]
WHEEL_TOOLS = ["build", "auditwheel>=6.4", "patchelf"]
# torch brings these, and a process must have only one copy of each.
LIBRARIES_OF_TORCH = ["libtorch*.so", "libc10.so", "libgomp.so.1"]


def run(environment: Path, *arguments: str | Path, **variables: str) -> None:
    """Runs a Python module of the virtual environment, with its tools on the path."""
    variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    command = [environment / "bin/python", "-m", *arguments]
    subprocess.run(command, env=os.environ | variables, cwd=environment.parent, check=True)


def build_wheel(environment: Path, sdist: Path, torch: str, output: Path) -> None:
    # The build reads only torch's headers and libraries, so CUDA's gigabytes are left out.
    run(environment, "pip", "install", "--quiet", "--no-deps", "--no-compile", f"torch=={torch}.*")
    work = environment.with_name("work")
    shutil.unpack_archive(sdist, work)
    (source,) = work.iterdir()
    (source / "setup.cfg").write_text(f"[egg_info]\ntag_build = +torch{torch}\n")
    run(environment, "build", "--wheel", "--no-isolation", "--skip-dependency-check", source)
    (wheel,) = source.glob("dist/*.whl")
    excluded = [f"--exclude={name}" for name in LIBRARIES_OF_TORCH]
    run(environment, "auditwheel", "repair", *excluded, "--wheel-dir", output, wheel)
    shutil.rmtree(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", choices=TORCH_VERSIONS, default=TORCH_VERSIONS)
    parser.add_argument("--output", type=Path, default=REPOSITORY / "dist")
    options = parser.parse_args()
    output = options.output.resolve()
    with tempfile.TemporaryDirectory(prefix="onnxrnn-") as scratch:
        environment = Path(scratch, "environment")
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        run(environment, "pip", "install", "--quiet", *BUILD_TOOLS, *WHEEL_TOOLS)
        only_sdist = ("--sdist", "--no-isolation", "--skip-dependency-check")
        run(environment, "build", *only_sdist, "--outdir", scratch, REPOSITORY)
        (sdist,) = Path(scratch).glob("*.tar.gz")
        for torch in options.torch:
            build_wheel(environment, sdist, torch, output)
        shutil.copy(sdist, output)


if __name__ == "__main__":
    main()
