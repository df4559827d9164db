"""In inference, a plan's blocks of frames run as step programs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._operators.shortcuts import run_program
from ..._program.code import ONCE, NotHeld
from ..._program.format import assemble
from ..._program.lowering import Lowering
from ..._program.module import SEEDS
from ..._program.recording import Recording
from ..._torch.rehearsal import Rehearsal

_BLOCK_BYTES = 256 << 10  # of a block's largest tensor, which stays in the cache
_MOST_FRAMES = 24  # whole tiles of a product, which have 6 or 8 rows
_MOST_CALLS = 6_000


class Programs:
    """They hold copies of the weights, so each call first compares those with the module's."""

    def __init__(self, block: Any, frame_bytes: int) -> None:
        self._block = block
        self._frames = min(max(_BLOCK_BYTES // max(frame_bytes, 1), 1), _MOST_FRAMES)
        # The weights' values, and for each number of frames a program, if there can be one.
        self._made: tuple[list[Tensor], dict[int, Any]] = [], {}
        self._changes = self._calls_to_wait = 0

    def _for_weights(self, members: list[Tensor]) -> dict[int, Any] | None:
        """None while the weights keep changing. Packed ones are in the plan's own key."""
        weights = [x for x in members if x.dtype != torch.uint8]
        known, programs = self._made
        if len(known) != len(weights) or not all(map(torch.equal, known, weights)):
            self._changes += bool(programs)
            self._calls_to_wait = 2**self._changes - 1
            self._made = _, programs = [x.detach().clone() for x in weights], {}
        self._calls_to_wait -= 1
        return programs if self._calls_to_wait < 0 else None

    def run(
        self, frames: list[Tensor], states: list[Tensor], members: list[Tensor], streams: int
    ) -> list[Tensor] | None:
        """Each tensor has `streams` more axes in front. None if programs cannot do it."""
        if (programs := self._for_weights(members)) is None:
            return None
        count, done, size = frames[0].size(streams), 0, self._frames
        wholes: list[Tensor] = []
        while done < count:
            while size > count - done:  # few sizes, as each needs a program
                size = max(size // 4, 1)
            inputs = (*(x.narrow(streams, done, size) for x in frames), *states)
            if size not in programs:
                programs[size] = self._lower([x[(0,) * streams] for x in inputs], members)
            if programs[size] is None:
                return None
            program, form, is_random = programs[size]
            if is_random:
                inputs += (torch.randint(SEEDS, frames[0].shape[:streams], device="cpu"),)
            try:
                made = run_program(program, inputs, form, streams)
            except RuntimeError:  # the data are at fault, or beyond what programs take
                return None
            results, states = made[: len(made) - len(states)], list(made[len(made) - len(states) :])
            wholes = wholes or [_room_for(x, streams, count) for x in results]
            for whole, x in zip(wholes, results, strict=True):
                whole.narrow(streams, done, size).copy_(x)
            done += size
        return wholes + states

    def _lower(self, examples: Sequence[Tensor], members: list[Tensor]) -> Any:
        def copies() -> list[Tensor]:
            return [x.detach().clone(memory_format=torch.contiguous_format) for x in examples]

        with torch.inference_mode(False), torch.no_grad():
            inputs = copies()
            try:
                with Rehearsal(), Recording(inputs, _MOST_CALLS) as recording:
                    results = self._block(inputs + members)
                refs = list(map(recording.ref, results))
                lowering = Lowering(recording, torch.float32, ONCE)
                pairs = zip(recording.inputs, copies(), strict=True)
                ports = [lowering.add_input("", ref.storage, x, ONCE) for ref, x in pairs]
                lowering.replay()
                outputs = [lowering.add_output("", lowering.tensor(ref)) for ref in refs]
            except NotHeld:
                return None
            seeds = [lowering.seed] if lowering.seed else []
            program = assemble(lowering.builder.code, ports + seeds, outputs, bool(seeds))
        return program, torch.ops.onnxrnn._check_program(program)[0], bool(seeds)


def _room_for(x: Tensor, axis: int, count: int) -> Tensor:
    return x.new_empty([*x.shape[:axis], count, *x.shape[axis + 1 :]])
