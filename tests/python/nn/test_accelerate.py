"""What `onnxrnn.accelerate` swaps, what it keeps, and what it leaves alone."""

import copy
import pickle
import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.backends import cudnn
from torch.nn.utils import parametrizations, parametrize, prune

import onnxrnn
from nn.layer_pairs import DEEP, KINDS, assert_agree, ignore_onednn, make_inputs, make_pair
from support.comparison import assert_same
from support.forms import compiled
from support.marks import needs_torchscript

pytestmark = [ignore_onednn, pytest.mark.filterwarnings("error:onnxrnn.accelerate")]
X = torch.linspace(-2, 2, 60).view(4, 3, 5)


class Model(torch.nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_is_the_model(kind):
    ours, layer = make_pair(kind, **DEEP)
    original = copy.deepcopy(layer)
    assert onnxrnn.accelerate(layer) is layer
    assert type(layer) is type(ours)
    x, hx = make_inputs(layer)
    assert_agree(pickle.loads(pickle.dumps(layer)), original, lambda module: module(x, hx))


def test_nested_shared_and_tied_layers_train_on_under_their_optimiser():
    shared, tied = torch.nn.GRU(5, 5), torch.nn.GRU(5, 5)
    tied.weight_hh_l0 = shared.weight_hh_l0
    model = Model(shared, torch.nn.LSTM(5, 5), tied, torch.nn.RNN(5, 5), shared)
    original = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, original)]
    identities = [id(item) for item in (*model.modules(), *model.parameters())]
    for _ in range(3):
        for module, optimiser in zip((model, original), optimisers, strict=True):
            optimiser.zero_grad()
            module(X).square().sum().backward()
            optimiser.step()
        onnxrnn.accelerate(torch.nn.Sequential(model))
    assert [type(layer) for layer in model.layers] == [
        getattr(onnxrnn.nn, name) for name in ("GRU", "LSTM", "GRU", "RNN", "GRU")
    ]
    assert [id(item) for item in (*model.modules(), *model.parameters())] == identities
    assert_same(model.state_dict(), original.state_dict())


def test_flags_hooks_and_attributes_stay():
    model = Model(torch.nn.LSTM(5, 5), torch.nn.GRU(5, 5).eval())
    layer, events = model.layers[0], []
    layer.note = "mine"
    layer.bias_hh_l0.requires_grad_(False)
    layer.register_forward_pre_hook(lambda *_: events.append("before"))
    after = layer.register_forward_hook(lambda *_: events.append("after"))
    layer.weight_hh_l0.register_hook(lambda _: events.append("gradient"))
    onnxrnn.accelerate(model)(X).sum().backward()
    after.remove()
    model(X)
    assert events == ["before", "after", "gradient", "before"]
    assert [layer.training for layer in model.layers] == [True, False]
    assert (model.layers[0].note, layer.bias_hh_l0.grad) == ("mine", None)


@pytest.mark.parametrize(
    ("apply", "remove"),
    [
        (parametrizations.weight_norm, parametrize.remove_parametrizations),
        (lambda layer, name: prune.l1_unstructured(layer, name, 0.5), prune.remove),
    ],
)
def test_computed_weights_go_on_working(apply, remove):
    layer, original = (apply(make_pair("lstm")[1], "weight_hh_l0") for _ in range(2))
    assert isinstance(onnxrnn.accelerate(layer), onnxrnn.nn.LSTM)
    assert_agree(layer, original, lambda module: module(X.double()))
    remove(layer, "weight_hh_l0")
    assert type(layer) is onnxrnn.nn.LSTM
    assert_same(layer(X.double()), original(X.double()), torch.float64)


class Small(torch.nn.GRU):
    """Five wide."""

    def __init__(self):
        super().__init__(5, 5)


