"""Lowering, tested differentially on seeded random graphs against eager PyTorch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from programs.fusing import assert_like_eager

SIZES = [1, 1, 2, 2, 3, 4, 5, 8, 9, 16, 17, 33]


def reshaped(x, r):
    sizes, left = [], x.numel()
    for _ in range(r.randrange(3)):
        sizes.append(r.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    return x.reshape(*sizes, left)


def sliced(x, r):
    axis = r.randrange(x.dim())
    return x[(slice(None),) * axis + (slice(r.randrange(x.size(axis)), None, r.choice([1, 2, 3])),)]


def like(x, y):
    """Elements of y, in the shape of x."""
    return y.flatten().repeat(math.ceil(x.numel() / y.numel()))[: x.numel()].view(x.shape)


def weights(r, *shape):
    return (torch.arange(math.prod(shape)).view(shape) * r.uniform(1, 99)).sin() / 4


def overwritten(x, y, r):
    result = x.clone()
    part = sliced(result, r)
    r.choice([part.copy_, part.add_, part.mul_])(like(part, y))
    return result


def convolved(x, y, r):
    x, width = x.reshape(-1, *(1, *x.shape)[-2:]), r.randrange(1, 4)
    kernel = weights(r, r.choice(SIZES), x.size(1), width)
    return F.conv1d(x, kernel, None, r.randrange(1, 4), width, r.randrange(1, 3))


def axis_of(x, r):
    return r.randrange(x.dim())


STEPS = [
    lambda x, y, r: reshaped(x, r),
    lambda x, y, r: sliced(x, r),
    lambda x, y, r: x.permute(r.sample(range(x.dim()), x.dim())),
    lambda x, y, r: x.flip(axis_of(x, r)),
    lambda x, y, r: x.roll(r.randrange(5), axis_of(x, r)),
    lambda x, y, r: torch.cat([x, like(x, y), x][: r.randrange(2, 4)], axis_of(x, r)),
    lambda x, y, r: torch.stack([x, x.sin()], axis_of(x, r)),
    lambda x, y, r: F.pad(x, [r.randrange(3), r.randrange(3)], value=r.choice([0, 2])),
    lambda x, y, r: x[..., [r.randrange(x.size(-1)) for _ in range(r.choice(SIZES))]],
    lambda x, y, r: x.unsqueeze(0).expand(r.choice([2, 3]), *x.shape),
    lambda x, y, r: r.choice([torch.tanh, torch.sigmoid, torch.relu, torch.cos, F.silu])(x),
    lambda x, y, r: r.choice([torch.add, torch.mul, torch.maximum])(x, like(x, y)),
    lambda x, y, r: x * like(x.narrow(axis_of(x, r), 0, 1), y).tanh() + x,
    lambda x, y, r: x - weights(r, *x.shape[axis_of(x, r) :]),
    lambda x, y, r: r.choice([x.mean, x.amax])(r.sample(range(x.dim()), 1 + axis_of(x, r)), True),
    lambda x, y, r: x.softmax(axis_of(x, r)),
    lambda x, y, r: F.layer_norm(x, x.shape[axis_of(x, r) :], eps=0.1),
    lambda x, y, r: (x @ weights(r, x.size(-1), r.choice(SIZES))).tanh(),
    lambda x, y, r: (x @ like(torch.empty(x.size(-1), r.choice(SIZES)), y).tanh() / 8).tanh(),
    overwritten,
    convolved,
]


def graph_of(seed):
    def function(*inputs):
        r, values = random.Random(seed), list(inputs)
        for _ in range(r.randrange(4, 24)):
            x = r.choice(values[-3:])
            result = r.choice(STEPS)(x, r.choice(values), r)
            if result.numel() < 6000 and result.dim() < 6 and result.size(-1) < 300:
                values.append(result)
        return [values[-1], *r.choices(values, k=2)]

    return function


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(100, 1000, 100))]
)
def test_random_graphs(first, subtests):
    for seed in range(first, first + 100):
        r = random.Random(-seed)
        shapes = [r.choices(SIZES, k=r.randrange(1, 4)) for _ in range(2)]
        with subtests.test(seed=seed):
            assert_like_eager(graph_of(seed), lambda: [torch.randn(x) for x in shapes], 1e-4)  # noqa: B023
