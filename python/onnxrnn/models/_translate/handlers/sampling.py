"""Operators that draw random numbers. They use PyTorch's generator, whatever their `seed`."""

from typing import Any

import torch
from onnx import TensorProto

from ..._graph.builder import Builder
from ..._graph.operation import Operation
from ..._graph.values import dtype_of
from ..._read.tensors import torch_dtype
from .registry import handles


@handles("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", after_users=True)
def draw(b: Builder, op: Operation) -> Any:
    like, code = op.input(0), op.attribute("dtype")
    if like is None:
        like = b.unsaved_like(torch_dtype(code or TensorProto.FLOAT))
        like = b.emit("new_empty", like, op.attribute("shape"))
    elif code is not None and torch_dtype(code) != dtype_of(like):
        like = b.emit("to", like, b.unsaved_like(torch_dtype(code)))
    if "Normal" in op.type:
        function, scale, shift = torch.randn_like, op.attribute("scale", 1.0), op.attribute("mean")
    else:
        shift = op.attribute("low", 0.0)
        function, scale = torch.rand_like, op.attribute("high", 1.0) - shift
    return b.emit(torch.add, b.emit(torch.mul, b.emit_anew(function, like), scale), shift or 0.0)


@handles("Multinomial", after_users=True)
def multinomial(b: Builder, op: Operation) -> Any:
    chances = b.emit(torch.softmax, op.inputs[0], -1)  # the input holds logarithms
    drawn = b.emit_anew(torch.multinomial, chances, op.attribute("sample_size", 1), True)
    return drawn if op.attribute("dtype") == TensorProto.INT64 else b.emit("int", drawn)
