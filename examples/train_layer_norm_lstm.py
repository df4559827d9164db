"""Trains a layer-norm LSTM twice, as a Python loop and with onnxrnn.scan, and prints both times.

It learns to predict the next character of Python's reference manual, from the package pydoc_data.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import trange

import onnxrnn

State = tuple[Tensor, Tensor]
STEPS, BATCH, HIDDEN = 100, 8, 96


class LayerNormLSTM(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_x = nn.Sequential(nn.Linear(size, 4 * size, False), nn.LayerNorm(4 * size))
        self.from_h = nn.Sequential(nn.Linear(size, 4 * size, False), nn.LayerNorm(4 * size))
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = state
        write, keep, value, show = (self.from_x(x) + self.from_h(h)).chunk(4, 1)
        c = keep.sigmoid() * c + write.sigmoid() * value.tanh()
        h = show.sigmoid() * self.norm(c).tanh()
        return h, (h, c)


def python_loop(cell: nn.Module, xs: Tensor, state: State) -> tuple[Tensor, State]:
    ys = []
    for x in xs:
        y, state = cell(x, state)
        ys.append(y)
    return torch.stack(ys), state


def train(name: str, run, text: Tensor, batches: int) -> None:
    torch.manual_seed(0)
    letters = int(text.max()) + 1
    embed, cell = nn.Embedding(letters, HIDDEN), LayerNormLSTM(HIDDEN)
    head = nn.Linear(HIDDEN, letters)
    optimizer = torch.optim.Adam(nn.ModuleList([embed, cell, head]).parameters(), lr=0.003)
    start = time.perf_counter()
    for _ in (progress := trange(batches, desc=name)):
        places = torch.randint(len(text) - STEPS, [BATCH]) + torch.arange(STEPS + 1)[:, None]
        ys, _ = run(cell, embed(text[places[:-1]]), (torch.zeros(BATCH, HIDDEN),) * 2)
        loss = nn.functional.cross_entropy(head(ys).flatten(0, 1), text[places[1:]].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    print(f"{name}: {time.perf_counter() - start:.1f} s, loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200, help="how many to train on")
    batches = max(parser.parse_args().batches, 1)
    codes = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    text = codes.unique(return_inverse=True)[1]
    train("Python loop", python_loop, text, batches)
    train("onnxrnn.scan", onnxrnn.scan, text, batches)


if __name__ == "__main__":
    main()
