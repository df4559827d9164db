"""The loop that `scan` must equal, and a comparison of the two."""

import importlib.util
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map

import onnxrnn
from support.shared_data import shared_path


def shared_cells():
    spec = importlib.util.spec_from_file_location("cells", shared_path("cells.py"))
    module = sys.modules["cells"] = importlib.util.module_from_spec(spec)  # where Dynamo looks
    spec.loader.exec_module(module)
    return module


def loop(step, xs, state, reverse=False):
    steps = range(len(tree_leaves(xs)[0]))
    ys = {}
    for t in reversed(steps) if reverse else steps:
        ys[t], state = step(tree_map(lambda x, t=t: x[t], xs), state)
    stack = lambda *all: None if all[0] is None else torch.stack(all)  # noqa: E731
    return tree_map(stack, *(ys[t] for t in steps)), state


def fused(*args, **kwargs):
    return onnxrnn.scan(*args, **kwargs, strict=True)


def loss_of(results):
    """Each element has another weight in it."""
    parts = [x.flatten() for x in tree_leaves(results) if x is not None and x.requires_grad]
    return sum((x * torch.arange(i, i + len(x)).cos()).sum() for i, x in enumerate(parts))


def with_gradients(results, leaves):
    if not leaves:
        return results
    return results, torch.autograd.grad(loss_of(results), leaves, None, True, allow_unused=True)


def assert_equals_loop(step, xs, state, leaves=(), run=fused, tolerance=1e-10, **options):
    expected = with_gradients(loop(step, xs, state, **options), leaves)
    for _ in range(2):  # the second call finds the first one's plan
        actual = with_gradients(run(step, xs, state, **options), leaves)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)
