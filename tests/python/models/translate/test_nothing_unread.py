"""What a model says is heeded, or named in a warning; and the forms of the newest opsets."""

import warnings

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnxrnn
from support.forms import floats, parse, tensors

half = np.float16
TYPES = {"float32": "float", "float64": "double"}
STORED = {"w": floats(2, 2, 1), "scales": np.float32([1, 1, 2]), "yes": True}


def model_of(nodes, opset=18):
    return parse(f"(float[N, 2, 4] x) => (y) {{ {nodes} }}", opset, **STORED)


@pytest.mark.parametrize(
    ("nodes", "operator", "attribute"),
    [
        ("y = ReduceSum<axis = 1>(x)", "ReduceSum", "axis"),
        ("y = LayerNormalization<stash_type = 16>(x, x)", "LayerNormalization", "stash_type"),
        ('y = Conv<auto_pad = "VALID", pads = [1, 1]>(x, w)', "Conv", "pads"),
        ("y = com.microsoft.Gelu<exact = 0>(x)", "Gelu", "exact"),
        ("s = Shape(x) y = Add<axis = 0>(s, s)", "Add", "axis"),
        ("y = MeanVarianceNormalization<axes = [0], by = 1>(x)", "MeanVariance", "by"),
        (
            """y = If(yes) <then_branch = a() => (u) { u = Softmax<dim = 1>(x) },
                            else_branch = b() => (v) { v = Neg(x) }>""",
            "Softmax",
            "dim",
        ),
    ],
)
def test_an_ignored_attribute_is_named(nodes, operator, attribute):
    with pytest.warns(UserWarning, match=f"{operator}.* node .*'{attribute}' is ignored") as said:
        onnxrnn.convert(model_of(nodes))
    assert [each.filename for each in said] == [__file__]


@pytest.mark.parametrize(
    "nodes",
    [
        'y = Conv<auto_pad = "SAME_UPPER", pads = [0, 0]>(x, w)',
        "y = Resize<cubic_coeff_a = -0.5>(x, , scales)",
        "y = Concat<axis = 1>(x)",
        "y = RandomNormalLike<seed = 1.0>(x)",
        "y = Softmax<__note = 1>(x)",
    ],
)
def test_an_attribute_without_effect_is_passed_over(nodes):
    with warnings.catch_warnings(action="error"):
        onnxrnn.convert(model_of(nodes))


@pytest.mark.parametrize(("position", "domain"), [(0, "ai.onnx"), (1, "com.microsoft")])
def test_a_newer_opset_is_named(position, domain):
    model = model_of("y = com.microsoft.Gelu(x)")
    model.opset_import[position].version = 99
    with pytest.warns(UserWarning, match=f"opset 99 of {domain}"):
        module = onnxrnn.convert(model)
    x = torch.randn(1, 2, 4)
    torch.testing.assert_close(module(x), torch.nn.functional.gelu(x))


SPREAD = np.linspace(-38, 38, 2000, dtype=np.float32)
ENDS = [half(0), half(300), half(0.1)]
SHIFTED = [np.int8([-128, -5, 5, 127, -5, 5, -5, 5]), np.int8([1, 7, 8, 1, 9, 100, -1, -1])]
DIVIDED = [np.float32([5, -5, 5, -5, np.inf, 1]), np.float32([3, 3, -np.inf, -np.inf, 2, 0])]
NEWER = [
    *(
        (23, f"QuantizeLinear<precision = {code}>", [SPREAD, np.float32(0.3), np.int8(3)])
        for code in (1, 10, 11, 16)
    ),
    (23, "QuantizeLinear<precision = 10>", [SPREAD, np.float32(0.01), np.int16(4097)]),
    (23, "QuantizeLinear", [SPREAD, half(0.3), np.int8(3)]),
    (23, "DequantizeLinear<output_dtype = 10>", [SHIFTED[0], np.float32(0.3)]),
    (27, "Range", ENDS),
    (27, "Range<stash_type = 11>", ENDS),
    (27, "Range", [half(-3000), half(3000), half(1)]),
    (27, "Range", [half(-60000), half(60000), half(1000)]),
    (28, 'BitShift<direction = "LEFT">', SHIFTED),
    (28, 'BitShift<direction = "RIGHT">', SHIFTED),
    (28, "Mod", DIVIDED),
    (28, "Mod<fmod = 1>", [SHIFTED[0], np.int8([3])]),
    (28, "Celu<alpha = 2.0>", [SPREAD.astype(np.float64)]),
    (29, "Gemm<transA = 1>", [floats(2), floats(2, 3)]),
    (29, "Gemm<transA = 1, alpha = 2.0>", [floats(2), floats(2, 3), floats(3)]),
    *((29, "Gemm", [floats(2, 4, 2), floats(2, 3), floats(*c)]) for c in [(4, 1), (2, 1, 3)]),
    (29, "Gemm<transA = 1>", [floats(5, 2, 4), floats(2, 3), floats(4, 3)]),
    (29, "GatherND", [floats(2, 3), np.int32([[1, -1]])]),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN
@pytest.mark.parametrize(("opset", "node", "arrays"), NEWER)
@pytest.mark.parametrize("fed", [0, 1, 3])
def test_newer_forms_agree_with_onnxs_reference(opset, node, arrays, fed):
    named = dict(zip("abc", map(np.asarray, arrays), strict=False))
    ports = [f"{TYPES.get(x.dtype.name, x.dtype.name)} {name}" for name, x in named.items()]
    model = parse(f"({', '.join(ports)}) => (y) {{ y = {node}({', '.join(named)}) }}", opset)
    for info, x in zip(model.graph.input, named.values(), strict=True):
        for size in x.shape:
            info.type.tensor_type.shape.dim.add(dim_value=size)
    (expected,) = tensors(ReferenceEvaluator(model).run(None, named))
    module = onnxrnn.convert(model, constants=dict(list(named.items())[fed:]))
    torch.testing.assert_close(module(*tensors(arrays[:fed])), expected, equal_nan=True)


def test_a_constants_second_attribute_is_named():
    with pytest.raises(ValueError, match=r"expected one attribute, got \['value_float', 'by'\]"):
        onnxrnn.convert(model_of("c = Constant<value_float = 1.0, by = 2>() y = Add(x, c)"))


def test_indices_that_address_no_axis_are_refused():
    text = "(float[3] x, float[1, 3] u) => (y) { y = ScatterND(x, i, u) }"
    with pytest.raises(NotImplementedError, match="last size of indices must be at least 1"):
        onnxrnn.convert(parse(text, 29, i=np.zeros((1, 0), np.int64)))
