"""Reads a convolution or a linear layer, judges whether it gains from packing, and packs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from onnxrnn._packed import PackedFeedforward

_PANEL = 16
_SMALL = 2**14  # weights, which any cache holds
_TINY = 2**12  # weights, whose time goes to the call
_MOST_WEIGHTS = 2**22


@dataclass
class Feedforward:
    """A layer before it is packed. Each list has an entry for each axis of the window."""

    weight: Tensor  # [outputs, inputs / groups, *window]
    bias: Tensor
    groups: int = 1
    transposed: bool = False
    stride: Sequence[int] = ()
    dilation: Sequence[int] = ()
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    activation: str = "none"
    bounds: tuple[float, float] = (0, 0)
    slopes: Tensor = field(default_factory=lambda: torch.zeros(1).float().cpu())

    @classmethod
    def read(
        cls,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        output_padding: Any = None,
        at_any_size: bool = False,
    ) -> "Feedforward | None":
        """From torch's arguments, of which a transposed layer has `output_padding`.

        None if ATen should keep the layer.
        """
        if not is_plain(weight) or not 2 <= weight.dim() <= 4:
            return None
        word, padding = (padding, 0) if isinstance(padding, str) else (None, padding)
        stride, before, dilation, extra = (
            torch.as_tensor(each, device="cpu").reshape(-1).expand(weight.dim() - 2).tolist()
            for each in (stride, padding, dilation, output_padding or 0)
        )
        if output_padding is not None:
            weight = by_outputs(weight, groups)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if not is_plain(bias) or bias.shape != weight.shape[:1]:
            return None
        if not _gains(weight.flatten(1) if at_any_size else weight, groups):
            return None
        after = [size - more for size, more in zip(before, extra, strict=True)]
        if word == "same":
            spans = [
                step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)
            ]
            before, after = [n // 2 for n in spans], [n - n // 2 for n in spans]
        transposed = output_padding is not None
        if word and (
            word not in ("same", "valid") or transposed or (word == "same" and max(stride) > 1)
        ):
            return None  # torch refuses these
        return cls(weight, bias, groups, transposed, stride, dilation, before, after)

    @property
    def rank(self) -> int:
        return self.weight.dim() - 2

    @property
    def is_large(self) -> bool:
        return self.weight.numel() >= _SMALL

    # These absorb what follows the layer. Each operand has one value, or one for each output.
    def add(self, shift: Tensor) -> None:
        self.bias = self.bias + shift.flatten()

    def multiply(self, scale: Tensor) -> None:
        self.weight = self.weight * scale.reshape(-1, *[1] * (self.rank + 1))
        self.bias = self.bias * scale.flatten()

    def normalise(self, epsilon: float, *norm: Tensor) -> None:
        self.weight, self.bias = fold_batch_norm(False, epsilon, self.weight, *norm, self.bias)

    def leak(self, slopes: Tensor) -> None:
        self.activation, self.slopes = "leaky", slopes.flatten()

    def pack(
        self, weights: torch.dtype, channels_last: bool, grids: Sequence[Tensor] = ()
    ) -> PackedFeedforward | None:
        """None if the format cannot hold the layer."""
        rows, channels, *kernel = self.weight.shape
        outputs = rows // 2 if self.activation == "glu" else rows
        form = [self.rank, int(self.transposed), int(channels_last), channels * self.groups]
        form += [outputs, self.groups, *[1, 1, 1, 0, 0] * (2 - self.rank)]
        for axis in zip(kernel, self.stride, self.dilation, self.before, self.after, strict=True):
            form += axis
        if self.rank > 0 or not self.is_large:
            weights = torch.float32
        tensors = (x.contiguous() for x in (self.weight, self.bias, self.slopes.expand(rows)))
        try:
            packed = torch.ops.onnxrnn._pack_feedforward(
                weights, *tensors, grids, form, self.activation, *self.bounds
            )
        except RuntimeError:
            return None
        return PackedFeedforward(packed, form)


def fold_batch_norm(is_transposed: bool, epsilon: float, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    """The new kernel and bias, from the kernel, the norm's four tensors and any bias."""
    kernel, mean, variance, scale, shift, *bias = (tensor.double() for tensor in tensors)
    factor = scale / (variance + epsilon).sqrt()
    if is_transposed:  # the kernel is [groups * inputs, outputs, ...]
        groups = len(factor) // kernel.shape[1]
        by_channel = factor.view(groups, -1).repeat_interleave(len(kernel) // groups, dim=0)
    else:
        by_channel = factor
    kernel = kernel * by_channel.view(*by_channel.shape, *[1] * (kernel.dim() - by_channel.dim()))
    shift = shift + (sum(bias) - mean) * factor
    return kernel.to(tensors[0]), shift.to(tensors[0])


def by_outputs(weight: Tensor, groups: int) -> Tensor:
    """A transposed convolution's weight in the order of a plain one's. It undoes itself."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and (value.dtype, value.layout, value.is_cpu) == (torch.float32, torch.strided, True)
        and value.numel() > 0
    )


def _gains(weight: Tensor, groups: int) -> bool:
    """ATen is as fast on large layers, and faster where most of each panel would be padding."""
    outputs, is_depthwise = len(weight) // groups, weight.shape[:2] == (groups, 1)
    if is_depthwise and groups > 1:
        outputs = groups
    padded = weight.numel() / outputs * (outputs + -outputs % _PANEL)
    is_small = weight.dim() == 2 or weight.numel() <= _MOST_WEIGHTS
    return is_small and padded <= max(_TINY, 2 * weight.numel())
