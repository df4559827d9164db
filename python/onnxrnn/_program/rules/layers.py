"""Our own layers. Those that are not yet packed are packed here, if their weights are constant."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxrnn._operators.calls import RecurrentCall
from onnxrnn._packed import pack_call, pack_torch_layer, storage_type_of
from onnxrnn._torch.operators import below_modes

from ..code import FLOAT, NotHeld
from ..strides import first_steps, memory_order
from ..values import Value
from .registry import RULES, lowers

# For each `layout`, the axes of X, of Y and of a state: time, direction, batch and column.
_LAYOUTS = [
    ("tnc", "tdnc", "dnc"),
    ("ntc", "ntdc", "ndc"),
    ("tnc", "tndc", "dnc"),
    ("ntc", "ntdc", "dnc"),
    ("nc", "tdnc", "nc"),
]


def packed_once(lowering: Any, pack: Callable[[], Any], *sources: Any) -> Any:
    """A loop calls a layer many times. A constant may have been written to in between."""
    key = tuple(
        (x.shape, hash(x.numpy().tobytes())) if isinstance(x, Tensor) else x for x in sources
    )
    if key not in lowering.packed:
        lowering.packed[key] = pack()
    return lowering.packed[key]


def _bytes_of(lowering: Any, packed: Tensor, kind: str) -> np.ndarray:
    if lowering.varies(packed):
        raise NotHeld("its packed weights are not a constant")
    if packed.data_ptr() not in lowering.layers:
        label = f"{kind}: {str(storage_type_of(packed)).removeprefix('torch.')}"
        lowering.layers[packed.data_ptr()] = packed.numpy(), label
    return lowering.layers[packed.data_ptr()][0]


@lowers("onnxrnn::_packed_feedforward")
def feedforward(lowering: Any, out: Tensor, x: Tensor, packed: Tensor, form: list[int]) -> Value:
    return run_feedforward(lowering, lowering.value(x), packed, form)


def run_feedforward(lowering: Any, x: Value, packed: Tensor, form: list[int]) -> Value:
    b, (rank, is_transposed, _, inputs, outputs) = x.builder, form[:5]
    channel = len(x.shape) - 1 - rank
    order = [*range(channel), *range(channel + 1, len(x.shape)), channel]
    if rank == 0:
        order[:-1] = memory_order(first_steps(x.places)[:-1])
    places = x.places.transpose(order)
    size = (1, *places.shape[-1 - rank : -1])[-2:] if rank else (1, places.size // inputs)
    images = places.reshape(-1, *size, inputs)
    (height, rows), (width, columns) = (
        _window_axis(size[axis], is_transposed, *form[6 + 5 * axis : 11 + 5 * axis])
        for axis in (0, 1)
    )
    needed = None if rows.all() and columns.all() else np.outer(rows, columns)[..., None]
    source = b.view(images, FLOAT, 1, needed)
    result, target = b.result((len(images), height, width, outputs), FLOAT, [source])
    kind = f"{('linear', 'conv1d', 'conv2d')[rank]} {inputs} to {outputs}"
    fields = [_bytes_of(lowering, packed, kind), images.shape, source, result.shape, target]
    b.add("feedforward", fields, target)
    shape = (*places.shape[:channel], *(height, width)[2 - rank :], outputs)
    return x.at(result.reshape(shape).transpose(np.argsort(order)))


def _window_axis(size: int, is_transposed: int, *axis: int) -> tuple[int, Any]:
    """The size of the result, and which inputs it depends on. A dilated window skips most."""
    kernel, stride, dilation, before, after = axis
    span, taps = (kernel - 1) * dilation + 1, np.arange(kernel) * dilation - before
    if is_transposed:
        outputs = (size - 1) * stride + span - before - after
        reached = np.arange(size)[:, None] * stride + taps
        return outputs, ((reached >= 0) & (reached < outputs)).any(1)
    outputs = (size + before + after - span) // stride + 1
    read, is_read = (np.arange(outputs)[:, None] * stride + taps).ravel(), np.zeros(size, bool)
    is_read[read[(read >= 0) & (read < size)]] = True
    return outputs, is_read | ~is_read.any()


def _in_order(places: np.ndarray, axes: str, order: str) -> np.ndarray:
    """An axis that only one of the two orders has is of size 1."""
    sizes = dict(zip(axes, places.shape, strict=True))
    shared = sorted(range(len(axes)), key=lambda axis: order.find(axes[axis]))
    return places.transpose(shared).reshape([sizes.get(letter, 1) for letter in order])


@lowers("onnxrnn::_packed_lstm", "onnxrnn::_packed_rnn")
def recurrent(
    lowering: Any,
    outs: list[Tensor],
    x: Tensor,
    lengths: Any,
    h: Any,
    c: Any,
    packed: Tensor,
    *rest: Any,
) -> list[Any]:
    hidden, output, directions, layout = rest[:4]
    resets, mask = [*rest, None, None][5:7]
    if x.numel() == 0 or hidden == 0:
        raise NotHeld("it has no steps, no inputs or no units")
    b, (x_axes, y_axes, state_axes) = lowering.builder, _LAYOUTS[layout]
    flag_axes = "nt" if layout % 2 else "tn"

    def view(tensor: Any, axes: str, dtype: Any = FLOAT) -> Any:
        if tensor is None:
            return None
        return b.view(_in_order(lowering.places(tensor), axes, "tdnc"), np.dtype(dtype), 1)

    sources = [
        view(x, x_axes),
        view(lengths, "n", "int64"),
        view(h, state_axes),
        view(c, state_axes),
    ]
    sources += [view(flags, flag_axes, "bool") for flags in (resets, mask)]
    # One direction's view serves both, except of a state.
    sources = [
        each._replace(strides=(each.strides[0], 0, *each.strides[2:]))
        if each and i not in (2, 3)
        else each
        for i, each in enumerate(sources)
    ]
    given = [each for each in sources if each]
    steps, batch = (dict(zip(x_axes, x.shape, strict=True)).get(letter, 1) for letter in "tn")
    shapes = [
        (steps, directions, batch, output),
        *((1, directions, batch, n) for n in (output, hidden)),
    ]
    results: list[Any] = [None] * 3
    targets: list[Any] = [None] * 3
    for i, (out, axes) in enumerate(zip(outs, (y_axes, state_axes, state_axes), strict=False)):
        if out.numel():
            places, targets[i] = b.result(
                shapes[i], FLOAT, given, (0, 1, 2, 3) if i else (0, 2, 1, 3)
            )
            results[i] = _in_order(places, "tdnc", axes).reshape(out.shape)
    kind = f"{'LSTM' if len(outs) == 3 else 'GRU or RNN'} {x.size(-1)} to {hidden}"
    fields = [_bytes_of(lowering, packed, kind), (steps, batch)]
    for each in (*sources, *targets):
        fields += [1, each] if each else [0]
    b.add("recurrent", fields, *filter(None, targets))
    return results


def _are_constant(lowering: Any, weights: Any) -> bool:
    return all(x is None or (x.dtype == torch.float32 and not lowering.varies(x)) for x in weights)


def _onnx_layer(name: str, lowering: Any, outs: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    call: Any = RecurrentCall.read(getattr(torch.ops.onnxrnn, name), args, kwargs)
    if not _are_constant(lowering, call.weights.values()):
        return NotImplemented
    pack = functools.partial(pack_call, name, call.weights, lowering.weights, call.attributes)
    layer = packed_once(
        lowering, pack, name, repr([*call.weights, call.attributes]), *call.weights.values()
    )
    return recurrent(lowering, outs, *call.inputs[:4], layer.packed, *layer.form, *call.inputs[4:])


for _name in ("lstm", "gru", "rnn"):
    RULES[f"onnxrnn::{_name}"] = functools.partial(_onnx_layer, _name)


def in_plain_operators(op: Any) -> Callable[..., Any] | None:
    """One of our layers as the loop of ATen calls that it runs on other devices."""
    name = op.overloadpacket.__name__
    if op.namespace != "onnxrnn" or not hasattr(torch.ops.onnxrnn, f"_{name}_backward"):
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        torch.ops.onnxrnn._force_route("portable")
        try:
            return below_modes(op)(*args, **kwargs)
        finally:
            torch.ops.onnxrnn._force_route("")

    return run


@lowers("mkldnn_rnn_layer")
def torchs_lstm(lowering: Any, outs: list[Tensor], x: Tensor, *args: Any) -> Any:
    """One layer and direction of a torch.nn.LSTM that `freeze` has left alone."""
    weights, (h, c, is_reversed), has_biases = args[:4], args[4:7], args[11]
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if has_biases else 2]
    if not _are_constant(lowering, weights):
        raise NotHeld(
            "it is torch.nn.LSTM's own kernel. Call onnxrnn.accelerate on the model first"
        )
    tensors = dict(zip(names, weights, strict=False))
    pack = functools.partial(pack_torch_layer, "LSTM", tensors, lowering.weights)
    packed, hidden = packed_once(lowering, pack, "LSTM", *tensors.values()), h.size(-1)
    x = lowering.call(torch.ops.aten.flip.default, (x, [0]), {}) if is_reversed else x
    states = (each.view(1, -1, hidden) for each in (h, c))
    y, *rest = recurrent(lowering, outs[:3], x, None, *states, packed, hidden, hidden, 1, 2, True)
    return [y[::-1] if is_reversed else y, *rest, None]
