"""What `to_torchscript`, `to_onnx` and the command line share around `torch.export`."""

import traceback
from typing import Any

import torch
from torch import Tensor, nn

_PACKING = frozenset({"pack_padded_sequence", "pad_packed_sequence", "_run_packed"})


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
    from torch.fx.experimental import _config, symbolic_shapes  # slow to import

    try:
        with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, **options)
    except symbolic_shapes.GuardOnDataDependentSymNode as error:
        if _PACKING.isdisjoint(frame.name for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise RuntimeError(
            "a PackedSequence cannot be exported: give the padded batch to a layer of onnxrnn.nn, "
            "with lengths="
        ) from error
