"""One step of a loop on made-up values. It shows shapes and dtypes, and proves nothing else."""

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..._torch.rehearsal import Rehearsal
from .calls import LoopCall

_MOST_WIDTHS = 8


@dataclass
class Sample:
    call: LoopCall
    outer: list[Tensor]  # for each place in the body's list, with whole sequences
    free_size: int  # of every free axis. It shares no factor with another size.
    broadcasts_states: bool = False  # whether a step gives a first state another shape

    @classmethod
    def of(cls, call: LoopCall) -> "Sample | None":
        """Where the widths of inputs or states are unknown, the weights' are tried."""
        if any(each.dtype is None or each.shape is None for each in call.facts):
            return None
        if any(node.op == "call_module" for node in call.body.nodes):
            return None
        sizes = {size for each in call.facts for size in each.shape or () if size}
        free = next(n for n in itertools.count(7) if math.gcd(n, 30 * math.prod(sizes)) == 1)
        matrices = [each.initial for each in call.facts if each.initial is not None]
        widths = sorted({size for x in matrices if x.dim() >= 2 for size in x.shape[-2:]}) or [1]
        for pair in itertools.product(widths[:_MOST_WIDTHS], repeat=2):
            outer = [_made_up(x, free, pair[i in call.carried]) for i, x in enumerate(call.facts)]
            with suppress(Exception):  # they may not suit the body
                return cls(call, outer, free)._with_settled_states()
        return None

    def _with_settled_states(self) -> "Sample":
        values = self.run({})
        for place in self.call.carried:
            new = values[self.call.results[place]]
            if (old := self.outer[place]).shape != new.shape and old.dim() == new.dim():
                self.outer[place], self.broadcasts_states = old.expand(new.shape), True
        self.run({})
        return self

    def run(self, fixed: dict[fx.Node, Tensor]) -> dict[fx.Node, Any]:
        """The value of each of the body's nodes."""
        listed = [x[0] if place in self.call.scanned else x for place, x in enumerate(self.outer)]
        interpreter = fx.Interpreter(self.call.loop.body, garbage_collect_values=False)
        interpreter.extra_traceback = False
        with Rehearsal():
            interpreter.run(listed, initial_env=dict(fixed))
        return interpreter.env


def _made_up(facts: Any, free_size: int, width: int) -> Tensor:
    if facts.initial is not None:
        return facts.initial
    shape = [free_size if size is None else size for size in facts.shape]
    if shape and facts.shape[-1] is None and facts.dtype.is_floating_point:
        shape[-1] = width
    return torch.ones(shape, dtype=facts.dtype)
