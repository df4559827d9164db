"""The C runtime as the package holds it, and the example in C."""

import re
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

import onnxrnn
from compatibility.saved_modules import SAVED
from package.test_cpp_deployment import PACKAGE, configure_command, run, succeed
from support.shared_data import REPOSITORY, shared_path, zoo_entries, zoo_entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it relies on glibc and ldd")


def fused_file(name, folder):
    path, runs = zoo_entry(name)
    module = onnxrnn.convert(path, constants=zoo_entries()[name].get("constants"))
    onnxrnn.fuse(module, [torch.tensor(x) for x in runs[0].values()]).save(folder / name)
    return folder / name


def built_example(folder, prefix):
    succeed(*configure_command(REPOSITORY / "examples" / "c", folder, prefix))
    succeed("cmake", "--build", folder)
    return folder / "detect_speech"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    return built_example(folder, PACKAGE), fused_file("silero_vad", folder)


def test_it_is_small_and_needs_only_the_standard_libraries():
    library = Path(onnxrnn.runtime_path())
    assert library.stat().st_size < 5e6
    needed = set(re.findall(r"^\s*(lib[\w+]+)\.so", succeed("ldd", library), re.MULTILINE))
    assert "libc" in needed and needed <= {"libstdc++", "libm", "libgcc_s", "libc", "libpthread"}


def assert_detects_as_onnx_runtime(program, model, wav):
    printed = np.loadtxt(succeed(program, model, wav).splitlines())
    audio, _ = soundfile.read(wav, dtype="float32")
    padded = np.pad(audio, (64, -len(audio) % 512))
    session = onnxruntime.InferenceSession(shared_path("models", "silero_vad.onnx"))
    state, expected = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(audio), 512):
        feed = {"input": padded[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        expected.append([start / 16000, probability.item()])
    np.testing.assert_allclose(printed, expected, atol=1e-4)


def test_the_example_streams_a_recording(example, tmp_path):
    assert_detects_as_onnx_runtime(*example, speech := shared_path("models", "speech_16k.wav"))
    with soundfile.SoundFile(tmp_path / "x.wav", "w", 16000, 1, format="WAVEX") as file:
        file.write(soundfile.read(speech, 5000)[0])
        file.title = "a chunk after the samples"
    assert_detects_as_onnx_runtime(*example, tmp_path / "x.wav")


def test_the_example_names_what_is_wrong(example, tmp_path):
    (program, model), stereo = example, tmp_path / "stereo.wav"
    soundfile.write(stereo, np.zeros((9, 2)), 16000)
    for arguments, message in [
        ((model, stereo), "expected one channel"),
        ((model, model), "expected a WAV file"),
        ((stereo, stereo), "must come from onnxrnn.fuse"),
        ((SAVED / "0.3.0" / "fused" / "model.onnxrnn", stereo), "expected Silero"),
    ]:
        done = run(program, *arguments)
        assert done.returncode == 1 and message in done.stderr


@pytest.mark.parametrize("name", ["sample", "silero_vad", "gtcrn", "bsrnn_xxt", "unity_hallway"])
@pytest.mark.quick("sample", "silero_vad")
def test_a_run_allocates_nothing_and_takes_no_lock(name, tmp_path):
    is_sample = name == "sample"
    model = SAVED / "0.3.0" / "fused" / "model.onnxrnn" if is_sample else fused_file(name, tmp_path)
    source, program = Path(__file__).with_name("count_in_run.c"), tmp_path / "count"
    link = [onnxrnn.runtime_path(), f"-Wl,-rpath,{PACKAGE / 'lib'}", "-rdynamic", "-ldl"]
    succeed("cc", source, f"-I{PACKAGE / 'include'}", "-o", program, *link)
    in_open, *in_runs = map(int, succeed(program, model).split())
    assert in_open > 0 and in_runs == [0, 0, 1]  # one run asks for too many streams


@pytest.mark.slow
def test_it_builds_alone(example, tmp_path):
    options = {"ONNXRNN_OPS": "OFF", "ONNXRNN_BASELINE_ONLY": "ON"}
    succeed(*configure_command(REPOSITORY, tmp_path / "build", **options))
    succeed("cmake", "--build", tmp_path / "build", "--parallel", "2")
    succeed("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    program = built_example(tmp_path / "example", tmp_path / "prefix")
    assert_detects_as_onnx_runtime(program, example[1], shared_path("models", "speech_16k.wav"))
