"""The fused operators that ONNX Runtime writes when it saves an optimised model."""

from typing import Any

import torch
import torch.nn.functional as F

from ..._graph.builder import Builder
from ..._graph.helpers import broadcast_shapes
from ..._graph.operation import Operation
from ..._graph.values import dtype_of, shape_of
from .arithmetic import bounded
from .layers import gemm
from .registry import handles
from .windows import convolution

_PLAIN_ACTIVATIONS: dict[str, Any] = {
    "HardSwish": F.hardswish,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Tanh": torch.tanh,
}


def _activate(b: Builder, op: Operation, x: Any, parameters: list[Any]) -> Any:
    name = op.attribute("activation")
    if not name or name in _PLAIN_ACTIVATIONS:
        return b.call(_PLAIN_ACTIVATIONS[name], x) if name else x
    match name, parameters:
        case "Clip", [float(low), float(high)]:
            return bounded(b, x, dtype_of(op.inputs[0]), low, high)
        case "HardSigmoid", [float(alpha), float(beta), *_]:
            return b.call(torch.clamp, b.call(torch.add, b.call(torch.mul, x, alpha), beta), 0, 1)
        case "LeakyRelu" | "Elu" | "Celu", [float(alpha), *_]:
            return b.call({"Elu": F.elu, "Celu": F.celu}.get(name, F.leaky_relu), x, alpha)
        case "Selu", [float(alpha), _, float(gamma)]:
            return b.call(torch.mul, b.call(F.elu, x, alpha), gamma)
        case "ThresholdedRelu", [float(alpha), *_]:
            return b.call(torch.threshold, x, alpha, 0.0)
    raise NotImplementedError(f"the activation {name!a} with {parameters} is not supported")


@handles("com.microsoft.FusedConv", after_users=True)
def fused_convolution(b: Builder, op: Operation) -> Any:
    result, addend = convolution(b, op), op.input(3)
    result = result if addend is None else b.call(torch.add, result, addend)
    return _activate(b, op, result, op.attribute("activation_params", []))


@handles("com.microsoft.FusedGemm", after_users=True)
def fused_gemm(b: Builder, op: Operation) -> Any:
    parameters = [op.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activate(b, op, gemm(b, op), parameters)


@handles("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", after_users=True)
def fused_product(b: Builder, op: Operation) -> Any:
    operands, shapes = [], []
    for x, side in zip(op.inputs, "AB", strict=True):
        sizes = list(shape_of(x) or ())
        if op.attribute(f"transBatch{side}"):
            x, sizes = b.call(torch.movedim, x, 0, -2), sizes[1:-1] + sizes[:1] + sizes[-1:]
        if op.attribute(f"trans{side}") and len(sizes) != 1:  # a vector stays as it is
            x, sizes = b.call("transpose", x, -2, -1), sizes[:-2] + sizes[:-3:-1]
        operands.append(x)
        shapes.append(sizes)
    if (alpha := op.attribute("alpha", 1.0)) != 1:  # first, or a float16 product could overflow
        operands[0] = b.call(torch.mul, operands[0], alpha)
    shape = None
    if min(map(len, shapes)) > 1:
        shape = [*broadcast_shapes(*(each[:-2] for each in shapes)), shapes[0][-2], shapes[1][-1]]
    return b.typed(b.call(torch.matmul, *operands), dtype_of(op.inputs[0]), shape)


@handles(*(f"com.microsoft.{kind}Gelu" for kind in ("", "Bias", "Fast", "Quick")), after_users=True)
def gelu(b: Builder, op: Operation) -> Any:
    x = op.inputs[0] if op.input(1) is None else b.call(torch.add, *op.inputs)
    if op.type == "QuickGelu":
        scaled = b.call(torch.mul, x, op.attribute("alpha", 1.702))
        return b.call(torch.mul, x, b.call(torch.sigmoid, scaled))
    return b.call(F.gelu, x, approximate="tanh" if op.type == "FastGelu" else "none")


@handles(
    "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
    after_users=True,
)
def skip_layer_norm(b: Builder, op: Operation) -> Any:
    if op.wants(1) or op.wants(2):
        raise NotImplementedError("the outputs mean and inv_std_var are not supported")
    x, is_simplified = op.inputs[0], "Simplified" in op.type
    is_half = dtype_of(x) == torch.float16  # which the sum could overflow
    call = b.call if b.folds(op.inputs) else b.emit
    first, skip, scale, *rest = (
        call("float", value) if is_half and value is not None else value
        for value in map(op.input, range(5))
    )
    shift, bias = (None, rest[0]) if is_simplified else rest
    total = b.call(torch.add, first, skip)
    total = total if bias is None else b.call(torch.add, total, bias)
    sizes, epsilon = [b.axis_size(x, -1)], op.attribute("epsilon", 1e-12)
    if is_simplified:
        result = b.call(torch.rms_norm, total, sizes, scale, epsilon)
    else:
        result = b.call(torch.layer_norm, total, sizes, scale, shift, epsilon)
    result, total = (b.call("to", each, x) if is_half else each for each in (result, total))
    return [b.typed(result, dtype_of(x), shape_of(x)), None, None, total]
