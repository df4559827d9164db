"""Trains a peephole LSTM, which torch.nn cannot express, on batches of unequal lengths.

Each step of a sequence has a value and a mark. The task is to add up the two marked values.
"""

import argparse

import torch
from torch import Tensor

import onnxrnn


class Adder(torch.nn.Module):
    def __init__(self, hidden_size: int = 32) -> None:
        super().__init__()

        def parameter(*shape: int) -> torch.nn.Parameter:
            bound = hidden_size**-0.5
            return torch.nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

        # The first axis is the direction. The gates are i, o, f, c, and the peepholes i, o, f.
        self.W = parameter(1, 4 * hidden_size, 2)
        self.R = parameter(1, 4 * hidden_size, hidden_size)
        self.B = parameter(1, 8 * hidden_size)
        self.P = parameter(1, 3 * hidden_size)
        with torch.no_grad():
            self.B[0, 2 * hidden_size : 3 * hidden_size] += 2  # start by remembering
        self.readout = torch.nn.Linear(hidden_size, 1)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        _, last, _ = onnxrnn.lstm(
            x, self.W, self.R, self.B, lengths, P=self.P, return_sequences=False
        )
        return self.readout(last[0]).squeeze(1)


def make_batch(rows: int = 64, longest: int = 24) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences [T, N, 2], their lengths in no particular order, and the sums."""
    lengths = torch.randint(4, longest + 1, (rows,))
    padding = torch.arange(longest)[:, None] >= lengths
    values = 2 * torch.rand(longest, rows) - 1
    marked = torch.rand(longest, rows).masked_fill(padding, -1).topk(2, dim=0).indices
    marks = torch.zeros(longest, rows).scatter(0, marked, 1)
    x = torch.stack([values, marks], dim=2)
    x[padding] = torch.nan  # to show that padding reaches neither the loss nor a gradient
    return x, lengths, (values * marks).sum(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="batches to train on")
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = Adder()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(steps + 1):
        x, lengths, sums = make_batch()
        loss = torch.nn.functional.mse_loss(model(x, lengths), sums)
        if step % 50 == 0 or step == steps:
            print(f"step {step:4d}  loss {loss.item():.4f}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main()
