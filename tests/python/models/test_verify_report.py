"""`verify` must notice each way in which a module can differ."""

import copy
import sys

import numpy as np
import onnx
import pytest
import torch

import onnxrnn
from support.forms import floats, parse, scripted
from support.marks import needs_torchscript
from support.shared_data import model_names, shared_path

MODEL = parse(
    "(float[T, N, 3] x, float gain) => (y, h)"
    "{ s = Mul(x, gain) y, h = GRU<hidden_size = 2>(s, W, R) }",
    W=floats(1, 6, 3),
    R=floats(1, 6, 2),
)
AMPLIFIER = {"one": np.float32(1), "gain": np.float32([1e4, 1])}


@pytest.fixture(scope="module")
def module():
    return onnxrnn.convert(MODEL)


@pytest.mark.parametrize("name", model_names())
@pytest.mark.quick("dtln_1", "silero_vad", "ppocr_en_rec")
def test_finds_inputs_for_real_models(name):
    path = shared_path("models", f"{name}.onnx")
    report = onnxrnn.verify(path, onnxrnn.convert(path))
    assert report, report


def test_reports_each_output_at_two_sizes_of_each_axis(module):
    report = onnxrnn.verify(MODEL, module)
    assert report
    assert {each.output for each in report.comparisons} == {"y", "h"}
    for axis in (0, 1):
        assert len({each.input_shapes["x"][axis] for each in report.comparisons}) == 2
    assert "agrees" in str(report)
    assert "h: error " in str(report)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda y, h: (y, h + 1e-3), "h: error 1.0e-03, over 0.0001"),
        (lambda y, h: (y * torch.nan, h), "y: error inf"),
        (lambda y, h: (y[:16], h), "y: expected shape [19, "),
        (lambda y, h: (y, h.long()), "h: expected torch.float32, got torch.int64"),
        (lambda y, h: y, "expected 2 outputs, got 1"),
        (lambda y, h: 1 / 0, "the module failed: ZeroDivisionError"),
    ],
)
def test_notices_a_difference(module, spoil, message):
    report = onnxrnn.verify(MODEL, lambda *inputs: spoil(*module(*inputs)))
    assert not report
    assert message in str(report)


def test_allows_for_rounding_only_where_the_model_amplifies_it():
    model = parse("(float[2] x) => (y) { d = Sub(x, one) y = Mul(d, gain) }", **AMPLIFIER)
    module, inputs = onnxrnn.convert(model), [torch.ones(2)]

    def verify(*offsets):
        return onnxrnn.verify(model, lambda x: module(x) + torch.tensor(offsets), inputs)

    assert verify(3e-4, 0)
    assert "error 3.0e-04, over 0.0001 only where rounding" in str(verify(3e-4, 0))
    assert not verify(0, 3e-4)
    assert not verify(2e-3, 0)


def test_given_inputs(module):
    x = floats(4, 2, 3)
    for inputs in ((torch.tensor(x), torch.tensor(2.0)), {"gain": 2, "x": x}):
        report = onnxrnn.verify(MODEL, module, inputs)
        assert report
        assert [each.input_shapes["x"] for each in report.comparisons] == [x.shape] * 2
    with pytest.raises(ValueError, match=r"one value for each of \['x', 'gain'\], got 1"):
        onnxrnn.verify(MODEL, module, [x])
    with pytest.raises(ValueError, match=r"inputs\['x'\] must have shape"):
        onnxrnn.verify(MODEL, module, [x[0], 1])


def test_module_remembers_constants_and_shapes():
    module = onnxrnn.convert(MODEL, constants={"gain": 3}, input_shapes={"x": (4, "batch", 3)})
    assert onnxrnn.verify(MODEL, copy.deepcopy(module).double())
    assert onnxrnn.verify(MODEL, module, {"x": floats(4, 1, 3), "gain": 3})
    assert not onnxrnn.verify(MODEL, module, constants={"gain": 2})
    program = torch.export.export(module, (torch.zeros(4, 2, 3),))
    assert onnxrnn.verify(MODEL, program, [floats(4, 2, 3)], constants={"gain": 3})


@needs_torchscript
def test_saved_torchscript_remembers_too():
    module = onnxrnn.convert(MODEL, constants={"gain": 3})
    assert onnxrnn.verify(MODEL, scripted(module, [floats(4, 2, 3)]))


def test_axes_that_must_be_equal_or_cannot_vary():
    text = "(float[?] a, float[?] b, float[K] c) => (y, z) { y = Sub(a, b) z = Reshape(c, s) }"
    model = parse(text, s=[4, 4])
    report = onnxrnn.verify(model, onnxrnn.convert(model))
    assert report
    assert len({each.input_shapes["a"] for each in report.comparisons}) == 2
    assert report.notes == ["Found only one size that runs for axis K."]


def test_tries_the_value_that_an_input_is_compared_with():
    text = (
        "(float[2] x, int64 mode) => (y) { c = Equal(mode, special) n = Neg(x) y = Where(c, n, x) }"
    )
    assert not onnxrnn.verify(parse(text, special=77), lambda x, mode: x)


