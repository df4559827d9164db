"""`freeze`, on torch.nn's layers and on converted models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxrnn
from nn.layer_pairs import (
    DEEP,
    KINDS,
    OPTION_GRID,
    describe,
    ignore_onednn,
    make_inputs,
    make_pair,
    pack,
)
from onnxrnn import _cli
from support.comparison import assert_same
from support.forms import assert_agrees, compiled, exported, floats, parse, scripted
from support.marks import HAS_TORCHSCRIPT, needs_torchscript
from support.shared_data import model_feeds, model_names, shared_path

pytestmark = ignore_onednn


def packed_layers(module):
    return [name for name, each in module.state_dict().items() if each.dtype == torch.uint8]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", OPTION_GRID, ids=describe)
def test_layers_agree_with_torch(kind, options):
    pair = make_pair(kind, dtype=torch.float32, **options)
    (x, hx), lengths = make_inputs(pair[1]), torch.tensor([2, 4, 1])
    calls = [(x,), (x, hx), (pack(pair[1], x, lengths), hx), make_inputs(pair[1], N=None)]
    for layer in pair:
        frozen = onnxrnn.freeze(layer)
        assert len(packed_layers(frozen)) == len(frozen.state_dict()) == layer.num_layers
        for arguments in calls:
            assert_same(frozen(*arguments), pair[1](*arguments))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 6, proj_size=4, dropout=0.5, batch_first=True, **DEEP)
        self.gru, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0][..., : self.gru.hidden_size])


class Packing(Tagger):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.gru(self.lstm(packed)[0])[0])[0]


def test_a_model_in_every_form():
    model, samples = Tagger(), ([floats(2, 5, 3)], [floats(3, 7, 3)])
    before, frozen = copy.deepcopy(model.state_dict()), onnxrnn.freeze(model)
    assert model.training and type(model.lstm) is nn.LSTM and model.head.weight.requires_grad
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    other = onnxrnn.freeze(Tagger())
    other.load_state_dict(frozen.state_dict())
    forms = [frozen, other, copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
    forms += [exported(frozen, *samples), compiled(frozen), onnxrnn.freeze(frozen)]
    if HAS_TORCHSCRIPT:
        forms += [scripted(frozen, *samples), torch.jit.freeze(torch.jit.script(frozen))]
    x = torch.tensor(samples[1][0])
    for form in forms:
        assert_same(form(x), model.eval()(x))


@needs_torchscript
def test_scripts_alone_and_with_packed_sequences():
    model, inputs = Packing().eval(), (torch.rand(3, 5, 3), torch.tensor([2, 5, 3]))
    assert_same(torch.jit.script(onnxrnn.freeze(model))(*inputs), model(*inputs))
    assert_same(torch.jit.script(onnxrnn.freeze(model.lstm))(inputs[0]), model.lstm(inputs[0]))


def test_computed_weights_hooks_and_shared_layers():
    layer, x = nn.GRU(3, 3), torch.rand(4, 2, 3)
    prune.l1_unstructured(layer, "weight_ih_l0", 0.5)
    parametrizations.weight_norm(layer, "weight_hh_l0")
    layer.register_forward_hook(lambda module, inputs, results: 2 * results[0])
    with torch.no_grad():
        layer.weight_ih_l0_orig.mul_(3)  # as an optimiser does, after the last call
    model = nn.Sequential(layer, layer)
    frozen = onnxrnn.freeze(model)
    assert frozen[0] is frozen[1]
    assert_same(frozen(x), model(x))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda layer: parametrize.register_parametrization(layer, "weight_hh_l0", nn.Dropout()),
        lambda layer: parametrizations.spectral_norm(layer, "weight_hh_l0"),
        lambda layer: nn.utils.spectral_norm(layer, "weight_hh_l0"),
        lambda layer: layer.compile(backend="eager"),
    ],
)
def test_the_copy_is_of_the_eval_form_and_shares_nothing(prepare):
    layer, x = nn.GRU(3, 5), torch.rand(4, 2, 3)
    prepare(layer)
    before, frozen = copy.deepcopy(layer.state_dict()), onnxrnn.freeze(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    expected = layer.eval().forward(x) if layer._compiled_call_impl else layer.eval()(x)
    layer.weight_ih_l0.data.zero_()
    assert_same(frozen(x), expected)
    assert len(packed_layers(frozen)) == len(frozen.state_dict()) == 1


def test_computed_weights_of_a_converted_module():
    text = "(float[T, N, 3] x) => (y) { y = RNN<hidden_size = 3>(x, W, R) }"
    module = onnxrnn.convert(parse(text, W=floats(1, 3, 3), R=floats(1, 3, 3)), trainable=True)
    prune.l1_unstructured(module, "W", 0.5)
    for parameter in module.parameters():
        parameter.data.mul_(0.5)
    frozen, x = onnxrnn.freeze(module), torch.rand(4, 2, 3)
    assert_same(frozen(x), module(x))
    assert len(packed_layers(frozen)) == len(frozen.state_dict()) == 1
    parametrizations.weight_norm(module, "R")
    with pytest.raises(ValueError, match="remove_parametrizations"):
        onnxrnn.freeze(module)


class SettingAWeight(Tagger):
    def forward(self, x):
        self.gru.weight_hh_l0 = nn.Parameter(torch.ones(24, 8))
        return self.gru(x)[0]


def test_a_layer_that_its_owner_looks_into_is_left_with_a_warning():
    model, x = SettingAWeight(), torch.rand(2, 4, 8)
    with pytest.warns(UserWarning, match="weight_hh_l0"):
        assert_same(onnxrnn.freeze(model)(x), model(x))


def test_a_layers_own_members_and_autocast():
    class WithHead(nn.GRU):
        def __init__(self):
            super().__init__(3, 3)
            self.head, self.layers = nn.Linear(3, 3), 1

    layer, x = WithHead(), torch.rand(4, 2, 3)
    frozen = onnxrnn.freeze(layer)
    with torch.autocast("cpu"), torch.no_grad():
        y = frozen(middle := layer.head(x))[0]
        assert frozen.head(middle).dtype == torch.float32
    assert middle.dtype == torch.bfloat16
    assert_same(y, layer(middle.float())[0])


def test_a_layer_with_a_forward_of_its_own_is_left_with_a_warning():
    class Doubling(onnxrnn.nn.GRU):
        def forward(self, x):
            return 2 * super().forward(x)[0]

    layer, x = Doubling(3, 3), torch.rand(4, 2, 3)
    with pytest.warns(UserWarning, match="did not pack the module: .* its own forward"):
        assert_same(onnxrnn.freeze(layer)(x), layer(x))


def test_refusals(tmp_path):
    model = Tagger()
    with pytest.raises(TypeError, match=r"weight_ih must be float32.*\.float\(\)"):
        onnxrnn.freeze(Tagger().double())
    with pytest.raises(ValueError, match="weights must be one of"):
        onnxrnn.freeze(nn.ReLU(), weights=torch.float64)
    with pytest.raises(RuntimeError, match=r"with weights=torch\.float32, got .* of float16"):
        onnxrnn.freeze(model).load_state_dict(
            onnxrnn.freeze(model, weights=torch.half).state_dict()
        )
    relu = onnxrnn.freeze(nn.RNN(3, 3, nonlinearity="relu"))
    with pytest.raises(RuntimeError, match="this one's sizes and attributes"):
        onnxrnn.freeze(nn.RNN(3, 3)).load_state_dict(relu.state_dict())
    with pytest.raises(AttributeError, match="weight_hh_l0 cannot be set"):
        onnxrnn.freeze(model).gru.weight_hh_l0 = torch.ones(24, 8)
    with pytest.raises(RuntimeError, match="cannot become"):
        onnxrnn.freeze(model).type(torch.float32)
    with pytest.warns(UserWarning, match="already packed"):
        onnxrnn.freeze(onnxrnn.freeze(model), weights=torch.half)
    with pytest.raises(NotImplementedError, match="before it is frozen"):
        onnxrnn.to_onnx(onnxrnn.freeze(model), (torch.rand(1, 2, 3),), tmp_path / "out.onnx")


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("name", model_names())
@pytest.mark.quick("silero_vad-False", "plc_*")
def test_real_models_hold_each_weight_once(name, trainable):
    path, arrays = shared_path("models", f"{name}.onnx"), list(model_feeds(name).values())
    module = onnxrnn.convert(path, trainable=trainable)
    frozen = onnxrnn.freeze(module)
    code = "".join(getattr(each, "code", "") for each in frozen.modules())
    assert "onnxrnn.lstm" not in code and "onnxrnn.gru" not in code and "onnxrnn.rnn" not in code
    assert packed_layers(frozen) and not packed_layers(module)
    if name != "cntk_rnn":  # whose five units fill no panel
        sizes = [sum(x.nbytes for x in (*m.parameters(), *m.buffers())) for m in (frozen, module)]
        assert sizes[0] < 1.3 * sizes[1]
    for form in (frozen, pickle.loads(pickle.dumps(frozen))):
        assert_agrees(path, form, arrays, tolerance=1e-4)
    with pytest.raises(RuntimeError, match="none of this module was loaded"):
        frozen.load_state_dict(module.state_dict(), strict=False)


LOOPED = """(float[T, N, 3] x, float[1, 3, 3] fed) => (y, z) {
    a = RNN<hidden_size = 3>(x, W, R) a1 = Squeeze(a, one)
    b = RNN<hidden_size = 3>(a1, W, R) b1 = Squeeze(b, one)
    z = RNN<hidden_size = 3>(x, fed, R)
    y = Loop<body = step(int64 i, bool c, float[T, N, 3] s) => (bool d, float[T, N, 3] t) {
        d = Identity(c) u = RNN<hidden_size = 3>(s, V, R) v = Squeeze(u, one) t = Mul(v, gain)
    }>(two, "", b1)
}"""


@pytest.mark.parametrize("trainable", [False, True])
def test_shared_fed_and_looped_weights(trainable):
    stored = {name: floats(1, 3, 3, seed=seed) for seed, name in enumerate("WRV")}
    model = parse(LOOPED, one=[1], two=2, gain=floats(3), **stored)
    frozen = onnxrnn.freeze(onnxrnn.convert(model, trainable=trainable))
    assert len(packed_layers(frozen)) == 2
    assert not {"W", "V"} & frozen.state_dict().keys()
    samples = [[floats(steps, 2, 3), floats(1, 3, 3, seed=steps)] for steps in (4, 6)]
    forms = [frozen, exported(frozen, *samples), compiled(frozen)]
    for form in forms + ([scripted(frozen, *samples)] if HAS_TORCHSCRIPT else []):
        assert_agrees(model, form, *samples)


@pytest.mark.parametrize("storage", [[], ["float16"], ["bfloat16"]], ids=str)
def test_the_command(storage, tmp_path, capsys):
    path, output = str(shared_path("models", "dtln_1.onnx")), tmp_path / "out.pt2"
    assert _cli.main(["convert", path, "-o", str(output), "--freeze", *storage]) == 0
    assert "agrees with ONNX Runtime" in capsys.readouterr().out
    assert len(packed_layers(torch.export.load(output).module())) == 3  # and the linear layer
