"""What `to_torchscript`, `to_onnx` and the command line share around `torch.export`."""

from typing import Any

import torch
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


def export_without_assumptions(
    module: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any, **options: Any
) -> torch.export.ExportedProgram:
    """By default, torch.export takes for granted that no dynamic size is 0 or 1."""
    from torch.fx.experimental import _config  # slow to import

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, **options)
