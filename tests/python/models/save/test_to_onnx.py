"""Real models from ONNX to PyTorch and back, and what `to_onnx` does around the translation."""

import numpy as np
import onnx
import pytest
import torch
from torch.export import Dim

import onnxrnn
from support.exporting import recurrent_nodes, run_exported
from support.forms import expected_outputs
from support.onnx_models import run_ort
from support.shared_data import (
    REPOSITORY,
    load_case,
    model_feeds,
    model_names,
    shared_path,
    to_torch,
)

# For each input with dynamic axes: the axes, and a shape other than the example's.
FREE = Dim.DYNAMIC
OTHER_SIZES = {
    "cntk_rnn": [({0: FREE}, (11, 1, 2))],
    "plc_nsnetv2": [({0: FREE}, (11, 1, 805))],
    "ppocr_en_rec": [({0: FREE, 3: FREE}, (3, 3, 32, 173))],
    "silero_vad": [({0: FREE}, (5, 576)), ({1: FREE}, (2, 5, 128))],
}


def round_trip(name, path, constants=None, **options):
    """The original's path, the exported model, and feeds unlike those it was exported with."""
    source, example = shared_path("models", f"{name}.onnx"), model_feeds(name)
    feeds, dynamic = model_feeds(name, seed=1), dict.fromkeys(example)
    for key, (axes, shape) in zip(example, OTHER_SIZES.get(name, ()), strict=False):
        feeds[key] = np.random.default_rng(2).uniform(0, 0.5, shape).astype(np.float32)
        dynamic[key] = axes
    kept = [key for key in example if key not in (constants or {})]
    onnxrnn.to_onnx(
        onnxrnn.convert(source, constants=constants, **options),
        tuple(to_torch(example[key]) for key in kept),
        path,
        tuple(dynamic[key] for key in kept),
    )
    onnx.checker.check_model(path, full_check=True)
    return source, onnx.load(path), feeds


def assert_agrees(source, model, feeds):
    inputs = [to_torch(feeds[value.name]) for value in model.graph.input]
    for output, expected in zip(run_exported(model, inputs), run_ort(source, feeds), strict=True):
        np.testing.assert_allclose(output.numpy(), expected, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize("name", model_names())
@pytest.mark.quick("dtln_1")
def test_model_goes_back_to_onnx(name, tmp_path):
    options = {}
    if name == "silero_vad":
        options = {"constants": {"sr": 16000}, "input_shapes": {"input": ("batch", 576)}}
    source, model, feeds = round_trip(name, tmp_path / "model.onnx", **options)
    assert_agrees(source, model, feeds)
    names = [[value.name for value in each.graph.output] for each in (model, onnx.load(source))]
    assert names[0] == names[1]
    nodes = recurrent_nodes(model.graph)
    assert len(nodes) == (1 if options else len(recurrent_nodes(onnx.load(source).graph)))
    stored = {tensor.name for tensor in model.graph.initializer}
    assert all(set(node.input[1:3]) <= stored for node in nodes)


@pytest.mark.slow
def test_a_trainable_model_goes_back_with_its_weights_folded(tmp_path):
    source, model, feeds = round_trip("plc_nsnetv2", tmp_path / "model.onnx", trainable=True)
    assert_agrees(source, model, feeds)
    assert model.ByteSize() < 1.05 * source.stat().st_size


def test_an_if_on_data_keeps_both_branches(tmp_path):
    source, inputs, _ = load_case("lstm_inside_if")
    onnxrnn.to_onnx(onnxrnn.convert(source), tuple(map(to_torch, inputs)), tmp_path / "if.onnx")
    model = onnx.load(tmp_path / "if.onnx")
    assert len(recurrent_nodes(model.graph)) == 2
    feeds = dict(zip((value.name for value in source.graph.input), inputs, strict=True))
    other = {k: x if x.dtype.kind == "f" else np.array(x == 0, x.dtype) for k, x in feeds.items()}
    assert not np.allclose(run_ort(source, feeds)[0], run_ort(source, other)[0])
    assert_agrees(source, model, feeds)
    assert_agrees(source, model, other)


def small_layer():
    return onnxrnn.nn.GRU(3, 4, num_layers=2, dropout=0.5), torch.randn(5, 1, 3)


def test_the_file_has_named_axes_and_no_dropout_or_source_paths(tmp_path):
    (layer, x), path = small_layer(), tmp_path / "layer.onnx"
    onnxrnn.to_onnx(layer, (x,), str(path), ({0: Dim("time"), 1: Dim("batch")},))
    assert layer.training
    assert list(tmp_path.iterdir()) == [path]
    assert str(REPOSITORY).encode() not in path.read_bytes()
    model = onnx.load(path)
    for value in (model.graph.input[0], model.graph.output[0]):
        assert [dim.dim_param for dim in value.type.tensor_type.shape.dim] == ["time", "batch", ""]
    x = torch.randn(2, 6, 3)
    torch.testing.assert_close(run_exported(model, [x]), list(layer.eval()(x)))


def test_an_axis_that_cannot_be_dynamic_is_an_error(tmp_path):
    layer, x = small_layer()
    with pytest.raises(RuntimeError, match="features"):
        onnxrnn.to_onnx(layer, (x,), tmp_path / "layer.onnx", ({2: Dim("features")},))


def test_a_packed_sequence_is_refused_with_the_remedy(tmp_path):
    layer, x = small_layer()

    class Packing(torch.nn.Sequential):
        def forward(self, x, lengths):
            return self[0](torch.nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    with pytest.raises(RuntimeError, match=r"PackedSequence cannot be exported.*lengths="):
        onnxrnn.to_onnx(Packing(layer), (x, torch.tensor([4])), tmp_path / "layer.onnx")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(self, destination, **options):
        destination.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", fill_the_disk)
    (layer, x), path = small_layer(), tmp_path / "layer.onnx"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="No space"):
        onnxrnn.to_onnx(layer, (x,), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_bad_arguments_are_named(tmp_path):
    (layer, x), path = small_layer(), tmp_path / "layer.onnx"
    for arguments, error, message in [
        ((print, (x,), path), TypeError, "module must be a torch.nn.Module"),
        ((layer, {"input": x}, path), TypeError, "example_inputs must be a tuple, got dict"),
        ((layer, (x,), None), TypeError, "path must be a str or a Path, got NoneType"),
        ((layer, (x,), tmp_path), IsADirectoryError, "path must name a file"),
        ((layer, (x,), path / "inner.onnx"), FileNotFoundError, "existing folder"),
    ]:
        with pytest.raises(error, match=message):
            onnxrnn.to_onnx(*arguments)


class Backwards(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4)
        self.unused = torch.nn.GRU(3, 4)
        self.unused.forward = abs  # so `accelerate` would warn

    def forward(self, x):
        y = self.gru(x)[0]
        return y.gather(0, torch.arange(x.size(0) - 1, -1, -1)[:, None, None].expand_as(y))


@pytest.mark.filterwarnings("error:onnxrnn")
def test_torchs_own_layer_keeps_a_size_free(tmp_path):
    model, x, path = Backwards(), torch.rand(9, 2, 3), tmp_path / "model.onnx"
    onnxrnn.to_onnx(model, (x[:5],), path, ({0: Dim("T")},))
    assert type(model.gru) is torch.nn.GRU
    (y,) = expected_outputs(onnx.load(path), [x.numpy()])
    torch.testing.assert_close(y, model(x))
