"""`onnxrnn.nn`'s layers as modules: their state, their weights' sources and their errors."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode

import onnxrnn
from nn.layer_pairs import (
    DEEP,
    KINDS,
    OPTION_GRID,
    assert_agree,
    ignore_onednn,
    make_inputs,
    make_pair,
    pack,
)
from support.comparison import assert_same, float_leaves

pytestmark = ignore_onednn
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_parameters_and_attributes_are_torchs(kind):
    for options in OPTION_GRID:
        ours, theirs = make_pair(kind, **options)
        assert list(ours.state_dict()) == list(theirs.state_dict())
        torch.testing.assert_close(ours.all_weights, theirs.all_weights, rtol=0, atol=0)
        assert repr(ours) == repr(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
        assert set(dir(theirs)) <= set(dir(ours))
        assert isinstance(ours, torch.nn.RNNBase)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LSTM", (5, 7, 2, False, True, 0.5, True, 3)),
        ("GRU", (5, 7, 2, False, True, 0.5, True)),
        ("RNN", (5, 7, 2, "relu", False, True, 0.5, True)),
    ],
)
def test_positional_arguments(name, arguments):
    ours, theirs = (getattr(package, name)(*arguments) for package in (onnxrnn.nn, torch.nn))
    assert (repr(ours), ours.mode) == (repr(theirs), theirs.mode)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["to-torch", "from-torch"])
def test_state_dicts_load_both_ways(kind, assign, order):
    source, target = make_pair(kind, **DEEP)[::order]
    x, _ = make_inputs(source)
    source.reset_parameters()
    assert not torch.allclose(target(x)[0], source(x)[0])
    target.load_state_dict(source.state_dict(), assign=assign)
    target.flatten_parameters()
    assert_same(target(x), source(x), torch.float64)


@each_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_on_its_own_weights(kind, clone):
    ours, theirs = make_pair(kind, **DEEP)
    x, _ = make_inputs(ours)
    ours(x)
    twin = clone(ours)
    ours.reset_parameters()
    assert type(twin) is type(ours)
    assert_agree(twin, theirs, lambda layer: layer(x))


def test_a_layer_made_on_the_meta_device():
    layer = onnxrnn.nn.GRU(5, 7, **DEEP, device="meta")
    assert layer(torch.empty(4, 3, 5, device="meta"))[0].shape == (4, 3, 14)
    _, theirs = make_pair("gru", dtype=torch.float32, **DEEP)
    layer.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    x, _ = make_inputs(layer)
    assert_same(layer(x), theirs(x))


def replace_parameter(layer, name):
    setattr(layer, name, torch.nn.Parameter(getattr(layer, name).detach() * 2))


def replace_behind_setattr(layer, name):
    layer._parameters[name] = torch.nn.Parameter(getattr(layer, name).detach() * 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("kind", ["projected", "gru"])
@pytest.mark.parametrize(
    "change",
    [
        replace_parameter,
        replace_behind_setattr,
        torch.nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
    ],
)
def test_weights_are_never_stale(kind, change):
    layers = make_pair(kind, **DEEP)
    x, _ = make_inputs(layers[0])
    for layer in layers:
        layer(x)
        change(layer, "weight_hh_l1_reverse")
    for _ in range(2):
        assert_agree(*layers, lambda layer: layer(x))
        for layer in layers:
            for parameter in layer.parameters():
                parameter.data.mul_(0.9)


@each_kind
def test_functional_call_and_its_gradient(kind):
    ours, theirs = make_pair(kind, **DEEP)
    x, _ = make_inputs(ours)
    before = ours(x)
    theirs.reset_parameters()
    weights = {name: value.detach() for name, value in theirs.named_parameters()}
    actual = torch.func.grad(lambda w: torch.func.functional_call(ours, w, x)[0].sum())(weights)
    expected = torch.autograd.grad(theirs(x)[0].sum(), list(theirs.parameters()))
    assert_same(actual, expected, torch.float64)
    assert_same(ours(x), before, torch.float64)


@each_kind
def test_one_frame_is_one_operator_on_the_parameters_themselves(kind):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(args)
            return op(*args, **kwargs or {})

    ours, _ = make_pair(kind, bidirectional=True)
    x, hx = make_inputs(ours, T=1, N=1)
    with torch.no_grad(), Recorder():
        ours(x, hx)
    assert len(calls) == 1
    expected = float_leaves([x, hx, *ours.parameters()])
    assert list(map(id, float_leaves(calls[0]))) == list(map(id, expected))


def test_hx_may_be_a_list():
    ours, theirs = make_pair("lstm")
    x, hx = make_inputs(ours)
    assert_same(ours(input=x, hx=list(hx)), theirs(x, hx), torch.float64)


@each_kind
def test_a_packed_output_keeps_the_inputs_order(kind):
    ours, _ = make_pair(kind)
    packed = pack(ours, make_inputs(ours)[0], [1, 4, 3])
    output, _ = ours(packed)
    assert isinstance(output, PackedSequence)
    torch.testing.assert_close(output[1:], packed[1:])


@each_kind
@pytest.mark.parametrize("indices", [([2, 0, 1], None), (None, [2, 0, 1]), ([2, 0, 1], [2, 0, 1])])
def test_a_packed_sequence_whose_indices_are_not_inverses(kind, indices):
    ours, theirs = make_pair(kind)
    x, hx = make_inputs(ours)
    orders = [order and torch.tensor(order) for order in indices]
    packed = PackedSequence(*pack(ours, x, [4, 3, 1])[:2], *orders)
    assert_agree(ours, theirs, lambda layer: layer(packed, hx))


def test_a_packed_sequence_under_another_default_device():
    ours, theirs = make_pair("gru")
    packed = pack(ours, make_inputs(ours)[0], [1, 4, 3])
    with torch.device("meta"):
        results = ours(packed)
    assert_same(results, theirs(packed), torch.float64)


@each_kind
def test_the_call_that_a_gpu_hands_to_torch(kind, monkeypatch):
    monkeypatch.setattr("onnxrnn.nn._stack.belongs_to_torch", lambda _: True)
    ours, theirs = make_pair(kind, **DEEP)
    x, hx = make_inputs(ours)
    for input in (x, pack(ours, x, [1, 4, 3])):
        torch.testing.assert_close(ours(input, hx), theirs(input, hx), rtol=0, atol=0)
    assert not ours(x, hx, torch.tensor([1, 1, 1]))[0][1:].any()


X, H = torch.zeros(4, 3, 5), torch.zeros(4, 3, 7)


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        ("gru", [X.numpy()], TypeError, "input must be a Tensor or a PackedSequence, got ndarray"),
        ("gru", [X[0, 0]], ValueError, r"input must be \[T, N, I\] or \[T, I\], got shape \[5\]"),
        ("gru", [X[..., :4]], RuntimeError, "input's last dimension must be input_size, 5, got 4"),
        ("gru", [X.double()], RuntimeError, "dtype of input, float64, got float32"),
        ("gru", [X, (H, H)], TypeError, "hx must be a Tensor, got tuple"),
        ("gru", [X, H[:2]], RuntimeError, r"h_0 must .* = \[4, 3, 7\], got \[2, 3, 7\]"),
        ("gru", [X, H.repeat(2, 1, 1)], RuntimeError, r"h_0 must .*got \[8, 3, 7\]"),
        ("tanh", [X, H[:, :1]], RuntimeError, r"h_0 must .*got \[4, 1, 7\]"),
        ("tanh", [X[:, 0], H], RuntimeError, r"h_0 must .* = \[4, 7\], got \[4, 3, 7\]"),
        ("tanh", [X, H.double()], RuntimeError, "h_0 must have the dtype of input"),
        ("lstm", [X, H[:2]], TypeError, r"hx must be a pair of Tensors \(h_0, c_0\), got Tensor"),
        ("lstm", [X, (H, H, H)], TypeError, r"hx must .*got \(Tensor, Tensor, Tensor\)"),
        ("lstm", [X, (H, None)], TypeError, r"hx must .*got \(Tensor, NoneType\)"),
        ("lstm", [X, (H, H[..., :6])], RuntimeError, r"c_0 must .*got \[4, 3, 6\]"),
        ("projected", [X, (H, H)], RuntimeError, r"h_0 must .*proj_size\] = \[4, 3, 3\]"),
        ("lstm", [X, None, [1, 2, 3]], TypeError, "lengths must be a Tensor, got list"),
        ("lstm", [X, None, torch.ones(3)], RuntimeError, "lengths must have dtype int32 or int64"),
        ("lstm", [X, None, torch.tensor([1, 2])], RuntimeError, r"lengths must .*got \[2\]"),
        ("lstm", [X, None, torch.tensor([1, 5, 2])], RuntimeError, r"lengths\[1\] must .*got 5"),
        (
            "gru",
            [PackedSequence(X[0], torch.tensor([2, 1])), None, torch.tensor([2, 1])],
            ValueError,
            "lengths must be None for a PackedSequence",
        ),
        ("gru", [PackedSequence(X[0], torch.tensor([2, 1])), H], RuntimeError, r"\[4, 2, 7\], got"),
        ("gru", [PackedSequence(X, torch.tensor([2, 2]))], RuntimeError, r"input.data must be \["),
        ("gru", [PackedSequence(X[0], torch.tensor([2, 2]))], ValueError, "= 4 rows, got 3"),
        ("gru", [PackedSequence(X[0], torch.tensor([1, 2]))], ValueError, "or increase"),
    ],
)
def test_a_wrong_call(kind, arguments, error, message):
    ours, _ = make_pair(kind, dtype=torch.float32, **DEEP)
    with pytest.raises(error, match=message):
        ours(*arguments)


@pytest.mark.parametrize(
    ("name", "option"),
    [("RNN", {"nonlinearity": "gelu"}), ("LSTM", {"proj_size": 7}), ("GRU", {"dropout": 2})],
)
def test_a_wrong_option(name, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        getattr(onnxrnn.nn, name)(5, 7, **option)
