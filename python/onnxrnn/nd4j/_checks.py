"""Checks arguments under the caller's names and layouts, before the operators see views of them.

A trace warns of every comparison of sizes, so there only the operators' own checks of sizes run.
"""

import numbers

import torch
from torch import Tensor

from onnxrnn._torch.scripting import is_scripting, is_tracing


def _require_tensor(name: str, tensor: Tensor) -> None:
    if not is_scripting() and not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")


def shape_of(name: str, tensor: Tensor, letters: str) -> list[int]:
    """The shape of a tensor that sizes are read from. It has one dimension for each letter."""
    _require_tensor(name, tensor)
    if tensor.dim() != letters.count(",") + 1:
        raise RuntimeError(f"{name} must have shape {letters}, got {list(tensor.shape)}")
    return list(tensor.shape)


def input_shape(x: Tensor, letters: str) -> list[int]:
    shape = shape_of("x", x, letters)
    if x.dtype not in [torch.float32, torch.float64, torch.float16, torch.bfloat16]:
        raise RuntimeError(
            f"x must have dtype float32, float64, float16 or bfloat16, got {x.dtype}"
        )
    return shape


class Checker:
    """Compares tensors with x, and with sizes whose origin `sources` explains."""

    def __init__(self, x: Tensor, sources: str) -> None:
        self.x = x
        self.sources = sources

    def required(self, name: str, tensor: Tensor, letters: str, shape: list[int]) -> None:
        _require_tensor(name, tensor)
        if not is_tracing() and list(tensor.shape) != shape:
            raise RuntimeError(
                f"{name} must have shape {letters} = {shape}, got {list(tensor.shape)} "
                f"({self.sources})"
            )
        x = self.x
        if tensor.device != x.device:
            raise RuntimeError(f"{name} must be on x's device, {x.device}, got {tensor.device}")
        # A script cannot ask about autocast; there the operator checks the dtypes.
        if not is_scripting():  # noqa: SIM102
            if tensor.dtype != x.dtype and not _autocasts(tensor):
                raise RuntimeError(f"{name} must have x's dtype, {x.dtype}, got {tensor.dtype}")

    def optional(self, name: str, tensor: Tensor | None, letters: str, shape: list[int]) -> None:
        if tensor is not None:
            self.required(name, tensor, letters, shape)


def _autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
    )


def clip_or_none(name: str, clip: float) -> float | None:
    if not is_scripting():  # noqa: SIM102
        if not isinstance(clip, (numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, or 0 for none, got {type(clip).__name__}")
    if not clip >= 0:
        raise ValueError(f"{name} must be positive, or 0 for none, got {clip}")
    return float(clip) if 0 < clip < float("inf") else None
