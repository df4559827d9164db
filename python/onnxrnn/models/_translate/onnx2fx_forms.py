"""The handlers that come with onnx2fx which we have checked, and the forms that they get right.

The others are wrong for some valid nodes, and are never used.
"""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from .._graph.operation import Operation
from .._graph.values import dtype_of, initial_of, shape_of
from .._read.graphs import name_of_operator
from .._read.tensors import dtype_name
from .unread import is_default


@dataclass(frozen=True)
class Form:
    attributes: str = ""  # those that the handler reads; any other must have its default
    most_inputs: int | None = None
    most_outputs: int = 1
    needs: Mapping[str, Callable[[Operation], object]] = field(default_factory=dict)

    def problem(self, op: Operation) -> str | None:
        """What keeps the node from having this form."""
        for attribute in op.node.attribute:
            if attribute.name not in self.attributes.split() and not is_default(op, attribute):
                return f"the attribute {attribute.name!a} is not supported"
        if self.most_inputs is not None and any(op.node.input[self.most_inputs :]):
            return f"only the first {self.most_inputs} inputs are supported"
        if any(op.node.output[self.most_outputs :]):
            return f"only the first {self.most_outputs} of its outputs may be asked for"
        unmet = (need for need, holds in self.needs.items() if not holds(op))
        return next((f"it is supported only with {need}" for need in unmet), None)


def _pads_evenly(op: Operation) -> bool:
    pads = op.attribute("pads") or []
    return len(pads) != 4 or pads[:2] == pads[2:]  # only two axes go to PyTorch's own padding


def _may_be_long(op: Operation) -> bool:
    return (size := initial_of(op.inputs[0])) is None or size.item() != 1


def _has_one_row_of_positions(op: Operation) -> bool:
    return (shape_of(op.inputs[1]) or ())[:1] == (1,)


_FLOATS = {
    "floating-point inputs": lambda op: (dtype_of(op.inputs[0]) or torch.float).is_floating_point
}
_NO_FLOAT16 = {"other inputs than float16": lambda op: dtype_of(op.inputs[0]) != torch.float16}
_EVEN_PADS = {"the same pads on both sides": _pads_evenly}
_TORCHVISION = {"torchvision installed": lambda _: importlib.util.find_spec("torchvision")}

ELEMENTWISE = {
    **dict.fromkeys(
        """Abs Add And BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Div Equal Floor Greater
        GreaterOrEqual IsNaN Less LessOrEqual Max Min Mul Neg Not Or Relu Round Sign Sub Sum
        Xor""".split(),  # noqa: SIM905
        Form(),
    ),
    **dict.fromkeys(
        """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp HardSwish Log Mish Reciprocal Sigmoid
        Sin Sinh Softplus Softsign Tan Tanh""".split(),  # noqa: SIM905
        Form(needs=_FLOATS),
    ),
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "ThresholdedRelu"], Form("alpha")),
    "BitShift": Form("direction"),
    "Gelu": Form("approximate"),
    "Mod": Form("fmod"),
    "Shrink": Form("bias lambd", needs=_FLOATS),
}

FORMS = (
    ELEMENTWISE
    | {
        **dict.fromkeys(["Det", "MatMul", "Where"], Form()),
        "MelWeightMatrix": Form("output_datatype"),
        **dict.fromkeys(
            ["BlackmanWindow", "HannWindow"],
            Form("output_datatype periodic", needs={"a size above 1": _may_be_long}),
        ),
        "AffineGrid": Form("align_corners"),
        "CenterCropPad": Form("axes"),
        "Col2Im": Form("dilations pads strides", needs=_EVEN_PADS),
        "DeformConv": Form(
            "dilations group kernel_shape offset_group pads strides",
            needs=_EVEN_PADS | _TORCHVISION,
        ),
        "DepthToSpace": Form("blocksize mode"),
        "GlobalLpPool": Form("p"),
        "GridSample": Form("align_corners mode padding_mode", needs=_FLOATS),
        "LRN": Form(
            "alpha beta bias size", needs={"an odd size": lambda op: op.attribute("size") % 2}
        ),
        "NegativeLogLikelihoodLoss": Form("ignore_index reduction"),
        "RoiAlign": Form(
            """coordinate_transformation_mode mode output_height output_width sampling_ratio
        spatial_scale""",
            needs={"opset 16 or later": lambda op: op.opset >= 16} | _TORCHVISION,
        ),
        "RotaryEmbedding": Form("interleaved num_heads rotary_embedding_dim"),
        "SpaceToDepth": Form("blocksize"),
        "TensorScatter": Form("axis mode"),
        # Our own handlers leave these to onnx2fx when a rank or a length is unknown.
        **dict.fromkeys(
            "Expand GatherND GlobalAveragePool GlobalMaxPool Range Tile".split(),  # noqa: SIM905
            Form(),
        ),
        **dict.fromkeys(["Flatten", "Gather"], Form("axis")),
        "ConstantOfShape": Form("value"),
        "Conv": Form("auto_pad dilations group kernel_shape pads strides"),
        "LayerNormalization": Form(
            "axis epsilon stash_type",
            most_outputs=3,
            needs={"every output up to the last": lambda op: all(op.node.output)},
        ),
        "Reshape": Form("allowzero"),
        "ReverseSequence": Form("batch_axis time_axis"),
        "RMSNormalization": Form("axis epsilon stash_type"),
        "ScatterND": Form("reduction"),
        "SimplifiedLayerNormalization": Form("axis epsilon stash_type", needs=_NO_FLOAT16),
        "Transpose": Form("perm"),
        # ONNX Runtime's own.
        "com.microsoft.Attention": Form(
            "num_heads scale unidirectional",
            most_inputs=3,
            needs={
                "one head": lambda op: op.attribute("num_heads") == 1,
                "a scale other than 0": lambda op: op.attribute("scale") != 0,
            },
        ),
        "com.microsoft.EmbedLayerNormalization": Form(
            "epsilon",
            most_inputs=8,
            needs={"an epsilon": lambda op: op.attribute("epsilon") is not None},
        ),
        "com.microsoft.GroupQueryAttention": Form(
            "kv_num_heads num_heads scale",
            most_inputs=7,
            most_outputs=3,
            needs={
                "a key, and no past": lambda op: op.node.input[1] and not any(op.node.input[3:5]),
                "all three outputs": lambda op: sum(map(bool, op.node.output)) == 3,
                "a scale other than 0": lambda op: op.attribute("scale") != 0,
            },
        ),
        "com.microsoft.RotaryEmbedding": Form(
            "interleaved num_heads rotary_embedding_dim",
            needs={"position_ids whose first size is fixed at 1": _has_one_row_of_positions},
        ),
    }
)


def check_element_types(op: Operation, module: torch.nn.Module) -> None:
    """PyTorch has only some arithmetic on the wider unsigned types, so it is tried."""
    dtypes = [dtype_of(value) for value in op.inputs if value is not None]
    rare = set(dtypes) & {torch.uint16, torch.uint32, torch.uint64}
    if rare and name_of_operator(op.node) in ELEMENTWISE:
        try:
            module.converted.forward(*(torch.ones(1, dtype=dtype) for dtype in dtypes))  # type: ignore[operator, union-attr]
        except RuntimeError:
            raise NotImplementedError(
                f"PyTorch cannot compute it on {dtype_name(rare.pop())}; cast to a signed type"
            ) from None
