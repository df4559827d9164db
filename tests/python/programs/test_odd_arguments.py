"""With unusual arguments, too, an operator gives what eager PyTorch gives, or is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from programs.fusing import assert_like_eager, fuse


def draw():
    return torch.randn(3, 5, 7), torch.randn(3, 5, 7)


def narrow(x):
    return (x * 99).long().to(torch.int8)


def out_arguments(x, y):
    values, indices = torch.zeros(5, 7), torch.zeros(5, 7).long()
    torch.max(x, 0, out=(values, indices))
    return (
        values,
        indices,
        torch.add(x > 0, y > 0, out=torch.empty_like(x)),
        torch.mul(narrow(x), narrow(y), out=torch.empty_like(x)),
        torch.exp(x.abs() + 99, out=torch.empty_like(x).double()),
        narrow(x).clamp_min_(narrow(y)).add_(narrow(y).long() * 9),
    )


FUNCTIONS = {
    "out": out_arguments,
    "scalars of another type": lambda x, y: (
        narrow(x) // 300,
        narrow(x).byte() % -3,
        narrow(x).maximum((y[0, 0, 0] * 999).long()),
        narrow(x).clamp(-100, 100),
        F.threshold((x * 3).long(), -1.5, 2.5),
        x.long().addcmul(y.long(), y.long(), value=2.5),
        torch.addmv(x[0, :, 0].long(), x[0].long(), y[0, 0].long(), beta=0.5, alpha=2.5),
    ),
    "a sum of truths": lambda x, y: (x > 0).sum(0, dtype=torch.bool) * 1.5,
    "infinity beside NaN": lambda x, y: (x / 0).hypot(y.log()),
    "uneven pools": lambda x, y: (
        F.adaptive_max_pool1d(x, 3),
        F.adaptive_max_pool2d(x, (7, 2)),
        F.adaptive_max_pool3d(x[None], (2, None, 4)),
    ),
    "a cast in a formula's formula": lambda x, y: torch.logspace(x[0, 0, 0], 2, 4),
    "inference mode": torch.inference_mode()(
        lambda x, y: (x.mT.reshape(-1), x.mT.contiguous(), x.double(), F.linear(x, y[0]).var(0))
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_agrees(name):
    assert_like_eager(FUNCTIONS[name], draw)


def test_a_forward_in_inference_mode():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(7, 4), nn.Linear(12, 2)

        @torch.inference_mode()
        def forward(self, x, y):
            return self.head(self.gru(x + y)[0].transpose(0, 1).flatten(1))

    assert_like_eager(Model(), draw)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        # These select nothing from the examples.
        (lambda x, y: x[y > 99].sum(), "aten.index.* size of what a mask selects"),
        (lambda x, y: (x > 99).nonzero(), "aten.nonzero.* size of its result"),
        (lambda x, y: x.masked_select(y > 99).sum(), "aten.masked_select.* size of its result"),
        (lambda x, y: F.adaptive_max_pool1d(x, 3, True)[1] + 1, "a pool's indices"),
        (lambda x, y: x.index_fill(1, torch.tensor([-1]), y[0, 0, 0]), "aten.index_fill"),
        (lambda x, y: torch.linspace(x[0, 0, 0], 9, 5, dtype=torch.int64), "aten.linspace"),
        (lambda x, y: F.interpolate(narrow(x).byte()[None], 3, mode="bilinear"), "only for floats"),
    ],
)
def test_it_is_refused(function, message):
    with pytest.raises(RuntimeError, match=f"cannot hold .*{message}"):
        fuse(function, *draw())