def test_a_model_that_runs_only_with_that_value():
    text = """(float[N, 6] x, int64 mode) => (y) {
        c = Equal(mode, special) sizes = Where(c, fitting, unfit) y = Reshape(x, sizes) }"""
    model = parse(text, special=77, fitting=[0, 2, 3], unfit=[0, 2, 4])
    report = onnxrnn.verify(model, lambda x, mode: x.unflatten(1, (2, 3)))
    assert report and len({each.input_shapes["x"] for each in report.comparisons}) == 2


def test_only_verify_needs_onnx_runtime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"onnxrnn\[verify\]"):
        onnxrnn.verify(MODEL, onnxrnn.convert(MODEL))


def test_a_crash_of_onnx_runtime_is_an_error(module):
    with pytest.raises(ValueError, match="ONNX Runtime cannot run the model: it crashed"):
        onnxrnn.verify(MODEL, module, [floats(4, 0, 3), 1])


def test_a_float16_copy_of_a_real_model():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    original = onnx.load(shared_path("models", "ppocr_en_rec.onnx"))
    model = convert_float_to_float16(original, keep_io_types=True)
    assert onnxrnn.verify(model, onnxrnn.convert(model), [abs(floats(1, 3, 32, 32))])


def test_int8_products_are_compared_without_saturation():
    text = "(float[N, 64] x) => (y) { q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w) }"
    model = parse(text, w=np.full((64, 2), 127, np.int8))
    module, x = onnxrnn.convert(model), torch.ones(1, 64)
    assert module(x).tolist() == [[64 * 255 * 127] * 2]
    assert onnxrnn.verify(model, module, [x])


def test_does_not_judge_at_the_smallest_size():
    text = "(float[1, 1, T] x) => (y) { c = Conv(x, K) y = InstanceNormalization(c, s, s) }"
    model = parse(text, K=5 * floats(60, 1, 16), s=1 + floats(60) / 4)
    report = onnxrnn.verify(model, onnxrnn.convert(model))
    assert report
    assert min(each.input_shapes["x"][2] for each in report.comparisons) >= 32


@pytest.mark.parametrize("outputs", ["y", "y, x"])
def test_sequence_outputs(outputs):
    model = parse(f"(float[N] x) => ({outputs}) {{ n = Neg(x) y = SequenceConstruct(x, n) }}")
    assert onnxrnn.verify(model, onnxrnn.convert(model))
    assert not onnxrnn.verify(model, lambda x: [x, x] if outputs == "y" else ([x, x], x))


def test_random_outputs_are_judged_by_shape_type_and_finiteness():
    model = parse("(float[N] x) => (y, z) { r = RandomNormalLike(x) y = Add(x, r) z = Neg(x) }")
    report = onnxrnn.verify(model, onnxrnn.convert(model))
    assert report
    assert "y: random" in str(report)
    for wrong in (lambda x: (x, x), lambda x: (x[1:], -x), lambda x: (x / 0, -x)):
        assert not onnxrnn.verify(model, wrong, [torch.ones(4)])
    assert not onnxrnn.verify(model, lambda x: (x + 50, -x), [torch.ones(40)])


def test_float16_loosens_only_the_outputs_that_follow_from_it():
    nodes = "h = Cast<to = 10>(x) y = Cast<to = 1>(h) z = Neg(x)"
    model, x = parse(f"(float[N] x) => (y, z) {{ {nodes} }}"), torch.rand(4)
    assert onnxrnn.verify(model, lambda x: (x + 1e-3, -x), [x])
    assert not onnxrnn.verify(model, lambda x: (x, 1e-3 - x), [x])


def test_large_integers_must_be_equal():
    model, x = parse("(int64[N] x) => (y) { y = Identity(x) }"), torch.tensor([2**60])
    assert onnxrnn.verify(model, lambda x: x, [x])
    assert not onnxrnn.verify(model, lambda x: x + 1, [x])


def test_a_chaotic_output_may_differ_as_much_as_onnx_runtime_does():
    model = parse("(float[N] x) => (y) { t = Mul(x, k) y = Sin(t) }", k=np.float32(1e8))
    x = torch.linspace(1, 2, 500)
    assert "says little" in str(
        onnxrnn.verify(model, lambda x: (x.double() * 1e8).sin().float(), [x])
    )
    assert not onnxrnn.verify(model, lambda x: x + 9, [x])


@pytest.mark.slow
def test_files_that_to_onnx_wrote(tmp_path):
    fixed, path = onnxrnn.convert(MODEL, constants={"gain": 3}), tmp_path / "out.onnx"
    onnxrnn.to_onnx(fixed, (torch.ones(4, 2, 3),), path)
    assert onnxrnn.verify(path, fixed)
    layer = onnxrnn.nn.LSTM(3, 2, num_layers=2, dropout=0.5)
    nested = torch.rand(4, 1, 3), (torch.rand(2, 1, 2), torch.rand(2, 1, 2))
    onnxrnn.to_onnx(layer, nested, path)
    assert onnxrnn.verify(path, layer, nested)
    assert layer.training
