"""What control flow does while PyTorch captures a graph: it is kept, or refused, never frozen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._torch.capture import has_size_from_data, is_exporting, is_fixed
from ..._torch.scripting import is_tracing

_REMEDY = (
    "Decide it when converting, with constants= or input_shapes= (--constant or --shape on the "
    "command line), or use onnxrnn.to_torchscript, which keeps control flow."
)
_MOST_RESERVED_STEPS = 2**16


def is_exporting_dynamic(size: int) -> bool:
    return is_exporting() and not is_fixed(size)


def refuse_tracing(what: str) -> None:
    if is_tracing():
        raise RuntimeError(f"Tracing would freeze {what}, which depends on the inputs. {_REMEDY}")


def must_keep_loop(loop: Any, steps: int, proceed: bool) -> bool:
    """Capture unrolls a Python loop, which is right only for a fixed number of steps."""
    if is_tracing() and (_may_stop_early(loop, proceed) or isinstance(steps, Tensor)):
        refuse_tracing(loop.label)
    return is_exporting() and (_may_stop_early(loop, proceed) or is_exporting_dynamic(steps))


def _may_stop_early(loop: Any, proceed: Any) -> bool:
    return loop.reads_condition or not isinstance(proceed, bool)


def keep_loop(loop: Any, *arguments: Any) -> list[Tensor]:
    try:
        return _while_loop(loop, *arguments)
    except Exception as error:
        raise RuntimeError(
            f"{loop.label} cannot be exported: its number of steps depends on the inputs, and "
            f"torch.while_loop cannot keep it. {_REMEDY}"
        ) from error


def _while_loop(
    loop: Any,
    steps: int,
    proceed: Any,
    step: Tensor,
    carried: list[Tensor],
    scanned: list[Tensor],
    operands: list[Tensor],
    axes: list[int],
) -> list[Tensor]:
    """torch.while_loop only carries values, so the slices go into tensors with room for all."""
    count, stops_early = len(carried), _may_stop_early(loop, proceed)
    if axes and not is_exporting_dynamic(steps) and steps > _MOST_RESERVED_STEPS:
        raise ValueError("the loop collects results, and has no limit on its steps")
    examples = (
        loop.body([step, *carried, *_items(scanned, step), *operands])[1 + count :] if axes else []
    )
    if any(map(has_size_from_data, examples)):
        raise ValueError("the shape of a collected result depends on data, so it may vary by step")
    # Flat, as the strides of a tensor whose length is read from data could not be compared.
    rooms = [example.new_zeros([steps * example.numel()]) for example in examples]
    limit = step.new_full([], steps)
    if not isinstance(proceed, Tensor):
        proceed = step.new_full([], proceed, dtype=torch.bool)
    sequences, inputs = _copies(scanned), _copies(operands)

    def goes_on(step: Tensor, proceed: Tensor, *_: Tensor) -> Tensor:
        return proceed & (step < limit)

    def advance(step: Tensor, proceed: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        outputs = loop.body([step, *values[:count], *_items(sequences, step), *inputs])
        proceed = outputs[0] if loop.reads_condition else proceed
        results = list(outputs[1:])  # torch 2.11 traces `*results` as a tuple
        for i in range(count, len(results)):
            size = results[i].numel()
            places = step * size + torch.arange(size, device=step.device)
            results[i] = values[i].index_copy(0, places, results[i].reshape(-1))
        return _copies([step + 1, proceed.reshape([]), *results])

    start = _copies([step, proceed.reshape([]), *carried, *rooms])
    taken, _, *results = torch.while_loop(goes_on, advance, start)
    for i, (example, axis) in enumerate(zip(examples, axes, strict=True), count):
        stacked = results[i].reshape(steps, *example.shape)
        if stops_early:
            stacked = stacked.narrow(0, 0, taken.item())
        axis %= example.dim()
        results[i] = stacked.movedim(0, axis).flatten(axis, axis + 1)
    return results


def _items(sequences: Any, step: Tensor) -> list[Tensor]:
    return [sequence.index_select(0, step.reshape(1)).squeeze(0) for sequence in sequences]


def keep_both_branches(node: Any, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
    branches = _unaliased(node.then_branch), _unaliased(node.else_branch)
    arguments = (condition.reshape([]), *branches, _copies(operands))
    if not is_exporting():
        return list(torch.cond(*arguments))
    try:
        return list(torch.cond(*arguments))
    except Exception as error:
        raise RuntimeError(
            f"{node.label} cannot be exported: it depends on the inputs, and torch.cond cannot "
            f"keep both of its branches. {_REMEDY}"
        ) from error


def _unaliased(branch: Callable[[list[Tensor]], list[Tensor]]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda *operands: _copies(branch(list(operands)))


def _copies(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """torch.cond admits no aliases among operands and results, and wants equal strides."""
    return tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
