"""Checks what the savers are given."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import pytree


def read_arguments(
    module: Any, example_inputs: Any, dynamic_shapes: Any
) -> tuple[tuple[Any, ...], Any]:
    """Copies of the inputs, in a tuple, and `dynamic_shapes` in a form that serves for them.

    torch.export would take one tensor that is given twice, or that the module holds, for one value.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(example_inputs, Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple, got {type(example_inputs).__name__}")
    inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows tensors by identity
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, inputs)
    return pytree.tree_map_only(Tensor, _copy, inputs), dynamic_shapes


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
