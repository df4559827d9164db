"""Installs a commit by each documented route, in a new environment, and runs the README there.

For Linux, with git, a C++20 compiler and, for the conda route, micromamba. Each route compiles the
library, and most download a torch of several gigabytes.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
BUILD_TOOLS = ("setuptools>=77", "pybind11>=2.13", "cmake>=3.24", "ninja")
OLDEST_TORCH = "2.11"
CONDA_PACKAGES = ("python=3.11", "pytorch=2.13.0=cpu*", "onnx", "onnxruntime=*=*cpu*", "pip")
LAST_WITH_TORCHSCRIPT = (2, 15)


class CheckError(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


@dataclass
class Workspace:
    """A folder outside the checkout, in which every command runs."""

    folder: Path
    commit: str
    model: Path
    dist: Path

    @property
    def url(self) -> str:
        # An older pip refuses a URL without a host after `name @`.
        return f"git+{REPOSITORY.as_uri().replace('://', '://localhost')}@{self.commit}"

    def run(self, *command: str | Path, status: int = 0) -> str:
        """The command's output and errors. They also go to the folder's log."""
        words = [str(word) for word in command]
        # pip's builds happen in here too, so that a path of theirs in the package is recognised.
        environment = os.environ | {"TMPDIR": str(self.folder), "PYTHONPATH": ""}
        done = subprocess.run(
            words,
            cwd=self.folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with (self.folder / "log.txt").open("a") as log:
            log.write(f"$ {shlex.join(words)}\n{done.stdout}\n")
        outcome = f"ended with {done.returncode}, not {status}:\n{done.stdout[-4000:]}"
        require(done.returncode == status, f"{shlex.join(words)}\n{outcome}")
        return done.stdout

    def empty(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def new_venv(self, name: str) -> Path:
        self.run(sys.executable, "-m", "venv", self.empty(name))
        return self.folder / name / "bin/python"

    def pip(self, python: Path, *arguments: str | Path) -> None:
        self.run(python, "-m", "pip", *arguments)


def install_isolated(space: Workspace) -> Path:
    """From git, with build isolation, which picks the newest torch."""
    python = space.new_venv("isolated")
    space.pip(python, "install", "--no-cache-dir", f"onnxrnn[verify] @ {space.url}")
    return python


def install_beside_pypi_torch(space: Workspace) -> Path:
    """From git, against the oldest torch that is supported."""
    python = space.new_venv("pypi")
    space.pip(python, "install", f"torch=={OLDEST_TORCH}.*")
    return _install_beside_torch(space, python)


def install_beside_conda_torch(space: Workspace) -> Path:
    """From git, against conda-forge's torch."""
    prefix = space.empty("conda")
    channel = ("--override-channels", "--channel", "conda-forge")
    space.run("micromamba", "create", "--yes", "--prefix", prefix, *channel, *CONDA_PACKAGES)
    return _install_beside_torch(space, prefix / "bin/python")


def _install_beside_torch(space: Workspace, python: Path) -> Path:
    before = torch_version(space, python)
    space.pip(python, "install", *BUILD_TOOLS)
    # pip keeps the wheel of a commit, and would reuse one that was built for another torch.
    options = ("--no-build-isolation", "--no-cache-dir")
    space.pip(python, "install", *options, f"onnxrnn[verify] @ {space.url}")
    require(torch_version(space, python) == before, f"installing replaced torch {before}")
    return python


def distributions(space: Workspace) -> Path:
    """The folder with the sdist and the oldest torch's wheel, which are built if need be."""
    if not space.dist.exists():
        source = space.empty("source")
        space.run("git", "clone", "--quiet", "--no-checkout", REPOSITORY, source)
        space.run("git", "-C", source, "checkout", "--quiet", space.commit)
        script = source / "scripts/build_wheels.py"
        space.run(sys.executable, script, "--torch", OLDEST_TORCH, "--output", space.dist)
    return space.dist


def install_wheel(space: Workspace) -> Path:
    """From the wheel for an old torch, which it must bring along."""
    (wheel,) = distributions(space).glob(f"*+torch{OLDEST_TORCH}-*manylinux*.whl")
    python = space.new_venv("wheel")
    space.pip(python, "install", f"{wheel}[verify]")
    found = torch_version(space, python)
    require(found.startswith(f"{OLDEST_TORCH}."), f"{wheel.name} brought torch {found}")
    return python


def install_sdist(space: Workspace) -> Path:
    """From the sdist, with build isolation, which picks the newest torch."""
    (sdist,) = distributions(space).glob("*.tar.gz")
    python = space.new_venv("sdist")
    space.pip(python, "install", f"{sdist}[verify]")
    return python


