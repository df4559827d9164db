"""An exported file computes what the module does, at every size that the model takes."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxrnn
from support.exporting import run_exported
from support.forms import assert_agrees, expected_outputs, exported, floats, parse
from support.marks import needs_torchscript, skip_if_export_restricts_pooling
from support.shared_data import shared_path


def through_onnx(module, example, folder, dynamic_shapes=None):
    onnxrnn.to_onnx(module, example, folder / "out.onnx", dynamic_shapes)
    return lambda *inputs: run_exported(onnx.load(folder / "out.onnx"), inputs)[0]


def through_torchscript(module, example, folder, dynamic_shapes=None):
    return onnxrnn.to_torchscript(module, example, dynamic_shapes)


each_saver = pytest.mark.parametrize(
    "save", [through_onnx, pytest.param(through_torchscript, marks=needs_torchscript)]
)


class Calling(nn.Module):
    """Runs `function(self, *inputs)`, with a GRU, a buffer and some attributes to use."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gru = function, onnxrnn.nn.GRU(4, 4)
        self.register_buffer("buffer", torch.zeros(1, 1, 4))
        self.tensor, self.lazy, self.count, self.history = torch.zeros(1, 1, 4), None, 0, []
        self.holder = SimpleNamespace(state=None)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@each_saver
def test_one_tensor_as_two_examples_and_as_a_buffer(save, tmp_path):
    module = Calling(lambda self, a, b: a + 2 * b + 4 * self.buffer)
    saved = save(module, (module.buffer, module.buffer), tmp_path)
    assert saved(torch.ones(1, 1, 4), torch.full((1, 1, 4), 10.0)).unique().tolist() == [21]


def in_buffer(self, x):
    y = x + self.buffer  # the example is all zeros, so two runs give the same
    self.buffer.copy_(x)
    return y


def in_attribute(self, x):
    y, self.tensor = self.gru(x, self.tensor)
    return y


def made_on_first_call(self, x):
    y, self.lazy = self.gru(x, self.lazy)
    return y


def from_first_input(self, x):
    if self.lazy is None:
        self.lazy = x
    return x - self.lazy


def in_plain_object(self, x):
    y, self.holder.state = self.gru(x, self.holder.state)
    return y


def in_list(self, x):
    self.history.append(x)
    return sum(self.history)


def in_number(self, x):
    self.count += 1
    return x + self.count


@each_saver
@pytest.mark.parametrize(
    "function",
    [
        in_buffer,
        in_attribute,
        made_on_first_call,
        from_first_input,
        in_plain_object,
        in_list,
        in_number,
    ],
)
def test_kept_state_is_carried_or_refused(save, function, tmp_path):
    module, example = Calling(function), (torch.zeros(1, 1, 4),)
    if (save, function) == (through_torchscript, in_buffer):
        saved = save(module, example, tmp_path)
        assert [saved(torch.ones(1, 1, 4)).max() for _ in range(2)] == [1, 2]
        return
    with pytest.raises(RuntimeError, match=r"keeps state in .*as an argument"):
        save(module, example, tmp_path)
    assert (module.lazy, module.count, module.history) == (None, 0, [])
    assert not module.tensor.any()


@each_saver
def test_what_is_only_noted_is_no_state(save, tmp_path):
    def noting(self, x):
        self.count += 1
        self.buffer.copy_(x)
        self.tensor = x + torch.zeros_like(self.tensor)
        return self.buffer + self.tensor

    module = Calling(noting)
    saved = save(module, (torch.ones(1, 1, 4),), tmp_path)
    assert not module.buffer.any()
    assert saved(torch.full((1, 1, 4), 3.0)).unique().tolist() == [6]


@needs_torchscript
@pytest.mark.parametrize(
    "first", [nn.Tanh, lambda: onnxrnn.convert(parse("(float[N, 4] x) => (y) { y = Tanh(x) }"))]
)
def test_scripting_leaves_the_buffers_alone(first):
    model, x = nn.Sequential(first(), nn.BatchNorm1d(4)), torch.rand(3, 4)
    script = onnxrnn.to_torchscript(model, (x,))
    assert (model[1].num_batches_tracked, model[1].running_mean.any()) == (0, False)
    torch.testing.assert_close(script(x), model(x))


