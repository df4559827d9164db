"""What a program is made of before it is written as bytes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

# Each in the order of its numbers.
INSTRUCTIONS, FUNCTIONS, REDUCTIONS = torch.ops.onnxrnn._program_names()

FLOAT, DOUBLE = np.dtype("float32"), np.dtype("float64")
# In the order of their numbers. Arithmetic is in the first two, and integers use the second.
TYPES: list[np.dtype] = [FLOAT, DOUBLE]
TYPES += map(np.dtype, ["bool", "uint8", "int8", "int16", "int32", "int64"])
# A buffer's level says what it follows from. In a loop: tensors that all steps share, the step's x,
# the state, and then, going backward, the gradients of y and of the state.
CONSTANT, ONCE, INPUT, STATE, GIVEN, CARRIED = range(6)

Shape = tuple[int, ...]

READS_INPUT = "a branch, a size or an .item() depends on an input"


class NotHeld(Exception):
    """Says why a program cannot do what a call does."""


@dataclass(eq=False)
class Buffer:
    """A flat array, each element of which is written once."""

    size: int
    dtype: np.dtype
    level: int  # the highest of those of the inputs that it follows from
    values: np.ndarray | None = None  # of a constant


class View(NamedTuple):
    buffer: Buffer
    offset: int
    strides: Shape


class Port(NamedTuple):
    name: str
    buffer: Buffer
    shape: Shape


@dataclass(eq=False)
class Instruction:
    """`fields` are as docs/reference/formats.md lists them: a tuple is a shape, and an array is a
    constant."""

    name: str
    fields: list[Any]
    targets: list[View]
    sources: list[View] = field(init=False)

    def __post_init__(self) -> None:
        views = (each for each in self.fields if isinstance(each, View))
        self.sources = [view for view in views if not any(view is x for x in self.targets)]


@dataclass(eq=False)
class Function:
    """One pointwise function. A pass joins chains of them into maps."""

    name: str
    shape: Shape
    targets: list[View]
    sources: list[View]


Code = list[Instruction | Function]


def on_buffers(
    each: Instruction | Function, others: dict[Buffer, Buffer]
) -> Instruction | Function:
    """The same, with some buffers replaced."""
    views = {
        id(view): view._replace(buffer=others.get(view.buffer, view.buffer))
        for view in (*each.targets, *each.sources)
    }
    targets = [views[id(view)] for view in each.targets]
    if isinstance(each, Function):
        return Function(each.name, each.shape, targets, [views[id(x)] for x in each.sources])
    return Instruction(each.name, [views.get(id(x), x) for x in each.fields], targets)
