"""Signals and full disks, in a real process."""

import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.marks import needs_torchscript
from support.shared_data import shared_path

MODULE = [sys.executable, "-m", "onnxrnn"]
SCRIPT = [str(Path(sys.executable).with_name("onnxrnn"))]


def start(command, output, prepare=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)):
    output.write_text("earlier")
    arguments = [*command, "convert", shared_path("models", "dtln_1.onnx"), "-o", output]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(arguments, preexec_fn=prepare, **pipes)


def assert_ends_cleanly(process, output, status, message):
    errors = process.stderr.read()
    assert process.wait() == status
    assert "Traceback" not in errors
    assert errors.splitlines()[-1] == message
    assert [file.read_text() for file in output.parent.iterdir()] == ["earlier"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_while_the_file_is_made(number, tmp_path):
    with start(MODULE, tmp_path / "out.pt2") as process:
        next(line for line in process.stderr if "Exporting" in line)
        process.send_signal(number)
        assert_ends_cleanly(process, tmp_path / "out.pt2", 128 + number, "onnxrnn: interrupted")


@pytest.mark.parametrize("command", [MODULE, SCRIPT], ids=["module", "script"])
def test_ctrl_c_while_torch_loads(command, tmp_path):
    with start(command, tmp_path / "out.pt2") as process:
        while "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text():
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert_ends_cleanly(process, tmp_path / "out.pt2", 130, "onnxrnn: interrupted")


@pytest.mark.parametrize("name", [pytest.param("out.pt", marks=needs_torchscript), "out.pt2"])
@pytest.mark.quick("out.pt")
def test_a_full_disk(name, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with start(MODULE, tmp_path / name, limit_files) as process:
        message = f"onnxrnn: error: {tmp_path / name}: File too large"
        assert_ends_cleanly(process, tmp_path / name, 1, message)
