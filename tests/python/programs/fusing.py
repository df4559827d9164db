"""Fuses a function, and compares it with eager PyTorch on other inputs than its examples."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import onnxrnn


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def fuse(function, *inputs, **options):
    module = function if isinstance(function, nn.Module) else Calling(function)
    return onnxrnn.fuse(module, inputs, **options)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_like_eager(function, draw, tolerance=2e-5, streams=3):
    """`draw()` gives inputs. One stream runs alone, and then several together."""
    fused, calls = fuse(function, *draw()), [draw() for _ in range(streams)]
    with torch.no_grad():
        expected = [function(*pytree.tree_map(torch.clone, inputs)) for inputs in calls]
    assert_close(fused(*calls[0]), expected[0], tolerance)

    def stacked(trees):
        return pytree.tree_map(lambda *each: torch.stack(each), *trees)

    assert_close(torch.vmap(fused)(*stacked(calls)), stacked(expected), tolerance)
    return fused
