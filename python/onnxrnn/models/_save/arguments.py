"""Checks what the savers are given."""

from typing import Any

from torch import Tensor, nn


def read_arguments(module: Any, example_inputs: Any) -> tuple[Any, ...]:
    """Checks both, and returns the inputs as a tuple."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(example_inputs, Tensor):
        return (example_inputs,)
    if not isinstance(example_inputs, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, got {type(example_inputs).__name__}")
    return tuple(example_inputs)
