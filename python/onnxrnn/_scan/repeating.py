"""Repeats a fused call as the plain loop, for gradients that are differentiated or batched."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxrnn import _C

from .._program.code import NotHeld
from .._torch import pytree
from .._torch.rehearsal import Interceptor, Rehearsal, is_random, tensors_in
from .plain import PlainLoop
from .planning import Plan
from .probing import are_same, watch_step
from .trees import filled, leaves_of


class Repeater:
    def __init__(self, loop: PlainLoop) -> None:
        """It keeps none of the loop's tensors."""
        self._step, self._reverse = loop.step, loop.reverse
        self._paths = {"xs": list(loop.sequences), "state": list(loop.state)}
        self._nests = {
            name: filled(loop.nests[name], name, dict.fromkeys(self._paths[name], 0))
            for name in ("xs", "state")
        }

    def _loop(self, tensors: Sequence[Tensor]) -> PlainLoop:
        leaves = dict(zip(self._paths["xs"] + self._paths["state"], tensors, strict=True))
        xs, state = (filled(nest, name, leaves) for name, nest in self._nests.items())
        loop = PlainLoop(self._step, xs, state, self._reverse)
        loop.state = {path: leaves[path] for path in self._paths["state"]}
        return loop

    def gradients(
        self, plan: Plan, inputs: Sequence[Tensor], given: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        count = sum(plan.counts)
        outside = list(inputs[count:-1])
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            own = [x.view_as(x) for x in inputs[:count]]  # one may also be read from outside
            loop = self._loop(own)
            with Rehearsal():
                substitution = self._substitution(plan, own, outside)
                with _same_draws(plan, inputs, loop), substitution:
                    leaves = leaves_of(loop.finish()[0], "y")
        outputs = [*(leaves[path] for path in loop.ys[0]), *loop.state.values()]
        pairs = [
            (x, g) for x, g in zip(outputs, given, strict=True) if g is not None and x.requires_grad
        ]
        return _C.gradients_between([x for x, _ in pairs], [g for _, g in pairs], own + outside)

    def _substitution(
        self, plan: Plan, own: list[Tensor], outside: list[Tensor]
    ) -> "_Substitution":
        """The step may have other weights by now, as it has after `functional_call`."""
        with contextlib.suppress(NotHeld):
            now = watch_step(self._loop(own)).probe.outside
            substitution = _Substitution(now, outside)
            with substitution:
                run = watch_step(self._loop(own))
            with torch.no_grad(), run.probe:
                run.probe.backward_text(run.outputs)
            read = run.probe.outside
            is_like = run.text == plan.text and not run.probe.obstacle and len(read) == len(outside)
            if is_like and are_same(read, outside):
                return substitution
        raise RuntimeError(
            "onnxrnn.scan must run its step again for a gradient that is differentiated or "
            "batched, but the step has changed since the forward pass."
        )


class _Substitution(TorchFunctionMode):
    def __init__(self, old: list[Tensor], new: list[Tensor]) -> None:
        self._old = old  # which keeps their identities taken
        self._new = {id(a): b for a, b in zip(old, new, strict=False) if a is not b}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._new:
            args, kwargs = pytree.tree_map(lambda x: self._new.get(id(x), x), (args, kwargs))
        return function(*args, **kwargs or {})


def _same_draws(plan: Plan, inputs: Sequence[Tensor], loop: PlainLoop) -> Any:
    """A context in which the loop's random operators give what the plan's gave."""
    if plan.draws is None:
        return contextlib.nullcontext()
    with torch.no_grad():
        results = plan.draws[0].run(tuple(inputs), loop.steps, loop.reverse)
    order = range(loop.steps)[:: -1 if loop.reverse else 1]
    draws = iter([results[i][step] for step in order for i in plan.draws[1]])

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if is_random(op) and (drawn := tensors_in(result)[0]).numel():
            drawn.copy_(next(draws))
        return result

    return Interceptor(run)
