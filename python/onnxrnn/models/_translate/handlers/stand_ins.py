"""The nodes with which `_read/quantised.py` puts a float layer beside an exact one.

They use only tensors that the exact layer uses, so the module's members keep their names.
"""

from typing import Any

import torch

from ..._graph.builder import Builder
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, known_shape, shape_of
from ..._passes.quantised_layers import in_place_of, weights_to_pack
from .registry import handles


@handles("onnxrnn.Unfolded")
def unfolded(b: Builder, op: Operation) -> Any:
    return b.localize(op.inputs[0])


@handles("onnxrnn.WeightsToPack")
def weights(b: Builder, op: Operation) -> Any:
    integers, scale, zero, sums = op.inputs
    if zero is None:
        zero = b.emit("new_zeros", integers, [])
    elif getattr(sums, "target", None) == "int":  # ConvInteger's handler has reshaped it
        convolution = sums.args[0].args[0]
        zero = convolution.args[1].args[1]
    result = b.emit(weights_to_pack, integers, scale, zero)
    return b.typed(result, torch.float32, known_shape(integers))


@handles("onnxrnn.InPlaceOf")
def stand_in(b: Builder, op: Operation) -> Any:
    layer, exact = op.inputs
    return b.typed(b.emit(in_place_of, layer, exact), dtype_of(layer), shape_of(layer))