@each_saver
def test_arithmetic_on_negative_sizes(save, tmp_path):
    def sizes(self, x):
        n = x.size(0) - 10
        return torch.stack([x.new_full([], k) for k in (n // 4, n % 4, -(-n // 3), 7 // (n - 20))])

    module = Calling(sizes)
    saved = save(module, (torch.ones(15),), tmp_path, (({0: Dim.DYNAMIC},),))
    for x in map(torch.ones, (3, 5, 10, 17)):
        assert saved(x).tolist() == module(x).tolist()


@pytest.mark.slow
def test_named_axes_need_no_bounds(tmp_path):
    path = shared_path("models", "ppocr_en_rec.onnx")
    axes = ({0: Dim("n"), 3: Dim("w")},)
    saved = through_onnx(onnxrnn.convert(path), (torch.rand(3, 3, 32, 100),), tmp_path, axes)
    assert_agrees(path, saved, [floats(1, 3, 32, 61)], [floats(2, 3, 32, 4)], tolerance=1e-4)
    dims = onnx.load(tmp_path / "out.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param for dim in dims] == ["n", "", "", "w"]


def test_two_named_axes_are_not_merged(tmp_path):
    module = onnxrnn.convert(parse("(float[A] a, float[B] b) => (y) { y = Add(a, b) }"))
    with pytest.raises(Exception, match="must always be equal"):
        through_onnx(
            module, (torch.ones(3), torch.ones(3)), tmp_path, ({0: Dim("a")}, {0: Dim("b")})
        )


STORED = {"k": floats(4, 4, 3), "w": floats(4, 5), "W": floats(2, 8, 4), "R": floats(2, 8, 2)}
STORED |= {"zero": [0], "two": [2], "four": [4], "last": [-1], "rows": [-1, 4], "keep": [0, 0, -1]}
TIME_FIRST = "t = Transpose<perm = [2, 0, 1]>"


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, zero, four, two)",
        "a = Slice(x, two, last, two) b = Relu(a) y = Concat<axis = 2>(b, x)",
        'y = Conv<strides = [2], auto_pad = "SAME_UPPER">(x, k)',
        "y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1, pads = [1, 1]>(x)",
        f"{TIME_FIRST}(x) y = Reshape(t, rows)",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, x)",
        f"""c = Conv<strides = [2], pads = [1, 1]>(x, k) {TIME_FIRST}(c)
        h = LSTM<hidden_size = 2, direction = "bidirectional">(t, W, R)
        u = Transpose<perm = [0, 2, 1, 3]>(h) v = Reshape(u, keep) y = MatMul(v, w)""",
    ],
    ids=lambda nodes: nodes[:24],
)
@pytest.mark.quick("y = MaxPool*")
def test_a_program_takes_every_size(nodes):
    if "MaxPool" in nodes:
        skip_if_export_restricts_pooling()
    model = parse(f"(float[N, 4, T] x) => (y) {{ {nodes} }}", **STORED)
    module = torch.nn.Sequential(onnxrnn.convert(model))
    for root in (module, module[0]):
        program = exported(root, [floats(3, 4, 13)], [floats(2, 4, 7)])
        for x in (floats(n, 4, t) for n in (1, 2) for t in (1, 2, 3, 4, 5, 16)):
            np.testing.assert_allclose(
                program(torch.tensor(x)), expected_outputs(model, [x])[0], atol=1e-5
            )


@pytest.mark.slow
def test_randomness_that_cannot_be_repeated_is_not_taken_for_state(tmp_path):
    class Dropping(torch.nn.Module):
        def forward(self, x):
            return torch.native_dropout(x, 0.5, True)[0]

    with pytest.warns(UserWarning, match="the module is random"):
        onnxrnn.to_onnx(Dropping(), (torch.ones(200),), tmp_path / "out.onnx")
