"""What `to_onnx` keeps of a converted model, and the names that it is given."""

import onnx
import pytest
import torch

import onnxrnn
from support.forms import assert_agrees, floats, parse, tensors
from support.onnx_models import ort_session
from support.shared_data import shared_path

pytestmark = pytest.mark.filterwarnings("error:onnxrnn.to_onnx")

TAGGER = """(float[time, batch, 3] x, float[1, batch, 4] h)
    => (float[time, 1, batch, 4] y, float[1, ?, 4] last) { y, last = RNN<hidden_size = 4>(x, W, R, "", "", h) }"""  # noqa: E501
EXAMPLE = [floats(1, 1, 3), floats(1, 1, 4)]


def tagger(**metadata):
    model = parse(TAGGER, W=floats(1, 4, 3), R=floats(1, 4, 4))
    onnx.helper.set_model_props(model, metadata)
    model.doc_string, model.model_version = "Tags.", 7
    return model


class WithHead(torch.nn.Module):
    def __init__(self, *models):
        super().__init__()
        self.bodies = torch.nn.ModuleList(map(onnxrnn.convert, models))

    def forward(self, x, h):
        return sum(body(x, h)[0] for body in self.bodies).flatten(1), h


@pytest.fixture
def written(tmp_path):
    def write(module, arrays=EXAMPLE, *shapes, **names):
        onnxrnn.to_onnx(module, tensors(arrays), path := tmp_path / "new.onnx", *shapes, **names)
        onnx.checker.check_model(path, full_check=True)
        return onnx.load(path)

    return write


def ports(model):
    return {
        port.name: [d.dim_value or d.dim_param for d in port.type.tensor_type.shape.dim]
        for port in (*model.graph.input, *model.graph.output)
    }


def test_metadata_and_free_axes_stay(written):
    original = tagger(tokens="ä b\nc", rate="16000")
    module = onnxrnn.convert(original)
    model = written(module)
    assert ports(model) == ports(original) | {"last": [1, "batch", 4]}
    assert_agrees(model, module, [floats(5, 3, 3), floats(1, 3, 4)])
    found = ort_session(model).get_modelmeta()
    assert found.custom_metadata_map == {"tokens": "ä b\nc", "rate": "16000"}
    assert (found.description, found.version) == ("Tags.", 7)
    assert ports(written(module, EXAMPLE, ({}, {})))["x"] == [1, 1, 3]


@pytest.mark.slow
def test_a_wrapper_takes_names_and_keeps_the_metadata(written):
    names = {"input_names": ["audio", "state"], "output_names": ["scores", "same"]}
    model = written(module := WithHead(tagger(rate="8000")), **names)
    assert list(ports(model)) == ["audio", "state", "scores", "same"]
    assert [entry.value for entry in model.metadata_props] == ["8000"]
    assert_agrees(model, module, EXAMPLE)
    with pytest.warns(UserWarning, match="metadata differ"):
        assert not written(WithHead(tagger(rate="1"), tagger(rate="2"))).metadata_props


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"input_names": ["a"]}, "input_names must have a name for each of the 2 input.*got 1"),
        ({"output_names": ["a", "a"]}, "output_names must hold distinct names"),
        ({"output_names": "ab"}, "output_names must be a list of strings"),
        ({"output_names": ["x", "b"]}, r"\['x'\] for both an input and an output"),
    ],
)
def test_wrong_names(names, message, written):
    with pytest.raises((TypeError, ValueError), match=message):
        written(onnxrnn.convert(tagger()), **names)


def test_an_axis_that_cannot_stay_free_is_fixed_with_a_warning(written):
    module = onnxrnn.convert(parse("(float[N, K] x) => (y) { y = MatMul(x, W) }", W=floats(3, 2)))
    with pytest.warns(UserWarning, match=r"fixes axis 1 \('K'\) of 'x' at 3") as caught:
        assert ports(written(module, [floats(2, 3)])) == {"x": ["N", 3], "y": ["N", 2]}
    assert [each.filename for each in caught if "to_onnx" in str(each.message)] == [__file__]


@pytest.mark.slow
def test_a_free_axis_of_the_same_size_as_a_fixed_one_stays_free(written):
    module = onnxrnn.convert(
        parse("(float[N] a, float[M] b) => (y, z) { y = Squeeze(a)  z = Abs(b) }")
    )
    with pytest.warns(UserWarning, match=r"fixes axis 0 \('N'\) of 'a' at 3:"):
        assert ports(written(module, [floats(3), floats(3)]))["b"] == ["M"]


class AloneOrNot(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.size(0) == 1 else x * 2


def test_a_size_that_must_be_1_is_not_declared_free(written):
    axes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    batch, width = ports(written(AloneOrNot(), [floats(1, 1)], (axes,)))["x"]
    assert batch == 1
    assert isinstance(width, str)


def test_a_squeeze_without_axes_fixes_the_sizes_that_it_might_drop(written):
    text = "(float[N, 3, 2] x) => (y) { s = Squeeze(x)  y = Softmax<axis = 1>(s) }"
    module = onnxrnn.convert(parse(text))
    with pytest.warns(UserWarning, match=r"fixes axis 0 \('N'\) of 'x' at 1"):
        assert_agrees(written(module, [floats(1, 3, 2)]), module, [floats(1, 3, 2)])


def test_a_description_that_is_not_utf_8(written):
    model = onnx.load_from_string(tagger().SerializeToString().replace(b"Tags.", b"T\xe4gs."))
    assert written(onnxrnn.convert(model)).doc_string == "T\ufffdgs."


def test_sizes_that_might_be_broadcast_get_one_name_and_a_warning(written):
    module = onnxrnn.convert(parse("(float[N] a, float[M] b) => (y) { y = Add(a, b) }"))
    with pytest.warns(UserWarning, match=r"one size for axis 0 \('N'\) of 'a' and axis 0 \('M'\)"):
        assert ports(written(module, [floats(3), floats(3)])) == {name: ["N"] for name in "aby"}


def test_over_time_has_a_free_number_of_frames(written):
    module = onnxrnn.over_time(onnxrnn.convert(tagger()), {"h": "last"})
    with pytest.warns(UserWarning, match=r"fixes axis 1 \('time'\) of 'x' at 1, axis 2 \('batch'"):
        model = written(module, [floats(2, 1, 1, 3), EXAMPLE[1]])
    assert ports(model)["x"] == ["frames", 1, 1, 3]
    assert_agrees(model, module, [floats(7, 1, 1, 3), EXAMPLE[1]])


@pytest.mark.slow
def test_silero_vad_keeps_its_batch_free(written):
    module = onnxrnn.convert(shared_path("models", "silero_vad.onnx"), constants={"sr": 16000})
    with pytest.warns(UserWarning, match="fixes axis 1 of 'input' at 576:"):
        model = written(module, [floats(1, 576), floats(2, 1, 128)])
    assert_agrees(model, module, [floats(3, 576), floats(2, 3, 128)])
