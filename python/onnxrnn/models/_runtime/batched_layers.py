"""Cheaper forms of a one-frame model's calls, for when many frames or streams make a batch."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._operators import shortcuts
from ..._packed.feedforward import Feedforward, by_outputs, is_plain
from ..._torch.capture import is_compiling
from ..._torch.scripting import is_scripting, is_tracing
from ..._torch.transforms import is_batched, may_need_derivatives, unwrapped

_pack = torch.ops.onnxrnn._pack_feedforward.default


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """torch.convolution, whose set-up takes longer than packing a small layer anew."""
    if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole condition
        if not is_compiling():
            return _eagerly(
                x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
            )
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups
    )


def _eagerly(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = settings
    if groups == 1 and not any(padding) and not transposed and _is_one_window(x, weight, dilation):
        y = torch.nn.functional.linear(x.flatten(1), weight.flatten(1), bias)
        return y.reshape(*y.shape, *[1] * (x.dim() - 2))
    if x.is_cpu and torch.is_autocast_enabled("cpu"):  # which passes over torch.convolution
        axes = x.dim() - 2
        if transposed:
            function = getattr(torch, f"conv_transpose{axes}d")
            return function(x, weight, bias, stride, padding, output_padding, groups, dilation)
        return getattr(torch, f"conv{axes}d")(x, weight, bias, stride, padding, dilation, groups)
    lists = map(tuple, (weight.shape, stride, padding, dilation, output_padding))
    if _may_pack(x, weight, bias) and (form := _form_of(*lists, transposed, groups)):
        if transposed:
            weight = by_outputs(weight, groups)
        bias = weight.new_zeros(len(weight)) if bias is None else bias.contiguous()
        packed = _pack(torch.float32, weight.contiguous(), bias, bias, [], form, "none", 0, 0)
        return shortcuts.packed_feedforward(x, packed, form)
    return torch.convolution(x, weight, bias, *settings)


def _is_one_window(x: Tensor, weight: Tensor, dilation: list[int]) -> bool:
    return x.shape[1:] == weight.shape[1:] and max(dilation) == 1


def _may_pack(x: Tensor, *weights: Tensor | None) -> bool:
    while is_batched(x):
        x = unwrapped(x)
    tensors = (each for each in (x, *weights) if each is not None)
    return not is_tracing() and all(is_plain(t) and not may_need_derivatives(t) for t in tensors)


@functools.cache
def _form_of(
    shape: Any, stride: Any, padding: Any, dilation: Any, extra: Any, transposed: bool, groups: int
) -> list[int] | None:
    weight = torch.zeros(shape, dtype=torch.float32, device="cpu")
    layer = Feedforward.read(
        weight, None, stride, padding, dilation, groups, extra if transposed else None
    )
    packed = layer.pack(torch.float32, channels_last=True) if layer else None
    return packed.form if packed else None


class ForManyStreams(TorchFunctionMode):
    """For the calls that `convert` writes, under torch.vmap."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.conv1d, torch.conv2d) and _is_as_converted(args, 7):
            x, weight, bias, stride, pads, dilation, groups = args
            return convolve(x, weight, bias, stride, pads, dilation, False, [0] * len(pads), groups)
        if function in (torch.conv_transpose1d, torch.conv_transpose2d) and _is_as_converted(
            args, 8
        ):
            x, weight, bias, stride, pads, extra, groups, dilation = args
            return convolve(x, weight, bias, stride, pads, dilation, True, extra, groups)
        if function is torch.slice_scatter and len(args) == 5:  # which vmap makes a scatter
            x, part, axis, start, end = args
            if 0 <= start <= end <= x.size(axis) and x.dtype == part.dtype:
                before, _, after = x.tensor_split([start, end], axis)
                return torch.cat([before, part, after], axis)
        return function(*args, **kwargs or {})


def _is_as_converted(args: Any, count: int) -> bool:
    is_listed = len(args) == count and all(isinstance(each, list) for each in args[3:6])
    return is_listed and args[0].dim() == args[1].dim()
