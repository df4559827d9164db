"""Rare but valid nodes give ONNX Runtime's result, or are refused with the cause."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx2fx import op_registry

import onnxrnn
from support.forms import assert_agrees, expected_outputs, floats, listed, parse, scripted, tensors
from support.marks import HAS_TORCHSCRIPT

half = np.float16
TYPES = {"float32": "float", "float64": "double"}
BIG = half([[[300, -400, 40000, 50000]]])
MS = "com.microsoft."


def ints(*values):
    return np.int64(values)


def bytes_(*shape):
    return np.random.default_rng(0).integers(100, 255, shape).astype(np.uint8)


def model_of(nodes, opset, fed, stored):
    """Its output is y, and its shape too, as later nodes would take that from conversion."""
    ports = (
        f"{TYPES.get(x.dtype.name, x.dtype.name)}[{','.join('?' * x.ndim)}] {n}"
        for n, x in fed.items()
    )
    return parse(
        f"({', '.join(ports)}) => (y, shape) {{ {nodes} shape = Shape(y) }}", opset, **stored
    )


def case(nodes, opset=18, fed="x", **arrays):
    inputs = {name: arrays.pop(name) for name in fed.split()}
    return pytest.param(
        model_of(nodes, opset, inputs, arrays), list(inputs.values()), id=nodes[:50]
    )


X = floats(2, 3, 8)
NORM = {"x": X, "k": floats(2, 3, 8, seed=1), "g": floats(8), "b": floats(8, seed=1)}
HEADS = "num_heads = 2, kv_num_heads = 1"
GQA = {"x": floats(2, 3, 16), "k": X, "v": NORM["k"], "n": np.int32([2, 2]), "t": np.int32([3])}
RIGHT = [
    case("y = Sign(x)", x=np.float32([np.nan, -2, 0, 3])),
    case(
        f"y = {MS}SkipLayerNormalization<epsilon = 1e-5>(x, k, g)",
        fed="x k",
        x=BIG,
        k=BIG,
        g=half([1, 2, 3, 4]),
    ),
    # Axes and steps that come as data.
    case("y = Squeeze(x, a)", fed="x a", x=floats(2, 1, 1), a=ints(-1, -2)),
    case(
        "y = Slice(x, a, b, z, s)", fed="x s", x=floats(5), s=ints(-1), a=[-9], b=[-(2**63)], z=[0]
    ),
    case(
        "y = Slice(x, a, b, z, s)",
        fed="x z s",
        x=X,
        z=ints(2, 0),
        s=ints(-3, 1),
        a=[6, 1],
        b=[0, 9],
    ),
    case("y, z = Split<axis = 2>(x, s)", fed="x s", x=X, s=ints(3, 5)),
    case("y = Compress(x, c)", x=floats(2, 3), c=[True, False, True]),
    # Integers.
    case("y = Pow(x, e)", x=ints(4097, 100000001), e=np.float32(2)),
    case("y = Pow(x, e)", fed="x e", x=ints(4097, 10**12), e=np.float32([2, 0.5])),
    case(
        "y = MatMulInteger(x, w, a, b)",
        x=bytes_(2, 2048),
        w=bytes_(2048, 3),
        a=np.uint8(3),
        b=bytes_(3),
    ),
    case(
        "y = QuantizeLinear(x, s, z)",
        x=np.float32([np.nan, np.inf, 1]),
        s=np.float32(0.1),
        z=np.int8(-1),
    ),
    # float16 results that the steps on the way would overflow.
    case("y = QuantizeLinear(x, s, z)", 21, x=half([100, 1]), s=half(1e-3), z=np.int16(0)),
    case("y = DequantizeLinear(x, s)", 21, x=np.int32([100000, 5]), s=half(1e-3)),
    case(
        "y = BatchNormalization(x, s, s, m, v)",
        15,
        x=BIG,
        s=half([1]),
        m=np.float32([0]),
        v=np.float32([1e5]),
    ),
    case("y = LpPool<kernel_shape = [2], strides = [2]>(x)", x=BIG),
    case("y = GlobalLpPool(x)", x=BIG),
    case("y = LpNormalization<p = 1>(x)", x=BIG),
    case("y = AveragePool<kernel_shape = [2], pads = [0, 1]>(x)", x=BIG),
    case("y = ReduceLogSum(x)", x=BIG),
    case("y = Mean(x, x)", x=BIG),
    case("y = Gemm<alpha = 0.001>(x, w)", x=half([[300, 400]]), w=half([[300], [400]])),
    case("y = SimplifiedLayerNormalization(x, g)", x=half([[300, -300]]), g=half([1, 1])),
    case("y = Clip<min = 0.0, max = 3.4028234e38>(x)", 9, x=half([-1, 1])),
    # Others.
    case(
        "y = Gemm<beta = 0.0>(x, w, c)",
        x=floats(1, 4),
        w=floats(4, 2),
        c=np.float32([np.nan, np.inf]),
    ),
    case('y = Einsum<equation = "...ij,...jk->...ik">(w, x)', x=floats(2, 4, 5), w=floats(1, 3, 4)),
    case('y = Einsum<equation = "ij,ij->ji">(w, x)', x=floats(2, 4), w=floats(1, 4)),
    case('y = Einsum<equation = "...b,ab">(x, w)', x=X, w=floats(5, 8)),
    case("y = ReduceMax(x, z)", 20, x=floats(0, 3), z=[0]),
    case("y = ReduceMin(x, z)", 20, x=np.zeros((0, 3), np.int32), z=[0]),
    case("y = SpaceToDepth<blocksize = 2>(x)", 13, x=floats(1, 2, 4, 4)),
    case(
        'y = GridSample<mode = "cubic", padding_mode = "reflection">(x, g)',
        20,
        x=floats(1, 2, 4, 5),
        g=1.5 * floats(1, 3, 3, 2),
    ),
    case(
        'y = GridSample<mode = "nearest", padding_mode = "border">(x, g)',
        20,
        x=floats(1, 2, 4, 5),
        g=1.5 * floats(1, 3, 3, 2),
    ),
    case(
        """y = Loop<body = b(int64[1] i, bool c) => (bool d, float[1, 2] o) {
            d = Identity(c) o = Gather(x, i) }>(n, t)""",
        x=floats(3, 2),
        n=3,
        t=True,
    ),
    # ONNX Runtime's own.
    case(f'a, "", "", y = {MS}SkipLayerNormalization(x, k, g, b, b)', fed="x k", **NORM),
    case(
        f"y = {MS}SkipLayerNormalization(x, k, g, b)",
        fed="x k",
        **NORM | {"x": X / 100, "k": X / 50},
    ),
    case(f"y = {MS}SkipSimplifiedLayerNormalization(x, k, g, b)", fed="x k", **NORM),
    *(case(f"y = {MS}{kind}Gelu(x)", x=3 * X) for kind in ("", "Fast", "Quick")),
    *(case(f"y = {MS}{kind}Gelu(x, b)", x=3 * X, b=floats(8)) for kind in ("Bias", "Fast")),
    case(f"y = {MS}FusedMatMul<alpha = 0.5, transA = 1>(x, w)", x=X, w=floats(3, 4)),
    case(f"y = {MS}FusedMatMul<transBatchA = 1, transB = 1>(x, w)", x=X, w=floats(3, 5, 8)),
    case(f"y = {MS}FusedMatMul<transBatchB = 1, transB = 1>(x, w)", x=X, w=floats(5, 2, 8)),
    case(
        f'y = {MS}FusedConv<activation = "Clip", activation_params = [0.0, 0.5]>(x, w, b, z)',
        x=X,
        w=floats(4, 3, 3),
        b=floats(4),
        z=floats(2, 4, 6),
    ),
    case(
        f'y = {MS}FusedConv<activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, w)',
        x=X,
        w=floats(4, 3, 3),
    ),
    *(
        case(f'y = {MS}FusedGemm<activation = "{name}"{settings}>(x, w)', x=X[0], w=floats(8, 4))
        for name, settings in {
            **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ""),
            **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ", activation_alpha = 0.3"),
            "Selu": ", activation_alpha = 0.3, activation_gamma = 2.0",
        }.items()
    ),
    case(
        f"y = {MS}Attention<num_heads = 1, unidirectional = 1>(x, w, b)",
        x=X,
        w=floats(8, 24),
        b=floats(24),
    ),
    case(
        f'y, a, b = {MS}GroupQueryAttention<{HEADS}>(x, k, v, "", "", n, t)',
        **GQA,
    ),
    case(
        f"y = {MS}RotaryEmbedding(x, p, c, s)",
        x=floats(2, 2, 3, 4),
        p=[2],
        c=floats(9, 2),
        s=floats(9, 2, seed=1),
    ),
]


@pytest.mark.parametrize("model, arrays", RIGHT)
def test_agrees_with_onnx_runtime(model, arrays):
    module, y = onnxrnn.convert(model), expected_outputs(model, arrays)[0]
    expected = [y, torch.tensor(y.shape, dtype=torch.int64)]  # its optimiser misjudges some shapes
    tolerance = (
        2e-3 if expected[0].dtype == torch.float16 else 1e-5 * expected[0].is_floating_point()
    )
    is_own = HAS_TORCHSCRIPT and not any("Imported" in type(x).__name__ for x in module.modules())
    for form in (module, *([scripted(module, arrays)] if is_own else [])):
        torch.testing.assert_close(
            listed(form(*tensors(arrays))), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )


@pytest.mark.parametrize(
    "model, arrays",
    [
        case(
            'y = Resize<mode = "cubic">(x, "", s)',
            x=np.uint8([[[[0, 0, 255, 255]]]]),
            s=np.float32([1, 1, 1, 2]),
        ),
        case("y = Gemm<transA = 1>(x, w)", 29, x=floats(2, 4, 3), w=floats(4, 5)),
    ],
)
def test_agrees_with_the_reference_where_onnx_runtime_lacks_it(model, arrays):
    expected = ReferenceEvaluator(model).run(None, {"x": arrays[0]})
    torch.testing.assert_close(onnxrnn.convert(model)(*tensors(arrays)), tensors(expected))


def refused(cause, *arguments, **arrays):
    return pytest.param(case(*arguments, **arrays).values[0], cause, id=arguments[0][:40])


@pytest.mark.parametrize(
    "model, cause",
    [
        refused("odd size", "y = LRN<size = 4>(x)", x=floats(1, 6, 1, 1)),
        refused("floating-point", "y = Shrink(x)", x=np.int32([1])),
        refused("floating-point", "y = Erf(x)", 9, x=np.int32([1])),
        refused("on uint32", "y = Add(x, x)", x=np.uint32([1])),
        refused(
            "same pads", "y = Col2Im<pads = [1, 1, 0, 0]>(x, a, a)", x=floats(1, 4, 4), a=[2, 2]
        ),
        refused(
            "opset 16", "y = RoiAlign(x, r, b)", 10, x=floats(1, 1, 8, 8), r=floats(1, 4), b=[0]
        ),
        refused("'future' is not", "y = Tanh<future = 1>(x)", x=X),
        refused(
            "above 1",
            "y = AffineGrid<align_corners = 1>(x, s)",
            20,
            x=floats(1, 2, 3),
            s=[1, 1, 1, 3],
        ),
        refused("one head", f"y = {MS}Attention<num_heads = 2>(x, w)", x=X, w=floats(8, 24)),
        refused(
            "first 3 inputs",
            f'y = {MS}Attention<num_heads = 1>(x, w, "", m)',
            x=X,
            w=floats(8, 24),
            m=np.int32([2, 3]),
        ),
        refused(
            "position_ids",
            f"y = {MS}RotaryEmbedding(x, p, c, c)",
            x=X,
            p=np.zeros((2, 3), np.int64),
            c=floats(9, 2),
        ),
        refused(
            "no past",
            f"y, a, b = {MS}GroupQueryAttention<{HEADS}>(x, k, v, k, v, n, t)",
            **GQA,
        ),
        refused("not supported", "y = QLinearAdd(x, x, x, x, x, x, x, x)", x=X),
        refused(
            r"\['Odd', 'Unique', 'com.microsoft.nchwc.Conv'\].*one processor",
            f"a = Odd(x) b = Unique(a) y = {MS}nchwc.Conv(b)",
            x=X,
        ),
    ],
)
def test_is_refused_with_the_cause(model, cause):
    with pytest.raises((NotImplementedError, ValueError), match=cause):
        onnxrnn.convert(model)


@pytest.mark.parametrize("name", ["Unique", "LRN", f"{MS}FastGelu", "vendor.Own"])
def test_a_users_handler_is_trusted(name):
    domain, _, op_type = name.rpartition(".")
    model = parse(f"(float[N] x) => (y) {{ y = {name}<size = 4>(x) }}")
    with op_registry.registry_context():
        op_registry.register_op(
            op_type, lambda b, n: b.call_function(torch.neg, (b.get_value(n.input[0]),)), domain
        )
        assert onnxrnn.convert(model)(torch.ones(2)).tolist() == [-1, -1]


def test_random_nodes_draw_apart_with_their_type_and_distribution():
    text = """(int64[N] x, float[1, 3] logits) => (a, b, c, d) {
        a = RandomUniformLike<dtype = 11, low = 2.0, high = 4.0>(x)
        b = RandomNormal<shape = [20000], mean = 1.0, scale = 3.0>()
        c = RandomNormal<shape = [20000], mean = 1.0, scale = 3.0>()
        d = Multinomial<sample_size = 20000>(logits)
    }"""
    module, chances = onnxrnn.convert(parse(text)), torch.tensor([0.2, 0.0, 0.8])
    torch.manual_seed(0)
    a, b, c, d = module(torch.zeros(20000, dtype=torch.int64), chances.log()[None] - 5)
    assert (a.dtype, b.dtype, d.dtype) == (torch.float64, torch.float32, torch.int32)
    assert 2 <= a.min() < 2.01 and 3.99 < a.max() < 4
    assert abs(b.mean() - 1) < 0.1 and abs(b.std() - 3) < 0.1 and abs((b - c).std() - 18**0.5) < 0.1
    torch.testing.assert_close(d[0].bincount() / 20000, chances, rtol=0, atol=0.02)
    assert not module.state_dict()  # as in 0.1.0


@pytest.mark.parametrize("between", ["Identity(r)", "Mul(r, half)", "Neg(r)"])
def test_the_phase_of_an_empty_bin_is_zero(between):
    text = f"""(float[1, T] x) => (y) {{
        r = STFT(x, step, window) s = {between} t = Transpose<perm = [0, 2, 1, 3]>(s)
        re = Gather<axis = 3>(t, zero) im = Gather<axis = 3>(t, one) q = Div(im, re) y = Atan(q)
    }}"""
    model = parse(
        text, 17, step=4, window=np.ones(8, np.float32), zero=0, one=1, half=np.float32(0.5)
    )
    module = onnxrnn.convert(model)
    assert not module(torch.ones(1, 32)).any()
    assert_agrees(model, module, [floats(1, 32)], tolerance=1e-4)


def with_functions(call, *functions):
    header = '<domain: "local", opset_import: ["": {}, "local": 1]> {}'
    model = parse(
        f"(float[3] x) => (y) {{ {call} }}" + "".join(header.format(*f) for f in functions)
    )
    model.opset_import.append(onnx.helper.make_opsetid("local", 1))
    return model


def test_functions_with_defaults_and_other_opsets():
    leaky = "F<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"
    outer = "G(a) => (b) { b = local.F(a) }"
    model = with_functions("t = local.F<slope = 0.25>(x) y = local.G(t)", (17, leaky), (18, outer))
    assert onnxrnn.convert(model)(torch.tensor([-8.0, 0, 1])).tolist() == [-1, 0, 1]
    passing = "G<s>(a) => (b) { b = local.F<slope: float = @s>(a) }"
    with pytest.raises(NotImplementedError, match="'G' passes on 's'"):
        onnxrnn.convert(with_functions("y = local.G(x)", (18, leaky), (18, passing)))
    with pytest.raises(NotImplementedError, match="'Softmax' differs"):
        onnxrnn.convert(with_functions("y = local.F(x)", (11, "F(a) => (b) { b = Softmax(a) }")))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_lowest_integer_divided_by_minus_one(dtype):
    text = f"({dtype}[3] a, {dtype}[3] b) => (y, z) {{ y = Div(a, b) z = Div(a, c) }}"
    b = torch.tensor([-1, -1, 2], dtype=getattr(torch, dtype))
    a = b.new_tensor([lowest := torch.iinfo(b.dtype).min, 7, -7])
    results = onnxrnn.convert(parse(text, c=b.numpy()))(a, b)
    assert [each.tolist() for each in results] == [[lowest, -7, -3]] * 2
