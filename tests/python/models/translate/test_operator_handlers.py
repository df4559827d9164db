"""Each handler of ours against ONNX Runtime, with free sizes, in every form of the module."""

import numpy as np
import pytest

import onnxrnn
from support.forms import assert_agrees, assert_all_forms_agree, back_in_onnx, floats, parse
from support.marks import skip_if_export_restricts_pooling

LAST, FIRST = 2**63 - 1, -(2**63)
WEIGHTS = {
    "w": floats(4, 4, 3),
    "w2": floats(4, 2, 4),
    "v": floats(4),
    "positive": floats(4) + 2,
    "column": floats(4, 1),
    "pair": floats(2),
    "m": floats(4, 5),
    "half": np.float32(0.5),
    "zero8": np.array([1, -2, 3, 0], np.int8),
}


def ints(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


def scalar(name, value, kind="int64"):
    return f"{name} = Constant<value = {kind} {{{value}}}>()\n"


def scales(*values):
    return f"s = Constant<value = float[3] {{{', '.join(map(str, values))}}}>()\n"


def sliced(start, end, axis, step):
    operands = ints("a", start) + ints("b", end) + ints("c", axis) + ints("d", step)
    return operands + "y = Slice(x, a, b, c, d)"


SIZES = "shape = Shape(x)\n" + scalar("i0", 0) + scalar("i2", 2)
SIZES += "n = Gather(shape, i0) t = Gather(shape, i2)\n" + ints("first", 0)
SIZES += "n1 = Unsqueeze(n, first) t1 = Unsqueeze(t, first)\n"
ROWS = "xt = Transpose<perm = [0, 2, 1]>(x) rows = Flatten<axis = 2>(xt)\n"
SIGNAL = ints("last", -1) + scalar("one", 1) + "row = Gather<axis = 1>(x, one)\n"
SIGNAL += "signal = Unsqueeze(row, last)\n"
INTEGERS = scalar("ten", 10, "float") + "big = Mul(x, ten) k = Cast<to = 7>(big)\n"

# x is [N, 4, T]. The value is the opset and the nodes that compute y.
CASES = {
    "slice backward": (18, sliced(-2, FIRST, 2, -2)),
    "slice backward from beyond": (18, sliced(LAST, 1, -1, -1)),
    "slice backward from before": (18, sliced(-9, FIRST, 1, -1)),
    "slice backward from before a free size": (18, sliced(-99, FIRST, 2, -1)),
    "slice with step": (18, sliced(1, -1, 2, 3)),
    "slice to nothing": (18, sliced(3, 1, 1, 1)),
    "slice by attributes": (9, "y = Slice<starts = [1, -3], ends = [3, 1000], axes = [1, 2]>(x)"),
    "dynamic slice": (
        9,
        ints("a", 1) + ints("b", -1) + ints("c", 2) + "y = DynamicSlice(x, a, b, c)",
    ),
    "slice by sizes": (18, SIZES + ints("c", 2) + "y = Slice(x, n1, t1, c)"),
    "gather negative": (18, ints("i", -1, 0, -3) + "y = Gather<axis = -1>(x, i)"),
    "gather a run": (18, ints("i", 1, 2) + "y = Gather<axis = 1>(x, i)"),
    "gather by a size": (18, SIZES + "y = Gather<axis = 2>(x, n)"),
    "gather by data": (18, "i = ArgMax<axis = 1>(x) y = Gather(m, i)"),
    "gather elements": (
        18,
        "i = ArgMin<axis = 2>(x) j = Neg(i) y = GatherElements<axis = 2>(x, j)",
    ),
    "gather nd by batch": (18, "i = ArgMax<axis = 2>(x) y = GatherND<batch_dims = 2>(x, i)"),
    "scatter elements": (
        18,
        "i = ArgMax<axis = 2>(x) u = Cast<to = 1>(i)"
        ' y = ScatterElements<axis = 2, reduction = "mul">(x, i, u)',
    ),
    "scatter a block": (
        18,
        "xt = Transpose<perm = [1, 0, 2]>(x) i = Constant<value = int64[2, 1] {1, 2}>()"
        + ints("j", 3, 0)
        + "u = Gather(xt, j) y = ScatterND(xt, i, u)",
    ),
    "scatter out of order": (
        18,
        "xt = Transpose<perm = [1, 0, 2]>(x) i = Constant<value = int64[2, 1] {-1, 1}>()"
        + ints("j", 0, 2)
        + "u = Gather(xt, j) y = ScatterND(xt, i, u)",
    ),
    "reverse sequence": (
        18,
        "xt = Transpose<perm = [0, 2, 1]>(x)"
        + scalar("one", 1)
        + "row = Gather<axis = 1>(x, one) lengths = ArgMax<axis = 1, keepdims = 0>(row)"
        " y = ReverseSequence<batch_axis = 0, time_axis = 1>(xt, lengths)",
    ),
    "one hot": (18, INTEGERS + scalar("d", 6) + "y = OneHot<axis = 1>(k, d, pair)"),
    **{
        f"pad {mode}": (19, ints("p", 0, 2, 3, 0, 1, 2) + f'y = Pad<mode = "{mode}">(x, p)')
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "pad some axes": (18, ints("p", -1, 2) + ints("a", -1) + "y = Pad(x, p, half, a)"),
    "pad by attributes": (9, "y = Pad<pads = [0, 0, 2, 0, 1, 0], value = 3.0>(x)"),
    "pad by sizes": (
        18,
        SIZES + ints("z", 0, 0, 0, 0, 0) + "p = Concat<axis = 0>(z, n1) y = Pad(x, p)",
    ),
    "reshape keeps zeros": (18, ints("s", 0, 2, -1) + "y = Reshape(x, s)"),
    "reshape by a product": (
        18,
        SIZES
        + ints("rest", -1)
        + "p = Mul(n1, t1) s = Concat<axis = 0>(p, rest) y = Reshape(x, s)",
    ),
    "unsqueeze negative axes": (13, ints("a", -1, 1, -3) + "y = Unsqueeze(x, a)"),
    "squeeze negative axes": (
        11,
        "u = Unsqueeze<axes = [1, 4]>(x) r = Relu(u) y = Squeeze<axes = [-1, -4]>(r)",
    ),
    "transpose by default": (18, "y = Transpose(x)"),
    "split unevenly": (18, "a, b, y = Split<axis = 2, num_outputs = 3>(x)"),
    "split by attribute": (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
    "expand as exporters do": (
        13,
        SIZES + ints("keep", -1) + "s = Concat<axis = 0>(n1, keep, t1) r = Shape(s)"
        " ones = ConstantOfShape<value = int64[1] {1}>(r) same = Equal(s, keep)"
        " target = Where(same, ones, s) y = Expand(column, target)",
    ),
    "zero state as Keras does": (
        13,
        "wide = Shape(x) shape = Cast<to = 6>(wide)"
        + ints("a", 0)
        + ints("b", 1)
        + "part = Slice(shape, a, b, a) n = Squeeze(part, a) n1 = Unsqueeze(n, a)"
        " h = Constant<value = int32[1] {7}>() s = Concat<axis = 0>(n1, h) target = Cast<to = 7>(s)"
        " y = Expand(half, target)",
    ),
    "tile by sizes": (18, SIZES + "r = Concat<axis = 0>(n1, t1) y = Tile(column, r)"),
    "range up": (18, SIZES + "y = Range(n, t, i2)"),
    "range down": (18, SIZES + scalar("d", -3) + "y = Range(t, i0, d)"),
    "range of floats": (
        18,
        SIZES
        + scalar("a", 0, "float")
        + scalar("d", 1, "float")
        + "e = Cast<to = 1>(t) y = Range(a, e, d)",
    ),
    "half a size rounded up": (
        18,
        SIZES + "f = Cast<to = 1>(t1) h = Mul(f, half) c = Ceil(h) e = Cast<to = 7>(c)"
        " y = ConstantOfShape(e)",
    ),
    "negative size divided": (18, SIZES + "d = Sub(n, t) y = Div(d, i2)"),
    "smaller size": (18, SIZES + "e = Min(n1, t1) y = ConstantOfShape(e)"),
    "size as a float": (18, SIZES + "f = Cast<to = 1>(t) r = Sqrt(f) y = Div(x, r)"),
    "size compared": (18, SIZES + scalar("c", 2) + "y = Greater(n, c)"),
    "element count": (18, "a = Size(x) s = Shape<start = 1>(x) p = ReduceProd(s) y = Add(a, p)"),
    "eye": (18, ROWS + "y = EyeLike<k = 1>(rows)"),
    "triangle": (18, scalar("k", -1) + "y = Trilu<upper = 0>(x, k)"),
    "sequence": (
        18,
        "s = SplitToSequence<axis = 1, keepdims = 0>(x)" + scalar("i", -2) + "y = SequenceAt(s, i)",
    ),
    "sequence built and joined": (
        18,
        scalar("i", 0) + "e = SequenceEmpty() n = Neg(x) r = Relu(x) a = SequenceInsert(e, x)"
        " b = SequenceInsert(a, n, i) c = SequenceInsert(b, r) d = SequenceErase(c)"
        " k = SequenceLength(d) j = ConcatFromSequence<axis = -1>(d) f = Cast<to = 1>(k)"
        " y = Mul(j, f)",
    ),
    "sequence split and stacked": (
        18,
        "s = SplitToSequence<axis = 2, keepdims = 0>(x)"
        " y = ConcatFromSequence<axis = -3, new_axis = 1>(s)",
    ),
    "nonzero": (18, "r = Relu(x) y = NonZero(r)"),
    "unsqueeze at unknown rank": (11, "s = Squeeze(x) y = Unsqueeze<axes = [-4, 3]>(s)"),
    "unknown rank": (
        18,
        "s = Squeeze(x) f = Flatten(s) total = ReduceMax<keepdims = 0>(s)"
        + ints("t", 2, 1, 1, 1)
        + "e = Expand(s, t) g = Flatten(e) a = Mul(f, total) b = ReduceSum(g) y = Add(a, b)",
    ),
    "integer division": (18, INTEGERS + scalar("d", -3) + "y = Div(k, d)"),
    "integer remainder": (18, INTEGERS + scalar("d", -3) + "y = Mod(k, d)"),
    "integer mean": (13, INTEGERS + "y = ReduceMean<axes = [1]>(k)"),
    "integer power": (18, INTEGERS + scalar("e", 2, "float") + "y = Pow(k, e)"),
    "mean broadcasts": (18, "y = Mean(x, column, half)"),
    "clip one side": (18, 'y = Clip(x, "", half)'),
    "clip by attributes": (9, "y = Clip<min = -0.25>(x)"),
    "prelu by channel": (18, "y = PRelu(x, column)"),
    "prelu on the last axis": (18, "xt = Transpose<perm = [0, 2, 1]>(x) y = PRelu(xt, v)"),
    "hard sigmoid": (18, "y = HardSigmoid<alpha = 0.9>(x)"),
    "selu": (18, "y = Selu<alpha = 2.0, gamma = 3.0>(x)"),
    "hard swish spelled out": (
        11,
        INTEGERS
        + scalar("three", 3, "float")
        + scalar("z", 0, "float")
        + scalar("six", 6, "float")
        + "a = Add(big, three) c = Clip(a, z, six) p = Mul(big, c) y = Div(p, six)",
    ),
    "softmax over trailing axes": (11, "y = Softmax(x)"),
    "log softmax": (13, "y = LogSoftmax<axis = 1>(x)"),
    "hardmax": (11, "y = Hardmax(x)"),
    "dropout": (12, "y = Dropout(x, half)"),
    "quantise by channel": (
        18,
        INTEGERS
        + "q = QuantizeLinear(big, positive, zero8) y = DequantizeLinear(q, positive, zero8)",
    ),
    **{
        f"{op} of everything": (11, f"a = Abs(x) y = {op}(a)")
        for op in ("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
    },
    **{
        f"{op} on negative axes": (18, ints("a", -3, -1) + f"y = {op}<keepdims = 0>(x, a)")
        for op in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceMean", "ReduceSum")
    },
    "last maximum": (18, "r = Round(x) y = ArgMax<axis = 2, select_last_index = 1>(r)"),
    "cumulative sum": (18, scalar("a", -1) + "y = CumSum<exclusive = 1, reverse = 1>(x, a)"),
    "top k with ties": (18, ints("k", 3) + "r = Round(x) a, y = TopK(r, k)"),
    "gemm": (18, ROWS + "y = Gemm<alpha = 0.5, beta = 2.0, transA = 1, transB = 1>(m, rows, half)"),
    "matmul with bias": (
        18,
        ROWS + "mt = Transpose(m) s = MatMul(m, mt) p = MatMul(rows, s) y = Add(v, p)",
    ),
    "product between reshapes": (
        18,
        SIZES + ROWS + ints("rest", -1) + "s = Concat<axis = 0>(n1, t1, rest)"
        " p = MatMul(rows, m) r = Reshape(p, s) y = Add(r, half)",
    ),
    "roots": (18, "r = Relu(x) s = Sqrt(r) y = Pow(s, half)"),
    "einsum": (18, 'y = Einsum<equation = "nct,cd->ndt">(x, m)'),
    "instance norm": (18, "y = InstanceNormalization(x, v, positive)"),
    "group norm": (21, "y = GroupNormalization<num_groups = 2>(x, v, positive)"),
    "layer norm": (
        18,
        "xt = Transpose<perm = [0, 2, 1]>(x) y = LayerNormalization(xt, v, positive)",
    ),
    "rms norm": (23, "xt = Transpose<perm = [0, 2, 1]>(x) y = RMSNormalization(xt, v)"),
    "lp norm": (18, "y = LpNormalization<axis = 1, p = 1>(x)"),
    "mean variance norm": (18, "y = MeanVarianceNormalization<axes = [0, 2]>(x)"),
    "attention": (
        23,
        "xt = Transpose<perm = [0, 2, 1]>(x)"
        " y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(xt, xt, xt)",
    ),
    "causal convolution": (18, "y = Conv<pads = [4, 0], dilations = [2]>(x, w, v)"),
    "same convolution": (18, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2], group = 2>(x, w2)'),
    "convolution and batch norm": (
        18,
        "c = Conv(x, w, v) y = BatchNormalization(c, v, positive, v, positive)",
    ),
    "convolution read twice": (
        18,
        "c = Conv(x, w) a = BatchNormalization(c, v, positive, v, positive) y = Add(a, c)",
    ),
    "transposed convolution and batch norm": (
        18,
        "c = ConvTranspose<group = 2, strides = [2], pads = [1, 1], output_padding = [1]>(x, w2, v)"
        " y = BatchNormalization(c, v, positive, v, positive)",
    ),
    "uneven transposed convolution": (
        18,
        "y = ConvTranspose<strides = [2], pads = [0, 2], output_padding = [1]>(x, w, v)",
    ),
    "same transposed convolution": (
        18,
        'y = ConvTranspose<strides = [2], auto_pad = "SAME_UPPER">(x, w, v)',
    ),
    "max pool padded unevenly": (18, "y = MaxPool<kernel_shape = [3], pads = [2, 0]>(x)"),
    "max pool rounded up": (18, "y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1>(x)"),
    "same average pool": (
        18,
        'y = AveragePool<kernel_shape = [4], strides = [2], auto_pad = "SAME_UPPER">(x)',
    ),
    "average pool counts padding": (
        18,
        "y = AveragePool<kernel_shape = [3], pads = [0, 2], count_include_pad = 1>(x)",
    ),
    "average pool": (18, "y = AveragePool<kernel_shape = [3], pads = [1, 1]>(x)"),
    "lp pool": (18, "y = LpPool<kernel_shape = [3], p = 3>(x)"),
    "global pools": (18, "a = GlobalMaxPool(x) b = GlobalAveragePool(x) y = Sub(a, b)"),
    "upsample": (9, scales(1, 1, 2) + 'y = Upsample<mode = "linear">(x, s)'),
    "resize of opset 10": (10, scales(1, 1, 0.5) + "y = Resize(x, s)"),
    "resize to nearest": (18, scales(1, 1, 1.5) + 'y = Resize(x, "", s)'),
    **{
        f"resize to sizes, {rule}": (
            19,
            SIZES + ints("c", 4) + "u = Add(t1, n1) s = Concat<axis = 0>(n1, c, u)"
            f' y = Resize<mode = "linear", coordinate_transformation_mode = "{rule}">'
            '(x, "", "", s)',
        )
        for rule in ("half_pixel", "align_corners", "asymmetric")
    },
    "stft": (17, SIGNAL + scalar("hop", 2) + "y = STFT(signal, hop, v)"),
    "dft": (17, SIGNAL + "y = DFT<onesided = 1>(signal)"),
    "left to onnx2fx": (18, "y = Shrink<lambd = 0.3, bias = 0.1>(x)"),
}


def model_for(case, shape="N, 4, T"):
    opset, nodes = CASES[case]
    return parse(f"(float[{shape}] x) => (y) {{ {nodes} }}", opset, **WEIGHTS)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.quick("*[a-d]", "*[o-r]", "stft")
def test_free_sizes(case):
    if case == "max pool rounded up":
        skip_if_export_restricts_pooling()
    assert_all_forms_agree(model_for(case), [floats(2, 4, 11)], [floats(3, 4, 14)])


@pytest.mark.parametrize("case", CASES)
def test_fixed_sizes_and_folding(case):
    model, x = model_for(case), floats(1, 4, 9)
    assert_agrees(model, onnxrnn.convert(model, input_shapes={"x": x.shape}), [x])
    assert_agrees(model, onnxrnn.convert(model, trainable=True), [x])
    folded = onnxrnn.convert(model, constants={"x": x})
    assert_agrees(model, lambda _: folded(), [x])


@pytest.mark.parametrize("case", ["top k with ties", "pad wrap"])
@pytest.mark.slow
def test_calls_that_the_onnx_exporter_lacks(case):
    model, samples = model_for(case), ([floats(2, 4, 11)], [floats(3, 4, 14)])
    assert_agrees(model, back_in_onnx(onnxrnn.convert(model), *samples), *samples)


def test_axes_read_from_data():
    model = parse(
        "(int32[N, T] x, int64 axis, int64[2] axes) => (y)"
        "{ s = CumSum<exclusive = 1>(x, axis) y = Unsqueeze(s, axes) }"
    )
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    samples = [x, np.array(0), np.array([-3, 3])], [x, np.array(-1), np.array([2, 0])]
    assert_all_forms_agree(model, *samples, export=False)


def test_shape_read_from_data():
    model = parse("(float[N, 4, T] x, int64[3] s) => (y) { y = Reshape(x, s) }")
    samples = [[floats(2, 4, 6), np.array(shape)] for shape in ([0, -1, 2], [4, 0, 3])]
    assert_all_forms_agree(model, *samples, export=False)


@pytest.mark.parametrize(
    "nodes, message",
    [
        ("y = Unique(x)", "Unique node with output 'y': this operator is not supported"),
        ("y = ReduceL1(x, k)", "ReduceL1 node .* axis .* constants="),
        (scales(1, 1, 0.5) + 'y = Resize<antialias = 1>(x, "", s)', "antialias=1"),
        ("y, i = MaxPool<kernel_shape = [2]>(x)", "Indices"),
    ],
)
def test_refuses_what_would_be_wrong(nodes, message):
    with pytest.raises(NotImplementedError, match=message):
        onnxrnn.convert(parse(f"(float[2, 4, 6] x, int64[1] k) => (y) {{ {nodes} }}"))
