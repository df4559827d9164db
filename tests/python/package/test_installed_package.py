"""What the built package holds and loads. scripts/check_installation.py runs these too."""

import json
import re
import shlex
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import onnxrnn
from onnxrnn._operators import library as _library
from support.processes import run_python
from support.shared_data import REPOSITORY

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
BUILT_FOR = ".".join(torch.__version__.split(".")[:2])


def test_the_built_files_hold_no_path_of_the_build_machine():
    package = Path(onnxrnn.__file__).parent
    built = [package / "_built_with.py", *package.glob("_C.*so"), *package.glob("lib/**/*.*")]
    assert Path(onnxrnn.library_path()) in built
    folders = [REPOSITORY, sys.prefix, sysconfig.get_path("include")]
    for file in built:
        content = file.read_bytes()
        assert [folder for folder in folders if f"{folder}/".encode() in content] == [], file


@needs_linux
def test_threaded_calls_load_one_openmp_runtime():
    script = """
import torch, onnxrnn
torch.set_num_threads(2)
x, weights = torch.randn(20, 32, 128, requires_grad=True), torch.randn(1, 512, 128)
onnxrnn.lstm(x, weights, weights)[0].sum().backward()
print(onnxrnn.build_info(), open("/proc/self/maps").read())
"""
    runtimes = set(re.findall(r"/\S*/lib[gi]?omp[^/\s]*", run_python("-c", script)))
    assert len(runtimes) == int(torch.backends.openmp.is_available()), runtimes


@needs_linux
def test_another_torch_is_refused_before_anything_loads():
    script = """
import sys, torch
torch.__version__ = "2.99.1+cpu"
try:
    import onnxrnn
except ImportError as error:
    print(error)
maps = open("/proc/self/maps").read()
assert "libonnxrnn" not in maps and "onnxrnn/_C" not in maps and "onnxrnn.nn" not in sys.modules
"""
    problem, *lines = run_python("-c", script).splitlines()
    assert f"built for torch {BUILT_FOR}, but torch 2.99.1+cpu is installed" in problem
    commands = [shlex.split(line) for line in lines if line.startswith(" ")]
    assert commands[0] == [sys.executable, "-m", "pip", "install", f"torch=={BUILT_FOR}.*"]
    assert "--no-build-isolation" in commands[-1]


GIT = {"vcs": "git", "commit_id": "1a2b"}


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a/b", "vcs_info": GIT}, ["git+file:///a/b@1a2b"]),
        ({"url": "file:///a/b", "dir_info": {}}, ["file:///a/b"]),
        ({"url": "file:///a/b", "dir_info": {"editable": True}}, ["--editable", "file:///a/b"]),
        ({"url": "file:///a/b.tar.gz", "archive_info": {}}, ["file:///a/b.tar.gz"]),
        ({"url": "file:///a/b.whl", "archive_info": {}}, ["."]),
        (None, ["."]),
    ],
    ids=["git", "folder", "editable", "sdist", "wheel", "index"],
)
def test_the_rebuild_command_names_what_was_installed(origin, source, tmp_path, monkeypatch):
    record = tmp_path / "onnxrnn-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: onnxrnn\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.99.1")
    with pytest.raises(ImportError) as refusal:
        _library._require_same_torch()
    assert shlex.split(str(refusal.value).splitlines()[-1])[-len(source) :] == source
    assert ("in its source folder" in str(refusal.value)) == (source == ["."])