ROUTES: dict[str, Callable[[Workspace], Path]] = {
    "isolated": install_isolated,
    "pypi": install_beside_pypi_torch,
    "conda": install_beside_conda_torch,
    "wheel": install_wheel,
    "sdist": install_sdist,
}


def ask(space: Workspace, python: Path, code: str) -> str:
    """The last line that `code` prints."""
    return space.run(python, "-c", code).splitlines()[-1]


def torch_version(space: Workspace, python: Path) -> str:
    return ask(space, python, "from importlib.metadata import version; print(version('torch'))")


def check_conversion(space: Workspace, python: Path, torch: tuple[int, ...]) -> None:
    command = (python.with_name("onnxrnn"), "convert", space.model, "--constant", "sr=16000")
    for name in ("vad.pt2", "vad.pt"):
        output = space.folder / name
        output.unlink(missing_ok=True)
        works = name == "vad.pt2" or torch <= LAST_WITH_TORCHSCRIPT
        said = space.run(
            *command, "--shape", "input=batch,576", "-o", output, status=int(not works)
        )
        require(output.exists() == works and "Traceback" not in said, f"for {name}:\n{said}")
        if works:
            require("Not verified" not in said, f"{name} was not verified:\n{said}")
        else:
            require("no TorchScript" in said and ".pt2" in said, f"an unclear refusal:\n{said}")


def check_readme(space: Workspace, python: Path) -> None:
    readme = space.run("git", "-C", REPOSITORY, "show", f"{space.commit}:README.md")
    blocks = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)
    require(blocks, "the README has no Python")
    shutil.copyfile(space.model, space.folder / "silero_vad.onnx")
    space.run(python, "-c", "\n".join(blocks))


def check_files(space: Workspace, python: Path, torch: tuple[int, ...]) -> None:
    (package,) = python.parents[1].glob("lib/python3.[0-9][0-9]/site-packages/onnxrnn")
    (metadata,) = package.parent.glob("onnxrnn-*.dist-info/METADATA")
    pins = re.findall(r"^Requires-Dist: (torch\b.*)", metadata.read_text(), re.MULTILINE)
    require(pins == ["torch=={}.{}.*".format(*torch)], f"torch {torch} is pinned as {pins}")
    require((package / "py.typed").exists(), "py.typed is missing")
    # Python writes its own path into the bytecode when it installs or imports a module.
    for file in package.rglob("*"):
        if file.is_file() and file.suffix != ".pyc":
            content = file.read_bytes()
            for path in (space.folder, REPOSITORY, sys.base_prefix):
                require(os.fsencode(path) + b"/" not in content, f"{file} holds the path {path}")


def check_process(space: Workspace, python: Path) -> None:
    """Runs the tests of what a process loads, with the installed package."""
    tests = REPOSITORY / "tests/python/package/test_installed_package.py"
    space.pip(python, "install", "pytest", "hypothesis")
    space.run(python, "-m", "pytest", "-p", "no:cacheprovider", "--quiet", tests)


def check_route(space: Workspace, name: str) -> str:
    python = ROUTES[name](space)
    version = torch_version(space, python)
    torch = tuple(map(int, version.split(".")[:2]))
    space.pip(python, "check")
    check_files(space, python, torch)
    check_readme(space, python)
    check_conversion(space, python, torch)
    check_process(space, python)
    return version


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", action="append", choices=ROUTES, help="default: all")
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument(
        "--silero",
        type=Path,
        default=REPOSITORY.parent / "shared/models/silero_vad.onnx",
        help="Silero VAD's ONNX file",
    )
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the environments")
    parser.add_argument("--dist", type=Path, help="a folder that build_wheels.py has filled")
    options = parser.parse_args()
    if not options.silero.is_file():
        parser.error(f"--silero must name a file, got {options.silero}")
    resolve = ["git", "-C", str(REPOSITORY), "rev-parse", "--verify", options.commit]
    commit = subprocess.check_output(resolve, text=True).strip()

    failures = 0
    for name in options.route or ROUTES:
        with tempfile.TemporaryDirectory(prefix="onnxrnn-") as scratch:
            folder = (options.keep or Path(scratch)).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            print(f"{name}: ", end="", flush=True)
            try:
                dist = (options.dist or folder / "dist").resolve()
                torch = check_route(Workspace(folder, commit, options.silero.resolve(), dist), name)
                print(f"passed with torch {torch}")
            except (CheckError, FileNotFoundError) as error:
                failures += 1
                print(f"FAILED\n{error}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
