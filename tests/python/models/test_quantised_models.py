"""Models from ONNX Runtime's dynamic quantiser."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

import onnxrnn
from onnxrnn import _cli
from support.forms import assert_agrees, expected_outputs, floats, listed, parse, tensors
from support.marks import HAS_TORCHSCRIPT
from support.shared_data import model_feeds, shared_path, zoo_entry

LSTM = """(float[T, N, 40] x, int32[N] lengths) => (y, h) { y, h = com.microsoft.DynamicQuantizeLSTM
    <hidden_size = 24, direction = "bidirectional", clip = 3.0>
    (x, W, R, B, lengths, "", "", P, W_scale, W_zero, R_scale, R_zero) }"""


def quantised(name, shape, dtype, settings):
    """Initializers, and the floats that they stand for. The extreme integers are among them."""
    rng, limits = np.random.default_rng(len(name) + shape[-2]), np.iinfo(dtype)
    integers = rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
    scale = np.asarray(rng.uniform(1, 2, settings) / 1024, np.float32)
    zero = np.asarray(limits.min + rng.integers(110, 146, settings)).astype(dtype)
    spread = (lambda x: x.reshape(2, 1, -1)) if len(shape) == 3 and settings else np.asarray
    weights = (integers.astype(np.float32) - spread(zero)) * spread(scale)
    return {name: integers, f"{name}_scale": scale, f"{name}_zero": zero}, weights


def distance(result, truth):
    return ((result - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("settings", [(2,), (2, 96)], ids=["per tensor", "per channel"])
def test_the_lstm_runs_on_the_files_own_integers(dtype, settings):
    (stored_W, W), (stored_R, R) = (
        quantised(name, (2, terms, 96), dtype, settings) for name, terms in (("W", 40), ("R", 24))
    )
    B, P = floats(2, 192), floats(2, 72)
    model = parse(LSTM, B=B, P=P, **stored_W, **stored_R)
    module, trained = onnxrnn.convert(model), onnxrnn.convert(model, trainable=True)
    assert [each.dtype for each in module.state_dict().values()] == [torch.uint8]
    assert {"W", "R", "B", "P"} == dict(trained.named_parameters()).keys()

    def truth(x, lengths):
        weights = tensors([W.swapaxes(1, 2), R.swapaxes(1, 2), B])
        return onnxrnn.lstm(
            x, *weights, lengths, P=torch.tensor(P), direction="bidirectional", clip=3.0
        )[0]

    # One step from a row of integers that spans 255 has no rounding but the file's own.
    x, lengths = torch.randint(-100, 156, (1, 3, 40)) / 128, torch.ones(3, dtype=torch.int32)
    x[..., :2] = torch.tensor([-100, 155]) / 128
    torch.testing.assert_close(module(x, lengths)[0], truth(x, lengths), rtol=0, atol=1e-5)
    x, lengths = torch.randn(30, 3, 40), torch.tensor([30, 4, 17], dtype=torch.int32)
    assert 1e-4 < distance(module(x, lengths)[0], truth(x, lengths)) < 0.01
    torch.testing.assert_close(trained(x, lengths)[0], truth(x, lengths), rtol=0, atol=1e-5)


def test_a_scale_of_the_wrong_shape_is_refused():
    stored = quantised("W", (2, 40, 96), np.int8, (2, 96))[0]
    stored |= quantised("R", (2, 24, 96), np.int8, (2,))[0] | {"W_scale": floats(2, 40)}
    with pytest.raises(ValueError, match=r"scales \[D\] or \[D, 4\*H\], got .* \[2, 40\]"):
        onnxrnn.convert(parse(LSTM, B=floats(2, 192), P=floats(2, 72), **stored))


@pytest.mark.parametrize("inputs", [8, 200], ids=["left in float", "packed"])
@pytest.mark.parametrize("settings", [(), (90,)])
@pytest.mark.parametrize(
    "text",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, W, W_scale, W_zero, B)",
        "q, s, z = DynamicQuantizeLinear(x) "
        "y = com.microsoft.MatMulIntegerToFloat(q, W, s, W_scale, z, W_zero, B)",
    ],
)
def test_fused_products(text, settings, inputs):
    stored, W = quantised("W", (inputs, 90), np.uint8, settings)
    model = parse(f"(float[N, T, {inputs}] x) => (y) {{ {text} }}", B=floats(90), **stored)
    module, x = onnxrnn.convert(model), floats(3, 5, inputs) * floats(3, 5, 1)
    truth, ours = torch.tensor(x @ W + floats(90)), module(torch.tensor(x))
    assert distance(ours, truth) < distance(expected_outputs(model, [x])[0], truth)
    assert sum(each.nbytes for each in module.state_dict().values()) < 0.3 * W.nbytes + 1500
    assert onnxrnn.verify(model, module)


@pytest.mark.parametrize(
    "text",
    [
        "y = ConvInteger<pads = [1, 0, 2, 1], strides = [2, 1], group = 2>(q, K, z, K_zero)",
        "y = com.microsoft.MatMulIntegerToFloat(q, M, one, one, z, K_zero)",
    ],
)
def test_integer_operators_alone_are_exact(text):
    rng = np.random.default_rng(0)
    K, M, q = (rng.integers(0, 256, s, np.uint8) for s in ((4, 3, 3, 3), (7, 5), (2, 6, 8, 7)))
    stored = {"K": K, "M": M, "z": np.uint8(100), "K_zero": np.uint8(3), "one": np.float32(1)}
    model = parse(f"(uint8[N, 6, H, 7] q) => (y) {{ {text} }}", **stored)
    assert_agrees(model, onnxrnn.convert(model), [q], tolerance=0)


@pytest.mark.parametrize(
    ("name", "options", "optimised"),
    [
        ("dtln_1", {}, False),
        ("dtln_1", {"weight_type": QuantType.QUInt8, "per_channel": True}, True),
        ("gtcrn", {"weight_type": QuantType.QUInt8}, False),
        ("plc_nsnetv2", {}, False),
        ("plc_nsnetv2", {"per_channel": True}, True),
    ],
)
@pytest.mark.quick("dtln_1-options1-*", "plc_nsnetv2-options3-*")
def test_shared_models_after_the_quantiser(name, options, optimised, tmp_path):
    original, path = shared_path("models", f"{name}.onnx"), tmp_path / "model.onnx"
    quantize_dynamic(onnx.load(original), path, **options)
    if optimised:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(path, settings)
        path = tmp_path / "optimised.onnx"
    arrays, module = list(model_feeds(name).values()), onnxrnn.convert(path)
    report = onnxrnn.verify(path, module, arrays)
    assert report and "float model on the dequantised weights" in str(report)
    assert sum(x.nbytes for x in module.state_dict().values()) < 1.15 * path.stat().st_size
    truths, theirs = expected_outputs(original, arrays), expected_outputs(path, arrays)
    for form in (pickle.loads(pickle.dumps(module)), onnxrnn.freeze(module)):
        for ours, other, truth in zip(listed(form(*tensors(arrays))), theirs, truths, strict=True):
            assert distance(ours, truth) < 1.25 * distance(other, truth)
    assert not onnxrnn.verify(path, lambda *x: [1.1 * y for y in listed(module(*x))], arrays)


@pytest.mark.parametrize("name", ["pyannote_seg3_q8", "rawi_v2_q8"])
@pytest.mark.slow
def test_the_zoos_models(name, tmp_path, capsys):
    path, runs = zoo_entry(name)
    inputs = tensors(runs[1].values())
    assert _cli.main(["inspect", str(path)]) == 0
    assert "with int8 weights" in capsys.readouterr().out
    for output in [tmp_path / "out.pt2"] + [tmp_path / "out.pt"] * HAS_TORCHSCRIPT:
        assert _cli.main(["convert", str(path), "-o", str(output)]) == 0
        assert "The model is quantised" in capsys.readouterr().out
    (each,) = onnxrnn.verify(path, onnxrnn.load(output), inputs).comparisons
    assert each.error < each.their_error

    trained = onnxrnn.convert(path, trainable=True)
    assert sum(x.numel() for x in trained.parameters()) > 0.9 * path.stat().st_size
    trained(*inputs).square().mean().backward()
    assert all(x.grad.any() for x in trained.parameters() if x.dim() > 1)


def test_training_says_what_stays_quantised():
    text = "(float[N, 4] x) => (y) { w = DequantizeLinear(W, W_scale, W_zero) y = MatMul(x, w) }"
    with pytest.warns(UserWarning, match=r"\['W'\] are not trained"):
        onnxrnn.convert(parse(text, **quantised("W", (4, 3), np.int8, ())[0]), trainable=True)


def test_verify_is_strict_on_shared_weights_in_a_subgraph_and_on_labels():
    product = "com.microsoft.DynamicQuantizeMatMul"
    text = f"""(float[N, 200] x) => (y, labels) {{ y = If(yes) <
        then_branch = a() => (float[N, 200] p) {{ p = {product}(x, W, W_scale, W_zero) }},
        else_branch = b() => (float[N, 200] q) {{ q = Identity(x) }}>
        z = {product}(y, W, W_scale, W_zero) labels = ArgMax<axis = 1>(z) }}"""
    model = parse(text, yes=True, **quantised("W", (200, 200), np.int8, ())[0])
    module, x = onnxrnn.convert(model), [floats(60, 200)]
    assert onnxrnn.verify(model, module, x)
    assert not onnxrnn.verify(model, lambda x: (1.03 * module(x)[0], module(x)[1]), x)
    assert not onnxrnn.verify(model, lambda x: (module(x)[0], module(x)[1] + 1), x)


def test_verify_allows_a_static_model_its_ties_and_no_more():
    text = """(float[N] x) => (y) <float s = {0.01}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"""
    model, x = parse(text), floats(20000)
    x[:3] = 0.005 + np.float32([0.1, 0.5, -0.3])

    def rounded(x):
        return (x / 0.01).round() * 0.01

    def one_far_off(x):
        return rounded(x).index_fill(0, torch.tensor([9]), 1.2)

    def right(x):
        return rounded(x * (1 + 1e-6))

    report = onnxrnn.verify(model, right, [x])
    assert report and "near ties" in str(report)
    for wrong in (
        torch.clone,
        one_far_off,
        lambda x: rounded(1.002 * x),
        lambda x: right(x) + 3e-4,
    ):
        assert not onnxrnn.verify(model, wrong, [x])
