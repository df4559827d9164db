"""Random operators. They have their own distributions, but not torch's numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from ..code import NotHeld
from ..values import Value
from .reductions import place_of_extreme
from .registry import lowers


def _read(lowering: Any, x: Any, dtype: torch.dtype) -> Any:
    return lowering.value(x, dtype) if isinstance(x, Tensor) else x


def _exponential(lowering: Any, like: Tensor, dtype: torch.dtype) -> Value:
    """Never 0, as torch's is not: callers divide by it, and take its logarithm."""
    return (-(-lowering.uniform(like, dtype)).call("log1p")).clamp(torch.finfo(dtype).eps / 4)


@lowers("rand", "rand_like")
def rand(lowering: Any, out: Tensor, _: Any) -> Value:
    return lowering.uniform(out, out.dtype)


@lowers("uniform")
def uniform(lowering: Any, out: Tensor, _: Tensor, low: float = 0, high: float = 1) -> Value:
    return lowering.uniform(out, out.dtype).call("fma", high - low, low)


@lowers("randint", "randint_like")
def integers(lowering: Any, out: Tensor, *args: Any) -> Any:
    low, high = [0, *(x for x in args if isinstance(x, int))][-2:]
    if not 0 < high - low <= 2**32 or max(-low, high) > 2**53:
        raise NotHeld("it has an instruction only for a fixed range of up to 2^32 integers")
    drawn = (lowering.uniform(out, torch.float64) * (high - low)).call("floor") + low
    return drawn.clamp(None, high - 1)


@lowers("randn", "randn_like")
def randn(lowering: Any, out: Tensor, _: Any = None) -> Value:
    radius = (2 * _exponential(lowering, out, out.dtype)).call("sqrt")
    return radius * (lowering.uniform(out, out.dtype) * (2 * math.pi)).call("cos")


@lowers("normal")
def normal(lowering: Any, out: Tensor, *args: Any) -> Value:
    given = list(args[1:3] if args[0] is out else args[:2])
    mean, deviation = given + [0, 1][len(given) :]
    return randn(lowering, out).call(
        "fma", *(_read(lowering, x, out.dtype) for x in (deviation, mean))
    )


@lowers("exponential")
def exponential(lowering: Any, out: Tensor, _: Tensor, rate: float = 1) -> Value:
    return _exponential(lowering, out, out.dtype) / rate


@lowers("bernoulli")
def bernoulli(lowering: Any, out: Tensor, x: Tensor, chance: Any = None) -> Value:
    chance = (0.5 if x is out else x) if chance is None else chance
    dtype = torch.float64 if out.dtype == torch.float64 else torch.float32
    if lowering.varies(chance):
        value = lowering.value(chance)
        ((value >= 0) & (value <= 1)).require("a probability must be in [0, 1]")
    return lowering.uniform(out, dtype) < _read(lowering, chance, dtype)


@lowers("multinomial")
def multinomial(
    lowering: Any, out: Tensor, x: Tensor, samples: int, replacement: bool = False
) -> Value:
    """Each class runs an exponential race at the rate of its weight."""
    if samples > 1 and not replacement:
        raise NotHeld("it has an instruction only for one sample, or with replacement")
    weights, last = lowering.value(x)[..., None, :], [x.dim()]
    total = weights.reduce("sum", last)
    is_valid = (weights.reduce("amin", last) >= 0) & (total > 0) & (total < math.inf)
    is_valid.require("probabilities must be finite, not negative, and not all 0")
    speeds = weights / _exponential(lowering, x.new_empty(*out.shape, x.size(-1)), x.dtype)
    return place_of_extreme(speeds, speeds.reduce("amax", last), last)[..., 0]
