"""The plain loop, which can take over after any step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from .._torch.operators import written_by
from .._torch.rehearsal import Interceptor, Rehearsal, tensors_in
from .trees import Leaves, filled, in_order_of, leaves_of, pair_from, sequences_in

Step = Callable[[Any, Any], tuple[Any, Any]]


class PlainLoop:
    def __init__(self, step: Step, xs: Any, state: Any, reverse: bool, stops: bool = False) -> None:
        """With `stops`, the first tensor of y says whether to go on. Only `run_fused` heeds it."""
        if not callable(step):
            raise TypeError(f"step must be callable, got {type(step).__name__}")
        self.step, self.reverse, self.stops = step, reverse, stops
        self.sequences, self.state = sequences_in(xs), leaves_of(state, "state")
        self.steps = next(iter(self.sequences.values())).size(0)
        self.ys: list[Leaves] = []
        self.nests = {"xs": xs, "state": state, "y": None}

    def tensors(self) -> list[Tensor]:
        return [*self.sequences.values(), *self.state.values()]

    def has_stopped(self) -> bool:
        return self.stops and bool(self.ys) and not next(iter(self.ys[-1].values()))

    def position(self) -> tuple[int, Leaves, Any]:
        return len(self.ys), self.state, self.nests["state"]

    def go_back(self, position: tuple[int, Leaves, Any]) -> None:
        taken, self.state, self.nests["state"] = position
        del self.ys[taken:]

    def next_x(self) -> list[Tensor]:
        index = self.steps - 1 - len(self.ys) if self.reverse else len(self.ys)
        return [x[index] for x in self.sequences.values()]

    def advance(self, x: Sequence[Tensor], state: Sequence[Tensor] | None = None) -> None:
        """Takes a step, from other tensors in place of the state's if they are given."""
        nests = self.nests
        if state is not None:
            nests["state"] = filled(
                nests["state"], "state", dict(zip(self.state, state, strict=True))
            )
        item = filled(nests["xs"], "xs", dict(zip(self.sequences, x, strict=True)))
        nests["y"], nests["state"] = pair_from(self.step(item, nests["state"]))
        self.state = in_order_of(self.state, leaves_of(nests["state"], "state"), "state")
        y = leaves_of(nests["y"], "y")
        self.ys.append(in_order_of(self.ys[0], y, "y") if self.ys else y)

    def finish(self) -> tuple[Any, Any]:
        if self.steps == 0:
            return self._without_steps()
        items = list(zip(*(x.unbind(0) for x in self.sequences.values()), strict=True))
        for x in (items[::-1] if self.reverse else items)[len(self.ys) :]:
            self.advance(x)
        return self.results()

    def results(self) -> tuple[Any, Any]:
        ys = self.ys[::-1] if self.reverse else self.ys
        stacks = [_stack(name, [y[name] for y in ys]) for name in ys[0]]
        return self.nested(stacks, list(self.state.values()))

    def nested(self, ys: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[Any, Any]:
        return (
            filled(self.nests["y"], "y", dict(zip(self.ys[0], ys, strict=True))),
            filled(self.nests["state"], "state", dict(zip(self.state, state, strict=True))),
        )

    def _without_steps(self) -> tuple[Any, Any]:
        """A trial on zeros shows what a y is like."""
        state, nest = list(self.state.values()), self.nests["state"]
        own: set[int] = set()

        def leaving_no_trace(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if all(x.untyped_storage().data_ptr() in own for x in written_by(op, args, kwargs)):
                result = op(*args, **kwargs)
            else:
                copies = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
                result = op(*copies[0], **copies[1])
            if not op.is_view:
                own.update(x.untyped_storage().data_ptr() for x in tensors_in(result))
            return result

        with Rehearsal(), Interceptor(leaving_no_trace):
            self.advance([x.sum(0, dtype=x.dtype) for x in self.sequences.values()])
        self.nests["state"] = nest
        return self.nested([y.unsqueeze(0)[:0] for y in self.ys[0].values()], state)


def _stack(name: str, ys: list[Tensor]) -> Tensor:
    try:
        return torch.stack(ys)
    except RuntimeError:
        if (other := next((y for y in ys if y.shape != ys[0].shape), None)) is None:
            raise
    raise ValueError(
        f"step must keep the shape of {name}, which is {list(ys[0].shape)}, got {list(other.shape)}"
    )
