"""The usual operators of autograd's backward pass. torch's decompositions of these are slow to
import, and take more passes over the data."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..builder import ZERO
from ..code import NotHeld
from ..values import Value
from .products import convolve, multiply
from .reductions import windows
from .registry import FORMULAS, lowers


@lowers("native_layer_norm_backward")
def layer_norm(
    lowering: Any, outs: Any, gradient: Tensor, x: Tensor, shape: list[int], *rest: Any
) -> list[Value]:
    (scale, _, wanted), split = rest[2:], x.dim() - len(shape)
    rows, axes = range(split), range(split, x.dim())
    given, mean, factor = map(lowering.value, (gradient, *rest[:2]))
    standard = (lowering.value(x) - mean) * factor
    scaled = given if scale is None else given * lowering.value(scale)
    slope, shift = ((each.mean(axes) * -factor) for each in (scaled * standard, scaled))
    results = [
        standard.call("fma", slope, scaled.call("fma", factor, shift)),
        *(each.reduce("sum", rows).reshape(*shape) for each in (given * standard, given)),
    ]
    return [each for each, is_wanted in zip(results, wanted, strict=True) if is_wanted]


@lowers("_softmax_backward_data")
def softmax(lowering: Any, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: Any) -> Value:
    given, chances = lowering.value(gradient), lowering.value(y)
    return chances * (given - (given * chances).reduce("sum", [dim % y.dim()] if y.dim() else []))


@lowers("_log_softmax_backward_data")
def log_softmax(lowering: Any, out: Tensor, gradient: Tensor, y: Tensor, dim: int, _: Any) -> Value:
    given = lowering.value(gradient)
    total = given.reduce("sum", [dim % y.dim()] if y.dim() else [])
    return given - lowering.value(y).call("exp") * total


@lowers("log_sigmoid_backward")
def log_sigmoid(lowering: Any, out: Tensor, gradient: Tensor, x: Tensor, _: Tensor) -> Value:
    return lowering.value(gradient) * (-lowering.value(x)).call("sigmoid")


@lowers("silu_backward")
def silu(lowering: Any, out: Tensor, gradient: Tensor, x: Tensor) -> Value:
    value = lowering.value(x)
    gate = value.call("sigmoid")
    return lowering.value(gradient) * (value.call("sigmoid_backward", gate) + gate)


@lowers("convolution_backward")
def convolution(lowering: Any, outs: Any, gradient: Tensor, x: Tensor, *rest: Any) -> Any:
    weight, _, stride, padding, dilation, is_transposed, _, groups, wanted = rest
    settings = [np.broadcast_to(each, x.dim() - 2).tolist() for each in (stride, padding, dilation)]
    given, value, kernel = map(lowering.value, (gradient, x, weight))
    results: list[Any] = []
    if wanted[0]:
        results.append(convolve(given, kernel, x.shape[2:], groups, not is_transposed, *settings))
    if wanted[1]:
        wide, narrow = (given, value) if is_transposed else (value, given)
        taps = windows(wide.places, ZERO, narrow.shape[2:], weight.shape[2:], *settings)
        positions = math.prod(narrow.shape[2:])
        rows = taps.reshape(len(x), groups, weight.size(1), positions, -1).transpose(1, 0, 3, 2, 4)
        lines = narrow.places.reshape(len(x), groups, -1, positions).transpose(1, 2, 0, 3)
        depth = len(x) * positions
        pair = lines.reshape(groups, -1, depth), rows.reshape(groups, depth, -1)
        results.append(multiply(*map(value.at, pair)).reshape(*weight.shape))
    elif not isinstance(outs, Tensor) and len(outs) > sum(wanted):
        results.append(None)  # oneDNN gives it with the bias's
    if wanted[2]:
        results.append(given.reduce("sum", [0, *range(2, x.dim())]).reshape(-1))
    return results


@lowers("_is_all_true")
def assertion(lowering: Any, out: Tensor, x: Tensor) -> Any:
    """With it, torch.distributions checks its arguments, and a loop's body its guesses."""
    if not out:
        return NotImplemented
    lowering.cast(x, torch.bool).require("a check that the first steps passed must pass in all")
    return lowering.value(out.new_ones([]))


def _weight_norm(
    gradient: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.dim()) if axis != dim]
    norms = (v * v).sum(others, keepdim=True).sqrt() if others else v.abs()
    along = ((gradient * v).sum(others, keepdim=True) if others else gradient * v) / norms
    return (gradient - v * along / norms) * (g.reshape(norms.shape) / norms), along.reshape(g.shape)


def _attention(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    if query.size(1) != key.size(1):
        raise NotHeld("it has an instruction only where each head has its own keys")
    is_causal, mask, scale = rest[3], options.get("attn_mask"), options.get("scale")
    scale = query.size(-1) ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
    chances = scores.softmax(-1).masked_fill(scores.amax(-1, True) == -math.inf, 0)
    by_chance = gradient @ value.mT
    by_score = chances * (by_chance - (by_chance * chances).sum(-1, True)) * scale
    return by_score @ key, by_score.mT @ query, chances.mT @ gradient


FORMULAS["aten::_weight_norm_interface_backward"] = _weight_norm
FORMULAS["aten::_scaled_dot_product_flash_attention_for_cpu_backward"] = _attention