def test_a_subclass_that_only_constructs_keeps_its_class_in_every_copy():
    original = Small()
    layer = onnxrnn.accelerate(copy.deepcopy(original))
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, Small) and isinstance(each, onnxrnn.nn.GRU)
        assert_same(each(X, lengths=torch.tensor([4, 4, 4])), original(X))
        assert type(onnxrnn.restore(copy.deepcopy(each))) is Small
    assert type(layer)().hidden_size == 5


class OwnForward(torch.nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)


class OwnInitialisation(torch.nn.GRU):
    def reset_parameters(self):
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, 0.1)


class Tagged(torch.nn.Parameter):
    pass


def with_replaced_forward():
    layer = torch.nn.LSTM(5, 5)
    layer.forward = lambda x: (x, None)
    return layer


def with_a_tensor_subclass():
    layer = torch.nn.RNN(5, 5)
    layer.bias_ih_l0 = Tagged(torch.zeros(5))
    return layer


def quantized():
    return torch.ao.quantization.quantize_dynamic(Model(torch.nn.LSTM(5, 5))).layers[0]


@pytest.mark.filterwarnings("ignore:.*(torch.jit|quantiz.*deprecated)")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: OwnForward(5, 5), "its class OwnForward has its own forward"),
        (lambda: OwnInitialisation(5, 5), "has its own reset_parameters"),
        (lambda: parametrizations.weight_norm(OwnForward(5, 5), "weight_hh_l0"), "own forward"),
        (with_replaced_forward, "its forward has been replaced"),
        (with_a_tensor_subclass, "its bias_ih_l0 is a Tagged"),
        (lambda: torch.nn.RNN(5, 5, dtype=torch.complex64), "dtype torch.complex64"),
        (lambda: torch.nn.RNNBase("GRU", 5, 5), "RNNBase is not an LSTM, GRU or RNN"),
        (quantized, "it is quantized"),
        pytest.param(
            lambda: torch.jit.script(torch.nn.GRU(5, 5)), "TorchScript", marks=needs_torchscript
        ),
        pytest.param(
            lambda: torch.jit.trace(torch.nn.GRU(5, 5), X), "TorchScript", marks=needs_torchscript
        ),
    ],
)
def test_what_is_left_alone(make, reason):
    model = Model(make(), torch.nn.GRU(5, 5))
    before = type(model.layers[0])
    with pytest.warns(UserWarning, match=f"left 'layers.0' as it is: .*{reason}") as caught:
        onnxrnn.accelerate(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert [type(layer) for layer in model.layers] == [before, onnxrnn.nn.GRU]


class AsksForTheClass(Model):
    @torch.no_grad()
    def forward(self, x):
        return [self.last_h(layer, x) for layer in self.layers]

    def last_h(self, layer, x):
        final = layer(x)[1]
        return final[0][-1] if isinstance(layer, torch.nn.LSTM) else final[-1]


class MatchesTheClass(Model):
    forward = AsksForTheClass.forward

    @classmethod
    def last_h(cls, layer, x):
        match layer:
            case torch.nn.LSTM():
                return layer(x)[1][0][-1]
        return layer(x)[1][-1]


@pytest.mark.parametrize("asker", [AsksForTheClass, MatchesTheClass])
def test_a_model_that_tests_for_the_class_gets_the_same_answer(asker):
    model = asker(torch.nn.LSTM(5, 5), torch.nn.GRU(5, 5))
    expected = model(X)
    assert_same(onnxrnn.accelerate(model)(X), expected)
    assert [type(layer) for layer in model.layers] == [onnxrnn.nn.LSTM, onnxrnn.nn.GRU]


def test_it_compiles_into_one_graph_in_any_thread():
    model, results = AsksForTheClass(torch.nn.LSTM(5, 5), Small()), []
    expected = model(X)
    whole = compiled(onnxrnn.accelerate(model))
    other = threading.Thread(target=lambda: results.append(whole(X)))
    other.start()
    other.join()
    assert_same(results, [expected])


def test_weights_put_into_torchs_own_list_take_effect_as_they_do_there():
    layers = make_pair("gru", **DEEP)
    for layer in layers:
        layer._flat_weights[1] = torch.zeros_like(layer.weight_hh_l0)
    assert_same(*(layer(X.double()) for layer in layers), torch.float64)
    for layer in layers:  # which makes torch list the weights anew
        layer._parameters["weight_ih_l1"] = torch.nn.Parameter(2 * layer.weight_ih_l1.detach())
    assert_same(*(layer(X.double()) for layer in layers), torch.float64)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch raises without oneDNN")
def test_a_stack_that_was_cut_to_its_first_layer():
    layer = torch.nn.LSTM(5, 4, 2, bidirectional=True)
    layer.num_layers = 1
    expected = layer(X)
    assert_same(onnxrnn.accelerate(layer)(X), expected)


def test_vmap_on_a_gpu_does_not_take_torchs_call():
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad(), cudnn.flags(enabled=False):
        assert torch.vmap(onnxrnn.nn.GRU(2, 3))(torch.empty(4, 5, 1, 2))[0].shape == (4, 5, 1, 3)


def test_a_model_without_recurrent_layers_gets_a_warning():
    with pytest.warns(UserWarning, match="changed nothing: this Linear holds no LSTM"):
        onnxrnn.accelerate(torch.nn.Linear(2, 2))


def test_something_else_than_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        onnxrnn.accelerate({})


class AsksForTheType(Model):
    def forward(self, x):
        return [layer(x)[0] for layer in self.layers if type(layer) is torch.nn.LSTM]


class AsksForSomeType(Model):
    def forward(self, x, kind):
        return [layer(x)[0] for layer in self.layers if type(layer) is kind]


def test_a_test_for_the_exact_type_keeps_its_layer_or_gets_a_warning():
    model = AsksForTheType(torch.nn.LSTM(5, 5), torch.nn.GRU(5, 5))
    expected = model(X)
    with pytest.warns(UserWarning, match="left 'layers.0' as it is: .* an exact type"):
        assert_same(onnxrnn.accelerate(model)(X), expected)
    assert [type(layer) for layer in model.layers] == [torch.nn.LSTM, onnxrnn.nn.GRU]
    with pytest.warns(UserWarning, match="an exact type, .* Compare the results"):
        onnxrnn.accelerate(AsksForSomeType(torch.nn.LSTM(5, 5)))


def test_torchs_own_layers_still_break_the_graph():
    model, graphs = Model(onnxrnn.nn.GRU(5, 5), torch.nn.LSTM(5, 5)), []

    def both(x):
        return model.layers[1](model.layers[0](x)[0])[0]

    assert_same(torch.compile(both, backend=lambda g, _: graphs.append(g.code) or g)(X), model(X))
    assert "nn_gru" in graphs[0] and "lstm" not in "".join(graphs)


def test_a_parametrized_layer_can_be_copied_after_a_step():
    layer = onnxrnn.accelerate(parametrizations.weight_norm(torch.nn.GRU(5, 5), "weight_hh_l0"))
    layer(X)[0].sum().backward()
    twin = copy.deepcopy(layer)
    twin.zero_grad()
    twin(X)[0].sum().backward()
    assert_same(*([x.grad for x in each.parameters()] for each in (twin, layer)))


@pytest.mark.parametrize("change", [onnxrnn.accelerate, onnxrnn.freeze])
def test_a_local_subclass_is_kept_by_copies_and_left_out_of_a_pickle(change):
    class Local(torch.nn.GRU):
        pass

    expected = (original := Local(5, 5))(X)
    layer = change(original)
    assert isinstance(copy.copy(layer), Local) and isinstance(copy.deepcopy(layer), Local)
    with pytest.warns(UserWarning, match="Local is local, so its layer is saved as a GRU"):
        assert_same(pickle.loads(pickle.dumps(layer))(X), expected)
