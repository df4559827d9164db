"""Splits a step's code by what each value depends on, into the stages of csrc/program/loop.h."""

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from onnxrnn._operators.shortcuts import run_loop

from .code import ONCE, Buffer, Code, Function, Instruction, Port, Shape
from .format import assemble
from .passes import without_dead_code

START, BEFORE, STEP, AFTER, SUMS, FINISH = range(6)
_CHUNK_BYTES = 256 << 10  # which stay in any L2 cache
_CHUNK_LINES = 128  # of a product, which repay a reading of its weights
_MOST_STEPS = 128


class Role(enum.IntEnum):
    """As in csrc/program_ops/loop.cpp."""

    SHARED = 0
    SUM = 1
    SEQUENCE = 2
    STATE = 3
    HISTORY = 4
    COUNT = 5
    GOES_ON = 6


@dataclass(eq=False)
class Slot:
    """The memory of a buffer that comes from outside, goes there, or passes between stages."""

    role: Role
    shape: Shape
    given: int = -1  # which of the call's inputs
    is_returned: bool = False


class Binding(NamedTuple):
    slot: Slot
    is_after: bool = False  # for a state: whether this is its value after the step


def split(
    code: Code, states: Collection[Buffer], state_level: int, checks_early: bool = False
) -> list[Code]:
    """`states` are the new ones. Only what leads from the old ones to those stays in STEP."""
    leading = set(without_dead_code([x for x in code if x.targets or checks_early], states))
    stages: list[Code] = [[] for _ in range(FINISH + 1)]
    for each in code:
        level = level_of(each)
        needed_early = STEP if level >= state_level else BEFORE
        stages[START if level <= ONCE else needed_early if each in leading else AFTER].append(each)
    return stages


def level_of(each: Instruction | Function) -> int:
    return max(view.buffer.level for view in each.targets or each.sources)


class Loop:
    """The programs of all stages, and how their ports are joined."""

    def __init__(self, stages: Sequence[Code], bindings: dict[Buffer, Binding]) -> None:
        """A buffer that is read, and is neither bound nor written, is zero."""
        bindings = dict(bindings)
        wanted = {
            buffer
            for buffer, (slot, _) in bindings.items()
            if slot.is_returned or slot.role in (Role.STATE, Role.GOES_ON)
        }
        sides: list[tuple[Code, list[Buffer], list[Buffer]]] = []
        for stage in reversed(stages):
            code = without_dead_code(stage, wanted)
            written = dict.fromkeys(view.buffer for each in code for view in each.targets)
            read = dict.fromkeys(view.buffer for each in code for view in each.sources)
            inputs = [x for x in read if x not in written and x.values is None]
            sides.insert(0, (code, inputs, [x for x in written if x in wanted]))
            wanted.update(inputs)

        roles = [Role.SHARED, Role.SEQUENCE, Role.SEQUENCE, Role.SEQUENCE, Role.SUM, Role.SHARED]
        numbers: dict[Slot, int] = {}
        joints: list[int] = []
        programs = []
        for (code, inputs, outputs), role in zip(sides, roles, strict=True):
            for buffer in (*inputs, *outputs):
                own = Slot(role if buffer in outputs else Role.SUM, (buffer.size,))
                slot, is_after = bindings.setdefault(buffer, Binding(own))
                joints += [numbers.setdefault(slot, len(numbers)), int(is_after)]
            ports = [Port("", x, bindings[x].slot.shape) for x in (*inputs, *outputs)]
            programs.append(assemble(code, ports[: len(inputs)], ports[len(inputs) :]))
        self._programs = tuple(programs)

        self._wiring = [_chunk_for(sides, bindings), len(numbers)]
        self.results: dict[Slot, int] = {}  # where each is among those of a run
        count = 0
        for slot in numbers:
            self._wiring += [int(slot.role), slot.given, int(slot.is_returned)]
            if own_count := slot.is_returned + (slot.role == Role.STATE):
                self.results[slot], count = count, count + own_count
        self._wiring += joints

    def run(self, inputs: tuple[Tensor, ...], steps: int, reverse: bool) -> Sequence[Tensor]:
        return run_loop(self._programs, self._wiring, inputs, steps, reverse)


def _chunk_for(
    sides: list[tuple[Code, list[Buffer], list[Buffer]]], bindings: dict[Buffer, Binding]
) -> int:
    passed = (x for _, _, outputs in sides[BEFORE:SUMS] for x in outputs)
    size = sum(x.size * x.dtype.itemsize for x in passed if not bindings[x].slot.is_returned)
    steps = _CHUNK_BYTES // max(size, 1)
    for each in (x for stage in (BEFORE, AFTER, SUMS) for x in sides[stage][0]):
        if isinstance(each, Instruction) and each.name in ("product", "add_product"):
            _, (_, lines, _), _, (depth,), *_ = each.fields
            steps = max(steps, _CHUNK_LINES // (lines if each.name == "product" else depth))
    return max(1, min(steps, _MOST_STEPS))
