"""Runs a plan, and gives it to autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._program.module import SEEDS
from .._torch.transforms import are_plain
from .plain import PlainLoop
from .planning import Plan
from .probing import DataNotHeld, find_plan
from .repeating import Repeater

_NO_SEED = torch.zeros((), dtype=torch.int64, device="cpu")
_OUR_ERRORS = "onnxrnn::_run_loop: "


def run_fused(loop: PlainLoop) -> tuple[Any, Any]:
    """Raises NotHeld with `loop` ready to go on."""
    inputs = loop.tensors()
    if (found := find_plan(loop)) is None:
        return loop.results()
    plan, outside = found
    return loop.nested(*run_plan(plan, loop, inputs + outside))


def run_plan(plan: Plan, loop: PlainLoop, inputs: list[Tensor]) -> tuple[Any, Any]:
    """The lists of ys and of states, for the xs, the first state and the tensors from outside."""
    seed = torch.randint(SEEDS, (), device="cpu") if plan.is_random else _NO_SEED
    try:
        if plan.backward:
            savable = (x.clone() if x.is_inference() else x for x in (*inputs, seed))
            outputs = Scan.apply(plan, loop, *savable)
        else:
            with torch.no_grad():
                results = plan.forward.run((*inputs, seed), loop.steps, loop.reverse)
            outputs = [results[i] for i in plan.results]
    except RuntimeError as error:
        if not str(error).startswith(_OUR_ERRORS):
            raise
        raise DataNotHeld(f"these values: {str(error).removeprefix(_OUR_ERRORS)}") from None
    return outputs[: plan.ys], outputs[plan.ys :]


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, loop: PlainLoop, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = plan.forward.run(inputs, loop.steps, loop.reverse)
        outputs = [results[i] for i in plan.results]
        ctx.save_for_backward(*inputs, *(results[i] for i in plan.kept))
        ctx.mark_non_differentiable(
            *(x for x, has in zip(outputs, plan.has_gradient, strict=True) if not has)
        )
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.repeater, ctx.steps, ctx.reverse = (
            plan,
            Repeater(loop),
            loop.steps,
            loop.reverse,
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, saved = ctx.plan, ctx.saved_tensors
        if torch.is_grad_enabled() or not are_plain([x for x in gradients if x is not None]):
            inputs = saved[: len(saved) - len(plan.kept)]
            return None, None, *ctx.repeater.gradients(plan, inputs, gradients), None
        loop, places = plan.backward.loop_for(tuple(x is not None for x in gradients))
        xs, states = plan.counts
        ys = len(gradients) - states
        # A y without a gradient is not read.
        like: Sequence[Tensor] = [*[_NO_SEED] * ys, *saved[xs : xs + states]]
        given = [
            torch.zeros_like(x) if g is None else g for x, g in zip(like, gradients, strict=True)
        ]
        results = loop and loop.run((*saved, *given), ctx.steps, not ctx.reverse)
        return None, None, *(None if i is None else results[i] for i in places), None
