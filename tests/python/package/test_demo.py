"""examples/silero_vad_demo.py"""

import importlib.util
import os
import re
import sys

import numpy as np
import pytest

from support.onnx_models import single_node_model
from support.samples import make_call
from support.shared_data import REPOSITORY, shared_path

for package in ("silero_vad", "soundfile", "soxr"):
    if importlib.util.find_spec(package) is None and not os.environ.get("CI"):
        pytest.skip(f"the demo needs {package}", allow_module_level=True)

spec = importlib.util.spec_from_file_location("demo", REPOSITORY / "examples/silero_vad_demo.py")
demo = importlib.util.module_from_spec(spec)
spec.loader.exec_module(demo)


@pytest.fixture
def run_demo(monkeypatch, capsys, set_threads):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo", *map(str, arguments)])
        demo.main()
        return capsys.readouterr().out

    return run


def segments_in(output):
    return np.array(re.findall(r"([\d.]+) s to +([\d.]+) s", output), float)


def difference_in(output):
    return float(re.search(r"difference from ONNX Runtime: (\S+)", output)[1])


def test_the_generated_phrases_are_found_and_the_beep_is_not(run_demo, monkeypatch):
    modules, make_step = [], demo.torch_step
    monkeypatch.setattr(demo, "torch_step", lambda m, **k: modules.append(m) or make_step(m, **k))
    output = run_demo()
    np.testing.assert_allclose(segments_in(output), [[1.0, 2.8], [5.3, 6.9]], atol=0.25)
    assert difference_in(output) < 1e-4
    timed = re.findall(r"  (\w[\w, ]+?) +\d+ us +\d+ us", output)
    assert timed == ["onnxrnn, fused", "ONNX Runtime", "onnx2fx with onnxrnn", "stock onnx2fx"]
    assert re.search(r"in one call of over_time: \d+ us", output)
    assert type(modules.pop(0)).__name__ == "Fused"
    uses_ours = [
        any("onnxrnn" in getattr(part, "code", "") for part in module.modules())
        for module in modules
    ]
    assert uses_ours == [True, False]
    assert "silero_vad" not in sys.modules


@pytest.mark.slow
def test_real_speech(run_demo):
    output = run_demo("--wav", shared_path("models", "speech_16k.wav"))
    assert 5 < np.diff(segments_in(output)).sum() < 10
    assert difference_in(output) < 1e-4


@pytest.mark.slow
def test_silence_shorter_than_a_frame(run_demo, tmp_path):
    demo.soundfile.write(tmp_path / "short.wav", np.zeros(10), 16000)
    assert "No speech found" in run_demo("--wav", tmp_path / "short.wav")


@pytest.mark.parametrize(
    ("rate", "channels", "container", "samples"),
    [
        (16000, 1, "WAV", "PCM_16"),
        (8000, 1, "WAV", "PCM_U8"),
        (8000, 1, "WAV", "ULAW"),
        (44100, 2, "WAV", "PCM_24"),
        (22050, 2, "WAV", "PCM_32"),
        (48000, 6, "WAVEX", "FLOAT"),
        (96000, 1, "WAVEX", "DOUBLE"),
    ],
)
def test_any_wav_becomes_mono_at_16_khz(rate, channels, container, samples, tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    only_in_the_last = np.outer(tone(rate), np.arange(channels) == channels - 1)
    demo.soundfile.write(tmp_path / "tone.wav", only_in_the_last, rate, samples, format=container)
    audio = demo.read_audio(tmp_path / "tone.wav")
    assert (audio.dtype, audio.shape) == (np.float32, (16000,))
    np.testing.assert_allclose(audio[200:-200], tone(16000)[200:-200] / channels, atol=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "cannot open .*bad.wav"),
        (lambda path: path.mkdir(), "cannot open .*bad.wav"),
        (lambda path: path.write_text("not a sound"), "cannot read .*bad.wav as audio"),
        (lambda path: demo.soundfile.write(path, [], 44100), "holds no samples"),
        (lambda path: demo.soundfile.write(path, [np.nan], 16000, "FLOAT"), "NaN"),
    ],
)
def test_a_bad_file_is_refused(make, message, run_demo, tmp_path):
    make(tmp_path / "bad.wav")
    with pytest.raises(SystemExit, match=message):
        run_demo("--wav", tmp_path / "bad.wav")


def test_a_release_whose_model_has_no_lstm_is_refused(run_demo, tmp_path, monkeypatch):
    data = tmp_path / "silero_vad" / "data"
    data.mkdir(parents=True)
    (data.parent / "__init__.py").touch()
    (data / "silero_vad.onnx").write_bytes(
        single_node_model(make_call("rnn"))[0].SerializeToString()
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match=r"LSTM node: run `pip install --no-deps silero-vad=="):
        run_demo()


def test_segments_bridge_dips_and_short_pauses():
    probabilities = [0.4, 0.9, 0.4, 0.1, 0.9, 0.1, 0.4, 0.1, 0.1, 0.6]
    segments = demo.find_segments(np.array(probabilities), duration=0.3)
    np.testing.assert_allclose(segments, [[0.032, 0.16], [0.288, 0.3]])
