"""Replaces calls, and runs of calls, by cheaper ones that give the same result."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from . import _runtime
from ._builder import Builder
from ._values import IS_SIZE, constant_of, is_static, shape_of, static_shape_of

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_LARGE_KERNEL = 16384  # elements
_FEW_FRAMES = 8


def fuse(b: Builder) -> None:
    for rules in _PASSES:
        for node in list(b.graph.nodes):
            if node.op in ("call_function", "call_method") and node.target in rules:
                with b.inserting_before(node):
                    rules[node.target](b, node)


def _is_sole_input(node: Any, *targets: Any) -> bool:
    """Whether the node calls one of the targets, and just one other node reads its elements."""
    return (
        isinstance(node, fx.Node)
        and node.target in targets
        and sum(not user.meta.get(IS_SIZE) for user in node.users) == 1
    )


def _absorb(producer: fx.Node, consumer: fx.Node) -> None:
    consumer.replace_all_uses_with(producer)
    consumer.graph.erase_node(consumer)


def _batch_norm_into_convolution(b: Builder, node: fx.Node) -> None:
    convolution: Any = node.args[0]
    if not _is_sole_input(convolution, *_CONVOLUTIONS, *_TRANSPOSED):
        return
    x, weight, bias, *settings = convolution.args
    tensors: list[Any] = [constant_of(each) for each in (weight, *node.args[1:5], bias) if each]
    if any(tensor is None for tensor in tensors) or tensors[0].element_size() < 4:
        return  # trained, or of a precision that the product would lose
    kernel, mean, variance, scale, shift, *offset = (tensor.double() for tensor in tensors)
    factor = scale / (variance + node.kwargs["eps"]).sqrt()
    if convolution.target in _TRANSPOSED:  # the kernel is [groups * inputs, outputs, ...]
        groups = len(factor) // kernel.shape[1]
        by_channel = factor.view(groups, -1).repeat_interleave(len(kernel) // groups, dim=0)
    else:
        by_channel = factor
    kernel = kernel * by_channel.view(*by_channel.shape, *[1] * (kernel.dim() - by_channel.dim()))
    shift = shift + (sum(offset) - mean) * factor
    convolution.args = b.localize((x, kernel.to(tensors[0]), shift.to(tensors[0]), *settings))
    _absorb(convolution, node)


def _product_without_flattening(b: Builder, node: fx.Node) -> None:
    """Exporters flatten a layer's input to a matrix, and restore the axes afterwards."""
    arguments: Any = node.args
    product, shape = arguments
    if product.target not in (torch.matmul, F.linear) or len(product.users) > 1:
        return
    flat, weight, *bias = product.args
    sizes = static_shape_of(weight) or ()
    if flat.target != "reshape" or len(sizes) != 2:
        return
    if any(len(shape_of(each) or ()) != 1 for each in bias if each):
        return
    inputs, outputs = sizes if product.target is torch.matmul else sizes[::-1]
    if shape[-1:] == [outputs] and len(shape) > 1 and inputs > 0:
        rows, wanted = flat.args[0], [*shape[:-1], inputs]
        if shape_of(rows) != tuple(wanted):
            rows = b.emit("reshape", rows, wanted)
        node.op, node.target, node.args = product.op, product.target, (rows, weight, *bias)


def _bias_into_product(b: Builder, node: fx.Node) -> None:
    operands: Any = node.args
    for product, bias in (operands, operands[::-1]):
        if not _is_sole_input(product, torch.matmul) or not isinstance(bias, fx.Node):
            continue
        x, weight = product.args[0], constant_of(product.args[1])
        if weight is None or weight.dim() != 2 or not weight.is_floating_point():
            continue
        if constant_of(bias) is not None and shape_of(bias) == (weight.shape[1],):
            product.target = F.linear
            product.args = b.localize((x, weight.t(), bias))
            _absorb(product, node)
            return


def _is_number(node: Any, number: float, most_axes: int) -> bool:
    tensor = constant_of(node)
    return (
        tensor is not None
        and tensor.is_floating_point()
        and tensor.numel() == 1
        and tensor.dim() <= most_axes
        and tensor.item() == number
    )


def _hard_swish(b: Builder, node: fx.Node) -> None:
    """x * clip(x + 3, 0, 6) / 6, as exporters write it before opset 14."""
    product: Any = node.args[0]
    if not _is_sole_input(product, torch.mul):
        return
    for x, clip in (product.args, product.args[::-1]):
        if not _is_sole_input(clip, torch.clamp) or clip.args[1:] != (0, 6):
            continue
        shifted, rank = clip.args[0], len(shape_of(x) or ())
        if (
            shifted.target is torch.add
            and shifted.args[0] is x
            and _is_number(shifted.args[1], 3, rank)
            and _is_number(node.args[1], 6, rank)
        ):
            node.target, node.args = F.hardswish, (x,)
            return


def _skip_unused_sequence(b: Builder, node: fx.Node) -> None:
    if all(user.target is operator.getitem and user.args[1] != 0 for user in node.users):
        node.update_kwarg("return_sequences", False)


def _short_convolution_as_product(b: Builder, node: fx.Node) -> None:
    """For a few output frames, one product that reads the kernel in place takes half the time."""
    arguments: Any = node.args
    x, weight, bias, (stride,), (padding,), (dilation,), groups = arguments
    kernel, shape = constant_of(weight), shape_of(node)
    if kernel is None or kernel.numel() < _LARGE_KERNEL or (dilation, groups) != (1, 1):
        return
    if shape is None or not isinstance(frames := shape[2], int) or not 1 < frames <= _FEW_FRAMES:
        return
    padded = b.emit(torch.constant_pad_nd, x, [padding, padding], 0) if padding else x
    windows = [b.emit("narrow", padded, 2, i * stride, kernel.shape[2]) for i in range(frames)]
    rows = b.emit("reshape", b.emit(torch.cat, windows, 1), [-1, frames, kernel[0].numel()])
    product = b.emit(F.linear, rows, kernel.flatten(1), bias)
    _absorb(b.emit("permute", product, [0, 2, 1]), node)


def _keep_batch_of_one(b: Builder, node: fx.Node) -> None:
    arguments: Any = node.args
    shape = shape_of(node) or ()
    if len(shape) == 3 and not is_static(shape[0]) and not is_static(shape[1]):
        node.target, node.args = _runtime.linear_on_free_axes, (*arguments, None)[:3]


_FUSIONS: dict[Any, Any] = {
    F.batch_norm: _batch_norm_into_convolution,
    "reshape": _product_without_flattening,
    torch.add: _bias_into_product,
    torch.div: _hard_swish,
    torch.ops.onnxrnn.lstm: _skip_unused_sequence,
    torch.ops.onnxrnn.gru: _skip_unused_sequence,
    torch.ops.onnxrnn.rnn: _skip_unused_sequence,
}
_PASSES = (_FUSIONS, {torch.conv1d: _short_convolution_as_product, F.linear: _keep_batch_of_one})
