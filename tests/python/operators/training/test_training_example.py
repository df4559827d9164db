"""examples/train_peephole_lstm.py"""

import runpy
import sys

from support.shared_data import REPOSITORY


def test_the_loss_falls(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_peephole_lstm.py", "--steps", "400"])
    runpy.run_path(str(REPOSITORY / "examples/train_peephole_lstm.py"), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 9
    assert losses[0] > 0.4  # guessing scores 2/3
    assert losses[-1] < losses[0] / 20
