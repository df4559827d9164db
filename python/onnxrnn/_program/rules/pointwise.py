"""Pointwise operators, as formulas on the executor's functions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..code import READS_INPUT, NotHeld
from ..values import Value
from .registry import RULES, lowers


def wrapped(x: Value, dtype: torch.dtype) -> Value:
    """As a narrow integer overflows. Adding 0 clears the sign of a zero."""
    if not x.is_integer:
        return x
    if dtype == torch.int64:
        return x.call("add", 0)
    low, count = torch.iinfo(dtype).min, 2.0 ** torch.iinfo(dtype).bits
    return x - ((x - low) / count).call("floor") * count


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _fmod(a: Value, b: Any) -> Value:
    if a.is_integer:
        a.like(b).call("ne", 0).require("an integer must not be divided by zero")
    return a.call("fmod", b)


def _is_past_floor(rest: Value, b: Any) -> Value:
    return rest.call("ne", 0) & (rest < 0).call("ne", rest.like(b) < 0)


def _remainder(a: Value, b: Any) -> Value:
    rest = _fmod(a, b)
    return _is_past_floor(rest, b).where(rest.call("add", b), rest)


def _divide(a: Value, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None or (rounding_mode == "trunc" and not a.is_integer):
        return (a / b).trunc() if rounding_mode else a / b
    rest = _fmod(a, b)
    whole = ((a - rest) / b).call("round")
    if rounding_mode == "trunc":
        return whole
    return (~a.like(b)).where(a / b, whole - _is_past_floor(rest, b))


def _power(x: Value, y: Any) -> Value:
    if isinstance(y, Value) or y not in _POWERS:
        return x.call("pow", y).trunc().exact() if x.is_integer else x.call("pow", y)
    return _POWERS[y](x)


def _lerp(start: Value, end: Value, weight: Any) -> Value:
    weight, span = start.like(weight), end - start
    return (abs(weight) < 0.5).where(
        weight.call("fma", span, start), (weight - 1).call("fma", span, end)
    )


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    negative = _scaled(_scaled(x, input_scale).call("expm1"), alpha * scale)
    return (x > 0).where(_scaled(x, scale), negative)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x * (x * math.sqrt(0.5)).call("erf").call("fma", 0.5, 0.5)
    root = math.sqrt(8 / math.pi)
    return x * (x * (x * x).call("fma", 0.044715 * root, root)).call("sigmoid")


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = _scaled(x, beta)
    return (scaled > threshold).where(x, _scaled(scaled.call("softplus"), 1 / beta))


def _cosh(x: Value) -> Value:
    root = (abs(x) * 0.5).call("exp")  # whose square alone would overflow too early
    return root * 0.5 * root + 0.5 / root / root


def _is_inf(x: Value) -> Value:
    return abs(x).call("eq", math.inf)


def _hypot(a: Value, b: Value) -> Value:
    high, low = abs(a).clamp(abs(b)), abs(a).clamp(None, abs(b))
    ratio = low.call("eq", high).where(1, low / high)
    return high * ratio.call("fma", ratio, 1).call("sqrt")


def _asinh(x: Value) -> Value:
    size = abs(x)
    near = size.call("fma", size / (1 + _hypot(size, x.like(1))), size).call("log1p")
    return (size > 1e9).where(size.call("log") + math.log(2), near).call("copysign", x)


def _acosh(x: Value) -> Value:
    near = (x - 1 + (x - 1).call("sqrt") * (x + 1).call("sqrt")).call("log1p")
    return (x > 1e9).where(x.call("log") + math.log(2), near)


def _logaddexp(a: Value, b: Value) -> Value:
    return a.clamp(b) + a.call("eq", b).where(0, -abs(a - b)).call("softplus")


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    most = torch.finfo(getattr(torch, x.dtype.name)).max
    finite = x.call("eq", math.inf).where(most if posinf is None else posinf, x)
    finite = x.call("eq", -math.inf).where(-most if neginf is None else neginf, finite)
    return x.call("eq", x).where(finite, nan or 0)


def _function(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name, *others)


_POWERS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _function("sqrt"),
    -0.5: lambda x: 1 / x.call("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}

# These compute in the type of their result.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _function(name) for name in ("minimum", "maximum", "copysign", "floor", "sqrt")},
    **{name: _function(name) for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh")},
    **{name: _function(name) for name in ("sin", "cos", "atan2", "erf")},
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: (x > 0) - (x < 0),
    "sgn": lambda x: (x > 0) - (x < 0),
    "reciprocal": _POWERS[-1],
    "rsqrt": _POWERS[-0.5],
    "ceil": lambda x: -(-x).call("floor"),
    "trunc": Value.trunc,
    "frac": lambda x: x - x.trunc(),
    "round": lambda x, decimals=0: _scaled(x, 10.0**decimals).call("round") / 10.0**decimals,
    "exp2": lambda x: x.like(2).call("pow", x),
    "log2": lambda x: x.call("log") / math.log(2),
    "log10": lambda x: x.call("log") / math.log(10),
    "logaddexp": _logaddexp,
    "hypot": lambda a, b: (_is_inf(a) | _is_inf(b)).where(math.inf, _hypot(a, b)),
    "tan": lambda x: x.call("sin") / x.call("cos"),
    "asin": lambda x: x.call("atan2", ((1 - x) * (1 + x)).call("sqrt")),
    "acos": lambda x: ((1 - x) * (1 + x)).call("sqrt").call("atan2", x),
    "atan": lambda x: x.call("atan2", 1),
    "sinh": lambda x: _cosh(x) * x.call("tanh"),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: 0.5 * (x.call("log1p") - (-x).call("log1p")),
    "nan_to_num": _nan_to_num,
    "where": Value.where,
    "masked_fill": lambda x, mask, filling: mask.where(filling, x),
    "clamp": lambda x, min=None, max=None: x.clamp(min, max),
    "clamp_min": Value.clamp,
    "clamp_max": lambda x, high: x.clamp(None, high),
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "relu": lambda x: x.clamp(0),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "threshold": lambda x, threshold, filling: (x <= threshold).where(filling, x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "_prelu_kernel": lambda x, slope: (x > 0).where(x, x * slope),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "silu": lambda x: x * x.call("sigmoid"),
    "mish": lambda x: x * x.call("softplus").call("tanh"),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "softplus": _softplus,
    **{name: _function(name) for name in ("sigmoid_backward", "tanh_backward")},
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
}

# These compute in the type of their arguments.
_COMPARISONS: dict[str, Callable[..., Value]] = {
    **{name: _function(name) for name in ("eq", "ne", "lt", "le")},
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": lambda x: x.call("ne", x),
    "isinf": _is_inf,
    "signbit": lambda x: x.like(1).call("copysign", x) < 0,
}

_LOGIC: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": _function("ne"),
    "not": operator.invert,
}


def _computed_in(name: str, out: Tensor, args: Any, kwargs: Any) -> torch.dtype:
    """A write in place, or to `out`, converts only its result."""
    if all(x.dtype == out.dtype for x in args if isinstance(x, Tensor)):
        return out.dtype
    ones = (torch.ones_like(x) if isinstance(x, Tensor) else x for x in args)
    return getattr(torch.ops.aten, name)(*ones, **kwargs).dtype


def _formula(name: str, lowering: Any, out: Tensor, *args: Any, **kwargs: Any) -> Value:
    dtype = _computed_in(name, out, args, kwargs)
    is_integer = not dtype.is_floating_point and dtype != torch.bool

    def read(x: Any) -> Any:
        """torch truncates and wraps a scalar, which has no say in the type."""
        if isinstance(x, Tensor):
            is_narrowed = is_integer and torch.promote_types(x.dtype, dtype) != dtype
            return lowering.cast(x, dtype) if is_narrowed else lowering.value(x, dtype)
        if is_integer and isinstance(x, int | float):
            is_bound = name.startswith(("clamp", "hardtanh"))  # which may lie beyond the type
            return int(x) if is_bound else torch.tensor(int(x), device="cpu").to(dtype).item()
        return x

    values = [read(x) for x in args]
    first = next(x for x in values if isinstance(x, Value)).like(values[0])
    result = _FORMULAS[name](first, *values[1:], **{key: read(x) for key, x in kwargs.items()})
    result = result.call("ne", 0) if dtype == torch.bool else wrapped(result, dtype)
    if dtype != out.dtype:
        return wrapped(lowering.value(out).at(result.places).call("mul", 1), out.dtype)
    return result


def _comparison(formula: Any, lowering: Any, out: Tensor, a: Tensor, b: Any = None) -> Value:
    dtype = a.dtype if b is None else torch.result_type(a, b)
    if isinstance(b, int) and not dtype.is_floating_point:
        b = torch.tensor(b, device="cpu").to(dtype)  # as torch wraps it
    values = [lowering.cast(x, dtype) if isinstance(x, Tensor) else x for x in (a, b)]
    return formula(*values[: 1 if b is None else 2])


def _logic(formula: Any, is_bitwise: bool, lowering: Any, out: Tensor, *args: Any) -> Value:
    if is_bitwise and out.dtype != torch.bool:
        raise NotHeld("it has an instruction only for bools")
    return formula(*(lowering.cast(torch.as_tensor(x), torch.bool) for x in args))


for _name in _FORMULAS:
    RULES[_name] = functools.partial(_formula, _name)
for _name, _each in _COMPARISONS.items():
    RULES[_name] = functools.partial(_comparison, _each)
for _name, _each in _LOGIC.items():
    RULES[f"logical_{_name}"] = functools.partial(_logic, _each, False)
    RULES[f"bitwise_{_name}"] = functools.partial(_logic, _each, True)


@lowers("glu")
def glu(lowering: Any, out: Tensor, x: Tensor, dim: int = -1) -> Value:
    values, gates = map(lowering.value, x.chunk(2, dim))
    return values * gates.call("sigmoid")


@lowers("log_sigmoid_forward")
def log_sigmoid(lowering: Any, outs: list[Tensor], x: Tensor) -> list[Value]:
    value = lowering.value(x)
    return [-(-value).call("softplus"), (-abs(value)).call("exp")]


@lowers("_local_scalar_dense", "equal", "allclose", "is_nonzero")
def reading(lowering: Any, *_: Any) -> None:
    raise NotHeld(f"{READS_INPUT}. Use torch.where, or make that input a constant")


@lowers("nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount")
def sized_by_data(lowering: Any, *_: Any, **__: Any) -> None:
    raise NotHeld("the size of its result depends on an input")


@lowers("linspace", "logspace", "upsample_bilinear2d", "upsample_bicubic2d")
def only_of_floats(lowering: Any, out: Tensor, *_: Any, **__: Any) -> Any:
    if not out.is_floating_point():  # torch's formula rounds otherwise than its kernel
        raise NotHeld("it has an instruction only for floats")
    return NotImplemented
