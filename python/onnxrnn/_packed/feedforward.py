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
    ) -> "Feedforward | None":
        """From torch's arguments, of which a transposed layer has `output_padding`.

        None if ATen should keep the layer.
        """
        if not is_plain(weight) or not 2 <= weight.dim() <= 4 or isinstance(padding, str):
            return None
        stride, before, dilation, extra = (
            torch.as_tensor(each, device="cpu").reshape(-1).expand(weight.dim() - 2).tolist()
            for each in (stride, padding, dilation, output_padding or 0)
        )
        if output_padding is not None:
            weight = by_outputs(weight, groups)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if not is_plain(bias) or bias.shape != weight.shape[:1] or not _gains(weight, groups):
            return None
        after = [size - more for size, more in zip(before, extra, strict=True)]
        transposed = output_padding is not None
        return cls(weight, bias, groups, transposed, stride, dilation, before, after)

    @property
    def rank(self) -> int:
        return self.weight.dim() - 2

    @property
    def is_large(self) -> bool:
        return self.weight.numel() >= _SMALL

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
