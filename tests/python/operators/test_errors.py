"""Bad input raises an error that names the argument, what was expected and what came."""

import math
import re

import pytest
import torch

from support.samples import INPUTS, KINDS, make_call

each_kind = pytest.mark.parametrize("kind", KINDS)
each_input = pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in INPUTS[kind]]
)


@pytest.fixture(params=["cpu", "meta", "autograd"])
def tensors_of(request):
    """A call's tensors, for each kernel in turn: all of them share one validation."""

    def make(call):
        tensors = call.tensors(device="meta" if request.param == "meta" else "cpu")
        tensors["X"].requires_grad_(request.param == "autograd")
        return tensors

    return make


def refusal(call, tensors):
    with pytest.raises(RuntimeError) as caught:
        call.apply(tensors)
    return str(caught.value)


def assert_mentions(message, *parts):
    for part in parts:
        assert re.search(rf"(?<!\w){re.escape(str(part))}(?!\w)", message), (part, message)


@each_input
def test_wrong_rank(kind, name, tensors_of):
    call = make_call(kind)
    tensors = tensors_of(call)
    for wrong in (tensors[name][None], tensors[name][0]):
        assert_mentions(refusal(call, tensors | {name: wrong}), name, list(wrong.shape))


@each_kind
@pytest.mark.parametrize("layout", [0, 1])
def test_wrong_size_on_each_axis(kind, layout, tensors_of):
    call = make_call(kind, direction="bidirectional", layout=layout)
    tensors = tensors_of(call)
    for name in INPUTS[kind][1:]:
        right = list(tensors[name].shape)
        for axis in range(len(right)):
            wrong = [size + (position == axis) for position, size in enumerate(right)]
            message = refusal(call, tensors | {name: tensors[name].new_zeros(wrong)})
            assert_mentions(message, name)
            if (name, axis) != ("R", 2):  # that axis is what defines H
                assert_mentions(message, right, wrong)


@each_input
def test_wrong_dtype(kind, name, tensors_of):
    call = make_call(kind)
    tensors = tensors_of(call)
    expected = "int32" if name == "sequence_lens" else "float32"
    wrong = "int64" if name == "X" else "float64"
    message = refusal(call, tensors | {name: tensors[name].to(getattr(torch, wrong))})
    assert_mentions(message, name, expected, wrong)


@each_kind
@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.complex64, torch.float8_e5m2])
def test_unsupported_dtype_throughout(kind, dtype):
    call = make_call(kind, optional=[])
    tensors = {name: tensor.to(dtype) for name, tensor in call.tensors().items()}
    assert_mentions(refusal(call, tensors), "X", "float32")


@each_kind
def test_weights_on_another_device(kind):
    call = make_call(kind)
    tensors = call.tensors()
    assert_mentions(refusal(call, tensors | {"R": tensors["R"].to("meta")}), "R", "cpu", "meta")


@each_kind
def test_sparse_weights(kind):
    call = make_call(kind)
    tensors = call.tensors()
    assert "sparse" in refusal(call, tensors | {"W": tensors["W"].to_sparse()}).lower()


@each_kind
@pytest.mark.parametrize("length", [-1, 5, 2**32 + 1])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_length_outside_zero_to_t(kind, length, requires_grad):
    call = make_call(kind, T=4).with_inputs(sequence_lens=[1, length, 2])
    tensors = call.tensors()
    tensors["X"].requires_grad_(requires_grad)
    assert_mentions(refusal(call, tensors), "sequence_lens", 4, length)


@pytest.mark.parametrize(
    ("kind", "name"), [("lstm", "initial_c"), *((kind, "initial_h") for kind in KINDS)]
)
def test_a_state_of_batch_one_is_not_broadcast(kind, name, tensors_of):
    call = make_call(kind)
    tensors = tensors_of(call)
    message = refusal(call, tensors | {name: tensors[name][:, :1]})
    assert_mentions(message, name, "batch", [1, 3, 7], [1, 1, 7])


@each_kind
@pytest.mark.parametrize(
    ("attributes", "parts"),
    [
        ({"hidden_size": 8}, [7, 8]),
        ({"hidden_size": -7}, [7, -7]),
        ({"direction": "backward"}, ["reverse", "backward"]),
        ({"direction": ""}, ["forward", "''"]),
        ({"layout": 2}, [0, 1, 2]),
        ({"layout": -1}, [0, 1, -1]),
        ({"clip": 0.0}, [0]),
        ({"clip": -1.5}, [0, -1.5]),
        ({"clip": -math.inf}, ["-inf"]),
        ({"clip": math.nan}, ["nan"]),
        ({"activations": ["Swish"]}, ["Softplus", "Swish"]),
        ({"activations": ["Tanh"] * 5}, [5]),
    ],
    ids=str,
)
def test_wrong_attribute(kind, attributes, parts, tensors_of):
    call = make_call(kind)
    message = refusal(call.with_attributes(**attributes), tensors_of(call))
    assert_mentions(message, *attributes, *parts)


@pytest.mark.parametrize(("kind", "each"), [("lstm", 3), ("gru", 2), ("rnn", 1)])
def test_two_directions_need_two_sets_of_activations(kind, each, tensors_of):
    call = make_call(kind, direction="bidirectional", activations=["Tanh"] * each)
    assert_mentions(refusal(call, tensors_of(call)), "activations", 2 * each, each)


@pytest.mark.parametrize(
    ("given", "missing"),
    [("activation_alpha", "activation_beta"), ("activation_beta", "activation_alpha")],
)
def test_scaled_tanh_has_no_defaults(given, missing, tensors_of):
    call = make_call("rnn", activations=["ScaledTanh"], **{given: [1.0]})
    assert_mentions(refusal(call, tensors_of(call)), missing, "ScaledTanh")


@each_kind
def test_arguments_are_checked_even_when_there_is_nothing_to_compute(kind):
    call = make_call(kind, T=0, N=0)
    tensors = call.tensors()
    assert_mentions(refusal(call, tensors | {"W": tensors["W"][:, 1:]}), "W")


@each_kind
@pytest.mark.parametrize(
    ("activations", "error"),
    [
        ("Tanh", TypeError),
        (iter(["Relu"]), TypeError),
        ({"Relu", "Tanh"}, TypeError),
        ([b"Tanh"], TypeError),
        ([torch.tanh], TypeError),
        (["Sigmoid,Tanh"], ValueError),
        ([""], ValueError),
    ],
)
def test_the_functions_want_a_list_of_names(kind, activations, error):
    with pytest.raises(error, match="activations"):
        make_call(kind, activations=activations).run()
