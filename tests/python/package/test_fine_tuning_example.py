"""examples/fine_tune_silero_vad.py"""

import os
import re

import numpy as np
import pytest

from support.processes import run_python
from support.shared_data import REPOSITORY, shared_path


def real_speech_in_hiss(folder):
    import soundfile

    hiss = np.random.default_rng(0).uniform(-0.6, 0.6, 20 * 16000)
    soundfile.write(noise := folder / "hiss.wav", hiss, 16000)
    return "--speech", shared_path("models", "speech_16k.wav"), "--noise", noise, "--steps", "10"


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.slow
def test_the_held_out_loss_falls_and_the_new_file_drops_in(is_real, tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("soxr")
    options = real_speech_in_hiss(tmp_path) if is_real else ("--steps", "20")
    script = REPOSITORY / "examples/fine_tune_silero_vad.py"
    output = run_python(script, tmp_path / "new.onnx", *options)
    for rate in (16000, 8000):
        losses = np.array(re.findall(rf"{rate} Hz, step.* loss (\S+)", output), float)
        found = re.search(rf"{rate} Hz: (\d+)% before, (\d+)% after; (\S+) from", output)
        before, after, difference = map(float, found.groups())
        assert losses[-1] < losses[0]
        assert difference < 1e-4
        if not is_real:  # of whose speech only 3 s are held out
            assert losses[-1] < 0.8 * losses[0]
            assert after > before
