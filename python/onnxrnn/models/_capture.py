"""What control flow does while PyTorch captures a graph: it is kept, or refused, never frozen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_REMEDY = (
    "Decide it when converting, with constants= or input_shapes= (--constant or --shape on the "
    "command line), or use onnxrnn.to_torchscript, which keeps control flow."
)


def is_exporting_dynamic(size: int) -> bool:
    if not torch.compiler.is_exporting():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(size)


def refuse_tracing(what: str) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(f"Tracing would freeze {what}, which depends on the inputs. {_REMEDY}")


def refuse_unrolling(loop: Any, steps: int, proceed: bool) -> None:
    """torch.export can only unroll a loop, which is right only for a fixed number of steps."""
    if torch.jit.is_tracing() and (loop.reads_condition or isinstance(steps, Tensor)):
        refuse_tracing(loop.label)
    if torch.compiler.is_exporting() and (
        loop.reads_condition or isinstance(proceed, Tensor) or is_exporting_dynamic(steps)
    ):
        raise RuntimeError(
            f"{loop.label} cannot be exported: its number of steps depends on the inputs. {_REMEDY}"
        )


def keep_both_branches(node: Any, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
    branches = _unaliased(node.then_branch), _unaliased(node.else_branch)
    arguments = (condition.reshape([]), *branches, _copies(operands))
    if not torch.compiler.is_exporting():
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
