"""A packed layer of torch.nn stands in for the original, or says that it cannot."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import onnxrnn
from onnxrnn._packed import storage_type_of
from onnxrnn._packed.feedforward import Feedforward
from support.comparison import assert_same
from support.forms import compiled, expected_outputs, floats, parse
from support.marks import needs_torchscript


class Named(nn.LSTM):
    pass


LAYERS = {
    "lstm": lambda: nn.LSTM(8, 6, 2, bidirectional=True, proj_size=3),
    "subclass": lambda: Named(8, 6),
    "accelerated subclass": lambda: onnxrnn.accelerate(Named(8, 6)),
    "our gru": lambda: onnxrnn.nn.GRU(8, 6, bias=False),
    "rnn": lambda: nn.RNN(8, 6, nonlinearity="relu"),
    "lstm cell": lambda: nn.LSTMCell(8, 6),
    "our gru cell": lambda: onnxrnn.nn.GRUCell(8, 6),
    "rnn cell": lambda: nn.RNNCell(8, 6, bias=False),
    "linear": lambda: nn.Linear(8, 6),
    "convolution": lambda: nn.Conv1d(8, 6, 2, padding="same", dilation=3, bias=False),
    "transposed": lambda: nn.ConvTranspose1d(8, 6, 3, 2, output_padding=1),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*(oneDNN|padding='same')")
X = torch.linspace(-1, 1, 64).view(8, 8)


@each_layer
def test_it_passes_the_class_tests_that_the_original_passed(kind):
    layer = LAYERS[kind]()
    frozen = onnxrnn.freeze(layer)
    for each in (frozen, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert isinstance(each, type(layer))
        assert type(each).__name__ == type(layer).__name__
        assert any(map(storage_type_of, each.state_dict().values()))
        assert_same(each.cpu()(X), layer(X))


@each_layer
def test_the_originals_state_dict_takes_effect(kind):
    frozen, other = onnxrnn.freeze(nn.Sequential(LAYERS[kind]())), nn.Sequential(LAYERS[kind]())
    frozen.load_state_dict(state := other.state_dict())
    assert_same(frozen(X), other(X))
    if len(state) > 1:
        with pytest.raises(RuntimeError, match="all the weights of a packed layer or none"):
            frozen.load_state_dict(dict([*state.items()][1:]), strict=False)
    with pytest.raises(RuntimeError):
        frozen.load_state_dict({key: torch.cat([x, x]) for key, x in state.items()})
    assert_same(frozen(X), other(X))


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, prune.identity])
def test_a_state_dict_with_computed_weights_is_refused(wrap):
    layer = wrap(nn.Linear(8, 6, bias=False), "weight")
    with pytest.raises(RuntimeError, match="Load it into the original module"):
        onnxrnn.freeze(layer).load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.parametrize(("kind", "name"), [("convolution", "bias"), ("rnn cell", "bias_ih")])
def test_an_absent_bias_cannot_be_supplied(kind, name):
    frozen, bias = onnxrnn.freeze(LAYERS[kind]()), nn.Parameter(torch.ones(6))
    with pytest.raises(AttributeError, match=f"{name} cannot be set"):
        torch.func.functional_call(frozen, {name: bias}, (X,))
    with pytest.raises(KeyError, match="already exists"):
        frozen.register_parameter(name, bias)
    assert getattr(frozen, name) is None


@needs_torchscript
@pytest.mark.filterwarnings("error:cannot copy")
def test_a_part_of_a_frozen_model_can_be_saved():
    layer = LAYERS["convolution"]()
    part = onnxrnn.freeze(nn.Sequential(layer))[0]
    assert_same(onnxrnn.to_torchscript(part, (X,))(X), layer(X))


@each_layer
def test_no_use_of_a_weight_goes_unnoticed(kind):
    layer = LAYERS[kind]()
    frozen = onnxrnn.freeze(nn.Sequential(layer))[0]
    for name, weight in layer.named_parameters():
        with pytest.raises(RuntimeError, match=f"{name} cannot be read"):
            hasattr(frozen, name)
        with pytest.raises(AttributeError, match=f"{name} cannot be set"):
            setattr(frozen, name, weight)
    with pytest.raises(RuntimeError, match="cannot be initialised"):
        frozen.reset_parameters()
    with pytest.raises(RuntimeError, match="cannot be listed"):
        list(frozen.parameters())
    assert next(frozen.parameters()).dtype == torch.float32


@pytest.mark.parametrize("kind", ["subclass", "linear"])
def test_a_part_of_a_frozen_model_is_a_module_like_any_other(kind):
    layer = LAYERS[kind]()
    part = onnxrnn.freeze(nn.Sequential(layer))[0].requires_grad_(False)
    part.zero_grad()
    for form in (onnxrnn.freeze(part), compiled(part), torch.export.export(part, (X,)).module()):
        assert_same(form(X), layer(X))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("convolution", "dilation", (1,)),
        ("convolution", "padding_mode", "reflect"),
        ("convolution", "bias", nn.Parameter(torch.ones(6))),
        ("transposed", "output_padding", (0,)),
        ("lstm", "num_layers", 1),
        ("lstm", "_flat_weights", []),
        ("rnn", "mode", "RNN_TANH"),
        ("rnn cell", "nonlinearity", "relu"),
    ],
)
def test_a_setting_that_was_packed_cannot_change(kind, name, value):
    with pytest.raises(AttributeError, match=f"{name} cannot be set"):
        setattr(onnxrnn.freeze(LAYERS[kind]()), name, value)


def test_the_other_settings_take_effect():
    layer, results = nn.GRU(8, 6, 2), []
    for each in (onnxrnn.freeze(layer), layer):
        each.batch_first, each.dropout = True, 0.5
        torch.manual_seed(0)
        results.append(each.train()(X.view(2, 4, 8)))
    assert_same(*results)


def test_a_window_that_was_changed_before_freezing():
    layer, x = nn.Conv2d(4, 4, 3, stride=2, padding=1), torch.randn(1, 4, 8, 8)
    layer.stride, layer.dilation, layer.padding = (1, 1), (2, 2), (2, 3)
    assert_same(onnxrnn.freeze(layer)(x), layer(x))


def scaled_product(scale, seed=0):
    text = "(float[2, 256] x) => (y) { p = MatMul(x, W) y = Mul(p, scale) }"
    model = parse(text, W=floats(256, 128, seed=seed) / 16, scale=torch.tensor(scale).numpy())
    return model, onnxrnn.freeze(onnxrnn.convert(model), weights=torch.float16)


@pytest.mark.parametrize(
    ("scale", "storage"), [(0.125, torch.float16), (2**-15, torch.float32), (1e-9, torch.float32)]
)
def test_a_folded_scale_keeps_float16s_error(scale, storage):
    (model, frozen), x = scaled_product(scale), floats(2, 256)
    (expected,) = expected_outputs(model, [x])
    assert (frozen(torch.tensor(x)) - expected).norm() < 5e-4 * expected.norm()
    assert [*map(storage_type_of, frozen.state_dict().values())] == [storage]


def test_a_state_dict_may_have_made_the_other_choice():
    (_, narrow), (_, wide), x = scaled_product(0.5), scaled_product(1e-6, 1), torch.rand(2, 256)
    states = [copy.deepcopy(each.state_dict()) for each in (wide, narrow)]
    for state, expected in zip(states, [wide(x), narrow(x)], strict=True):
        narrow.load_state_dict(state)
        assert torch.equal(narrow(x), expected)


@pytest.mark.parametrize("storage", [torch.float32, torch.int8])
def test_a_fixed_length_changes_nothing_for_a_convolution(storage):
    text = """(float[1, 64, T] x) => (y) {
        c = Conv<pads = [1, 1]>(x, K) s = Mul(c, gain) y = Relu(s) }"""
    model, x = parse(text, K=floats(96, 64, 3) / 8, gain=floats(96, 1)), floats(1, 64, 4)
    free, fixed = (
        onnxrnn.freeze(onnxrnn.convert(model, input_shapes=shapes), weights=storage)
        for shapes in (None, {"x": x.shape})
    )
    assert len(fixed.graph.nodes) == len(free.graph.nodes)
    assert_same(fixed(torch.tensor(x)), expected_outputs(model, [x])[0])


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 8), nn.Sequential(nn.Linear(8, 8))
        self.kind = nn.Linear


class ExactLinear(Parts):
    def forward(self, x):
        return [each(x).relu() for each in self.head if type(each) == nn.Linear]  # noqa: E721


class ExactLSTM(Parts):
    def forward(self, x):
        return self.rnn(x)[1][0 if self.rnn.__class__ is nn.LSTM else 1]


class FirstOfLinear(Parts):
    def forward(self, x):
        return [next(each.parameters()) @ x for each in self.head if isinstance(each, nn.Linear)]


class NamedParameters(Parts):
    def forward(self, x):
        return x * sum(each.norm() for _, each in self.rnn.named_parameters())


class ParametersOfContainer(Parts):
    def forward(self, x):
        return x * sum(each.norm() for each in self.head.parameters())


class Harmless(Parts):
    def forward(self, x):
        x = x[0] if type(x) is tuple else x.type(next(self.parameters()).dtype)
        assert x.device.type == "cpu", type(self).__name__
        assert isinstance(self.rnn, nn.LSTM), "no LSTM"
        assert x.dim() == 2, f"got a {type(x)}"
        return self.head(self.rnn(x)[0])


@pytest.mark.parametrize(
    ("asker", "packed"),
    [
        (ExactLinear, 1),
        (ExactLSTM, 1),
        (FirstOfLinear, 1),
        (NamedParameters, 1),
        (ParametersOfContainer, 1),
        (Harmless, 2),
    ],
)
def test_a_layer_that_the_model_asks_about_stays(asker, packed, recwarn):
    model = asker()
    frozen = onnxrnn.freeze(model)
    assert len(recwarn) == (asker in (ExactLSTM, NamedParameters))
    assert sum(key.endswith("packed") for key in frozen.state_dict()) == packed
    assert_same(frozen(X), model(X))


class UnknownType(Parts):
    def forward(self, x):
        return type(self.head[0]) is self.kind


class OwnParameters(Parts):
    def forward(self, x):
        return sum(each.norm() for each in self.parameters())


@pytest.mark.parametrize("asker", [UnknownType, OwnParameters])
def test_a_question_that_may_be_about_a_layer_gets_a_warning(asker):
    with pytest.warns(UserWarning, match=f"{asker.__name__}.forward seems to .* Compare"):
        onnxrnn.freeze(asker())


@pytest.mark.filterwarnings("ignore:.*a name that a packed layer needs")
@pytest.mark.parametrize(
    ("kind", "name"),
    [("linear", "form"), ("linear", "empty"), ("lstm cell", "packed"), ("rnn", "packed_layers")],
)
def test_a_layers_own_attribute_is_not_overwritten(kind, name):
    setattr(layer := LAYERS[kind](), name, "own")
    frozen = onnxrnn.freeze(layer)
    assert getattr(frozen, name) == "own"
    assert_same(frozen(X), layer(X))


@pytest.mark.parametrize("keys", [["0.weight"], ["1.weight"], ["1.weight", "0.weight"]])
def test_loading_a_tied_weight_sets_all_its_uses(keys):
    model = nn.Sequential(nn.Embedding(6, 8), nn.Linear(8, 6, bias=False))
    model[1].weight = model[0].weight
    frozen = copy.deepcopy(pickle.loads(pickle.dumps(onnxrnn.freeze(model))))
    state = {key: torch.randn(6, 8) for key in keys}
    for each in (model, frozen):
        each.load_state_dict(state, strict=False)
    frozen.load_state_dict(frozen.state_dict())
    assert "1.packed" in frozen.state_dict()
    assert_same(frozen(torch.arange(6)), model(torch.arange(6)))


def test_an_old_state_dict_in_which_two_short_convolutions_were_one_layer():
    text = """(float[1, 80, 4] x) => (y) {
        a = Conv<pads = [1, 1]>(x, K) b = Relu(a)
        c = Conv<pads = [1, 1], strides = [2]>(b, K) y = MatMul(c, W) }"""
    K, W, x = floats(80, 80, 3) / 16, floats(2, 16), floats(1, 80, 4)
    frozen = onnxrnn.freeze(onnxrnn.convert(parse(text, K=2 * K, W=2 * W)))
    old = {
        f"_packed_{number}.packed": Feedforward.read(weight).pack(torch.float32, False).packed
        for number, weight in enumerate([torch.tensor(K).flatten(1), torch.tensor(W).t()])
    }
    frozen.load_state_dict(old)
    frozen.load_state_dict(frozen.state_dict())
    assert_same(frozen(torch.tensor(x)), expected_outputs(parse(text, K=K, W=W), [x])[0])
