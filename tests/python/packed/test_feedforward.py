"""The convolutions and linear layers that `freeze` packs."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import onnxrnn
from onnxrnn._packed import PackedFeedforward
from support.comparison import assert_same
from support.forms import assert_agrees, compiled, exported, floats, parse, scripted, tensors
from support.marks import HAS_TORCHSCRIPT


def is_packed(module):
    return isinstance(module, PackedFeedforward)


def in_float64(layer, x):
    return copy.deepcopy(layer).double().eval()(x.double())


def shuffled(x, order):
    """The same values with other strides."""
    return x.permute(order).contiguous().permute(np.argsort(order).tolist())


@settings(max_examples=150)
@given(st.data(), st.integers(1, 2), st.booleans(), st.sampled_from([1, 1, 2, 19, 83]))
def test_convolutions_agree_with_torch(data, rank, transposed, groups):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    channels = [groups * data.draw(st.integers(1, 1 if groups > 2 else 20)) for _ in range(2)]
    options = {"stride": per_axis(1, 3), "dilation": per_axis(1, 3), "padding": per_axis(0, 3)}
    if transposed:
        options["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in options["stride"]]
    torch.manual_seed(0)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(*channels, per_axis(1, 4), groups=groups, bias=data.draw(st.booleans()), **options)
    batch = data.draw(st.sampled_from([(), (0,), (1,), (3,)]))
    x = torch.randn(*batch, channels[0], *per_axis(1, 24))
    x = shuffled(x, data.draw(st.permutations(range(x.dim()))))
    frozen = onnxrnn.freeze(layer)
    assert is_packed(frozen)
    try:
        expected = in_float64(layer, x)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="must have a size of at least"):
            frozen(x)
        return
    assume(0 not in expected.shape[-rank:])
    assert frozen(x).is_contiguous()
    assert_same(frozen(x), expected)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(3, 40, 1), (50, 70, 1), (7, 100, 3)])
def test_an_image_of_many_blocks(inputs, outputs, size, threads, set_threads):
    set_threads(threads)
    layer, x = nn.Conv2d(inputs, outputs, size), torch.randn(2, inputs, 41, 53)
    text = f"(float[2, {inputs}, 41, 53] x) => (y) {{ y = Conv(x, W, B) }}"
    model = parse(text, W=layer.weight.detach().numpy(), B=layer.bias.detach().numpy())
    for module in (layer, onnxrnn.convert(model)):  # whose result has its channels last
        assert_same(onnxrnn.freeze(module)(x), in_float64(layer, x))


@given(st.data(), st.lists(st.integers(0, 4), max_size=5), st.integers(1, 70), st.integers(1, 40))
def test_linear_layers_agree_with_torch(data, leading, inputs, outputs):
    torch.manual_seed(0)
    layer, x = nn.Linear(inputs, outputs), torch.randn(*leading, inputs)
    frozen = onnxrnn.freeze(layer)
    for each in (shuffled(x, data.draw(st.permutations(range(x.dim())))), x[..., :1].expand_as(x)):
        assert_same(frozen(each), in_float64(layer, each))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "packs"),
    [
        (lambda: nn.Conv2d(4, 8, (2, 4), padding="same"), True),
        (lambda: parametrizations.weight_norm(nn.Conv2d(4, 8, 2)), True),
        (lambda: nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), False),
        (lambda: nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last), False),
        (lambda: nn.ConvTranspose2d(4, 1, 32, stride=16), False),  # panels of mostly padding
        (lambda: nn.Conv3d(2, 3, 1), False),
    ],
)
def test_which_layers_are_packed(make, packs):
    layer, x = make(), torch.randn(2, 4, 5, 6)
    frozen = onnxrnn.freeze(layer)
    assert is_packed(frozen) == packs
    assert_same(frozen(x), in_float64(layer, x))


@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16])
def test_only_large_linear_layers_take_the_storage_type(weights):
    model, x = nn.Sequential(nn.Linear(8, 128), nn.Linear(128, 256)), torch.randn(3, 8)
    frozen = onnxrnn.freeze(model, weights=weights)
    assert frozen[1].packed.nbytes < 0.55 * model[1].weight.nbytes
    model[1].weight.data = model[1].weight.data.to(weights).float()
    assert_same(frozen(x), in_float64(model, x))


class LookingInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied, self.hooked = nn.ModuleList([nn.Linear(8, 8)]), nn.Linear(8, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rest = nn.Sequential(nn.Linear(8, 8))
        self.hooked.register_forward_hook(lambda layer, _, y: y + layer.bias)

    def forward(self, x):
        return self.tied[0](x) @ self.tied[0].weight


def test_a_layer_whose_weights_are_used_stays():
    model, x = LookingInside().eval(), torch.randn(2, 3, 8)
    frozen = onnxrnn.freeze(model)
    assert [name for name, each in frozen.named_modules() if is_packed(each)] == ["rest.0"]
    for part in ("", "hooked", "attention"):
        assert_same(frozen.get_submodule(part)(x), model.get_submodule(part)(x))
    assert frozen.rest[0].out_features == 8
    assert next(frozen.rest.parameters()).dtype == torch.float32


class AskingTheClass(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x.mT).mT if isinstance(layer, nn.Conv1d) else layer(x)
        return x


def through_its_weight(layer, x):
    return x @ layer.weight


class WithHelpers(nn.Module):
    def __init__(self):
        super().__init__()
        self.helped, self.asked, self.set_up = (nn.Linear(8, 8) for _ in range(3))
        self.reset()

    def reset(self):
        self.set_up.bias.data.zero_()

    def zeros(self):
        return self.asked.weight.new_zeros(8)

    def forward(self, x):
        return through_its_weight(self.helped, x)


def test_loops_helpers_and_other_methods_keep_their_layers():
    x = torch.randn(2, 8, 8)
    for model in (AskingTheClass(nn.Conv1d(8, 8, 1), nn.Linear(8, 8)), WithHelpers()):
        assert_same((frozen := onnxrnn.freeze(model))(x), model(x))
    assert frozen.zeros().shape == (8,) and is_packed(frozen.set_up)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.linear(self.layer(x), self.layer.weight.t()),
        lambda self, x: (w := self.layer.weight.clone(), w.mul_(2), F.linear(x, w))[-1],
        lambda self, x: (self.total.add_(x.t() @ x), torch.matmul(x, self.total))[-1],
    ],
    ids=["tied", "scaled in place", "updated"],
)
def test_a_users_fx_graph(forward):
    model, x = type("Traced", (nn.Module,), {"forward": forward})(), torch.randn(3, 8)
    model.layer, model.total = nn.Linear(8, 8), nn.Parameter(torch.eye(8), requires_grad=False)
    frozen = onnxrnn.freeze(torch.fx.symbolic_trace(model))
    assert_same(frozen(x), model(x))


def test_nan_spoils_only_its_windows():
    layer, x = nn.Conv1d(6, 6, 3, padding=1, groups=2), torch.randn(2, 6, 9)
    x[1, 4, 0] = torch.nan
    spoiled = torch.zeros(2, 6, 9, dtype=torch.bool)
    spoiled[1, 3:, :2] = True
    assert torch.equal(onnxrnn.freeze(layer)(x).isnan(), spoiled)


def test_refusals():
    conv, linear = onnxrnn.freeze(nn.Conv1d(3, 4, 2)), onnxrnn.freeze(nn.Linear(3, 4))
    run, x = torch.ops.onnxrnn._packed_feedforward, torch.rand(1, 3, 5)
    recurrent = onnxrnn.prepack("rnn", torch.rand(1, 2, 3), torch.rand(1, 2, 2)).packed
    damaged = conv.packed.clone()
    damaged[-70] ^= 1
    for call, message in [
        (lambda: conv(x.mT), r"shape \[batch, 3, length\], got \[1, 5, 3\]"),
        (lambda: conv(x[None]), r"shape \[batch, 3, length\]"),
        (lambda: linear(x), r"shape \[\.\.\., 3\], got"),
        (lambda: linear(torch.tensor(1.0)), "X must have shape"),
        (lambda: conv(x.double()), "dtype float32, .* got float64"),
        (lambda: conv(x.to_sparse()), "dense tensors on the CPU"),
        (lambda: conv(x.clone().requires_grad_()), "no gradients"),
        (lambda: run(x, linear.packed, conv.form), "must be of a layer of form"),
        (lambda: run(x, recurrent, conv.form), "must be of a convolution"),
        (lambda: run(x, conv.packed[:-4], conv.form), "truncated"),
        (lambda: run(x, damaged, conv.form), "checksum"),
        (lambda: run(x.to("meta"), conv.packed, [1, 2]), "form must be the 16 numbers"),
        (lambda: conv.load_state_dict(linear.state_dict()), "this one's sizes"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    torch.library.opcheck(run.default, (x, conv.packed, conv.form))


STORED = {
    "W": floats(6, 4, 2, 3), "T": floats(4, 3, 2, 3), "M": floats(7, 6), "B": floats(6),
    "each": floats(6, 1, 1), "wide": floats(5), "deep": floats(1, 1, 1, 1, 1),
    "variance": floats(6, seed=1) + 2, "low": np.float32(-0.2), "high": np.float32(0.3),
    "pads": np.array([0, 0, 2, 0, 0, 0, 0, 1]), "halves": np.array([3, 3]),
}  # fmt: skip
CONV = "c = Conv(x, W, B) "
# A graph, and the ATen calls that must be left beside the packed layer.
GRAPHS = [
    *(
        (f"{CONV} y = {name}(c)", "")
        for name in ("Relu", "Sigmoid", "Tanh", "HardSwish", "HardSigmoid", "Elu<alpha = 0.4>")
    ),
    (CONV + "y = LeakyRelu<alpha = 0.3>(c)", ""),
    (CONV + "y = PRelu(c, each)", ""),
    (CONV + "y = Clip(c, low, high)", ""),
    (CONV + "y = Clip(c, high, low)", ""),
    (CONV + "s = Sigmoid(c) y = Mul(s, c)", ""),
    (CONV + "s = Sigmoid(c) p = Mul(s, c) y = Add(p, s)", "sigmoid mul add"),
    (CONV + "a, b = Split<axis = 1>(c, halves) s = Sigmoid(b) y = Mul(a, s)", ""),
    (CONV + "a, b = Split<axis = 1>(c, halves) s = Sigmoid(a) y = Mul(b, s)", "split sigmoid mul"),
    (CONV + "m = Mul(each, c) a = Add(m, low) y = Relu(a)", ""),
    (CONV + "r = Relu(c) y = Mul(r, each)", "mul"),
    (CONV + "r = Relu(c) y = Add(r, c)", "relu add"),
    (CONV + "y = Mul(c, c)", "mul"),
    (CONV + "y = Add(c, wide)", "add"),
    (CONV + "y = Add(c, deep)", "add"),
    ("p = Pad(x, pads) y = Conv<pads = [0, 1, 1, 0], strides = [2, 1]>(p, W)", ""),
    ("p = Pad(x, pads, high) y = Conv(p, W)", "constant_pad_nd"),
    (
        "c = ConvTranspose<group = 2, strides = [1, 2], output_padding = [0, 1]>(x, T) "
        "n = BatchNormalization(c, B, B, B, variance) y = Tanh(n)",
        "",
    ),
    ("m = MatMul(x, M) a = Add(B, m) y = Relu(a)", ""),
    ("m = MatMul(x, M) a, b = Split<axis = -1>(m, halves) s = Sigmoid(b) y = Mul(a, s)", ""),
]


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(("text", "left"), GRAPHS)
def test_a_layer_absorbs_its_neighbours(text, left, trainable):
    model = parse(f"(float[N, 4, H, 7] x) => (y) {{ {text} }}", **STORED)
    frozen = onnxrnn.freeze(onnxrnn.convert(model, trainable=trainable))
    calls = [node.target.__name__ for node in frozen.graph.nodes if node.op == "call_function"]
    plumbing = ("check_input", "getitem", "copy_any")
    assert [name for name in calls if name not in plumbing] == left.split()
    assert sum(map(is_packed, frozen.modules())) == 1
    assert_agrees(model, frozen, [floats(2, 4, 5, 7)])
    assert frozen(torch.rand(2, 4, 5, 7)).is_contiguous()


def test_a_converted_graph_in_every_form():
    text = """(float[N, 4, H, 7] x, float[6, 6, 1, 1] fed) => (y) {
        a = Conv<strides = [2, 1], pads = [1, 1, 0, 1]>(x, W) b = Conv<strides = [2, 1], pads = [1, 1, 0, 1]>(x, W)
        r = Relu(a) s = Relu(b) c = Add(r, s) d = Conv(c, fed) y = MatMul(d, M) }"""  # noqa: E501
    model = parse(text, **STORED)
    frozen = onnxrnn.freeze(onnxrnn.convert(model))
    assert sum(map(is_packed, frozen.modules())) == 2
    samples = [[floats(n, 4, h, 7), floats(6, 6, 1, 1)] for n, h in ((2, 5), (3, 8), (1, 3))]
    forms = [pickle.loads(pickle.dumps(frozen)), exported(frozen, *samples), compiled(frozen)]
    for form in forms + ([scripted(frozen, *samples)] if HAS_TORCHSCRIPT else []):
        assert_agrees(model, form, *samples)
    assert_same(onnxrnn.freeze(frozen)(*tensors(samples[0])), frozen(*tensors(samples[0])))


def test_the_stride_of_an_axis_of_one_does_not_count():
    layer, x = nn.Sequential(nn.Linear(20, 20)), torch.rand(1, 1, 2, 16, 20).movedim(2, 0)
    assert x.is_contiguous()
    assert_same(onnxrnn.freeze(layer)(x), layer(x))
