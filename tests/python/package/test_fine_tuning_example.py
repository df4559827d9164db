"""examples/fine_tune_silero_vad.py"""

import os
import re

import numpy as np
import pytest

from support.processes import run_python
from support.shared_data import REPOSITORY


def test_the_held_out_loss_falls_and_the_new_file_drops_in(tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("soxr")
    script = REPOSITORY / "examples/fine_tune_silero_vad.py"
    output = run_python(script, tmp_path / "new.onnx", "--steps", "20")
    for rate in (16000, 8000):
        losses = np.array(re.findall(rf"{rate} Hz, step.* loss (\S+)", output), float)
        found = re.search(rf"{rate} Hz: (\d+)% before, (\d+)% after; (\S+) from", output)
        before, after, difference = map(float, found.groups())
        assert losses[-1] < 0.8 * losses[0]
        assert after > before
        assert difference < 1e-4
