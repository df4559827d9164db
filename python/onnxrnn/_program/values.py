"""Operands with Python's operators, so that a rule reads as its formula does."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .builder import Builder
from .code import NotHeld

_EXACT = 2.0**53  # integers are computed in float64
_FEW = 4  # terms, for which pointwise functions are faster than a reduction


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    places: np.ndarray
    dtype: np.dtype  # in which to compute with it
    is_integer: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    def at(self, places: Any) -> "Value":
        return replace(self, places=np.asarray(places))

    def like(self, other: Any) -> "Value":
        """A number or an array as a constant of this type."""
        if isinstance(other, Value):
            return other
        if self.is_integer and isinstance(other, int) and abs(other) >= _EXACT:
            raise NotHeld("an integer constant is 2^53 or more in size")
        with np.errstate(over="ignore"):
            return self.at(self.builder.constant(np.asarray(other, self.dtype)))

    def call(self, name: str, *others: Any) -> "Value":
        operands = (self.like(each).places for each in (self, *others))
        return self.at(self.builder.apply(name, self.dtype, *operands))

    def require(self, message: str) -> None:
        """The call fails unless every element is true."""
        self.builder.check(self.places, self.dtype, message)

    def exact(self) -> "Value":
        if self.is_integer:
            (abs(self) < _EXACT).require("an integer must stay below 2^53 in size")
        return self

    def __getitem__(self, index: Any) -> "Value":
        return self.at(self.places[index])

    def reshape(self, *shape: int) -> "Value":
        return self.at(self.places.reshape(shape))

    def __add__(self, other: Any) -> "Value":
        return self.call("add", other).exact()

    def __sub__(self, other: Any) -> "Value":
        return self.call("sub", other).exact()

    def __mul__(self, other: Any) -> "Value":
        return self.call("mul", other).exact()

    def __truediv__(self, other: Any) -> "Value":
        return self.call("div", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.call("mul", -1)

    def __abs__(self) -> "Value":
        return self.call("copysign", 1)

    def __lt__(self, other: Any) -> "Value":
        return self.call("lt", other)

    def __le__(self, other: Any) -> "Value":
        return self.call("le", other)

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Value":
        return self.like(other) <= self

    def __and__(self, other: Any) -> "Value":
        return self.call("mul", other)

    def __or__(self, other: Any) -> "Value":
        return self.call("maximum", other)

    def __invert__(self) -> "Value":
        return self.call("eq", 0)

    def where(self, if_true: Any, if_false: Any) -> "Value":
        return self.call("where", if_true, if_false)

    def clamp(self, low: Any = None, high: Any = None) -> "Value":
        raised = self if low is None else self.call("maximum", low)
        return raised if high is None else raised.call("minimum", high)

    def trunc(self) -> "Value":
        return abs(self).call("floor").call("copysign", self)

    def reduce(self, name: str, axes: Sequence[int], scale: float = 1.0) -> "Value":
        """The axes stay, with a size of 1."""
        kept = [axis for axis in range(len(self.shape)) if axis not in axes]
        shape = [1 if axis in axes else size for axis, size in enumerate(self.shape)]
        places = self.places.transpose([*kept, *axes])
        if math.prod(places.shape[len(kept) :]) > _FEW:
            return self.at(
                self.builder.reduce(name, self.dtype, places, len(axes), scale).reshape(shape)
            )
        terms = [self.at(x) for x in np.moveaxis(places.reshape(*shape, -1), -1, 0)]
        join = {"prod": "mul", "amax": "maximum", "amin": "minimum"}.get(name, "add")
        if name == "squares":
            terms = [x * x for x in terms]
        total = functools.reduce(lambda a, b: a.call(join, b), terms)
        return total if scale == 1 else total * scale

    def mean(self, axes: Sequence[int], name: str = "sum") -> "Value":
        return self.reduce(name, axes, 1 / math.prod(self.shape[axis] for axis in axes))
