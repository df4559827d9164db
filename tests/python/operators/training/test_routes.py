"""The routes that other devices take, run on the CPU: ATen's layers, and the portable loop."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import onnxrnn
from support.cases import each_case, each_ragged, each_trainable, from_call, make_case, route
from support.gradients import assert_near, gradients, operators_run_by, seed_for
from support.samples import DIRECTIONS, DTYPES, assert_matches, make_call
from support.strategies import calls

ATEN_LAYERS = {
    "aten::lstm": ("lstm", {}),
    "aten::gru": ("gru", {"linear_before_reset": True}),
    "aten::rnn_tanh": ("rnn", {}),
    "aten::rnn_relu": ("rnn", {"activations": ["Relu", "Relu"]}),
}
READS_VALUES_ON_THE_HOST = {
    f"aten::{name}"
    for name in ("item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select")
}


def assert_gradients_are_the_numpy_models(call, found, step=1e-6):
    """Compare each gradient, along one direction, with the NumPy model's central difference."""
    rng = np.random.default_rng(0)

    def loss(name, change):
        outputs = call.with_inputs(**{name: call.inputs[name] + change}).expected()
        return sum((y * seed_for(torch.tensor(y)).numpy()).sum() for y in outputs)

    for name, gradient in found.items():
        along = rng.standard_normal(gradient.shape)
        expected = (loss(name, step * along) - loss(name, -step * along)) / (2 * step)
        assert (gradient.numpy() * along).sum() == pytest.approx(expected, 1e-6, 1e-6), name


@settings(max_examples=100)
@given(calls(steps=5, batch=4, sizes=st.sampled_from([1, 2, 3, 7])), st.sampled_from(DTYPES))
def test_the_portable_route_against_numpy(call, dtype):
    assume(call.is_well_conditioned(dtype) and call.is_well_conditioned())
    with route("portable"):
        call.check(dtype)
        assert_gradients_are_the_numpy_models(call, gradients(from_call(call), torch.float64))


@pytest.mark.parametrize("layer", ATEN_LAYERS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("optional", "lengths"),
    [([], None), (["B", "initial_h"], None), (["B", "initial_h", "initial_c"], [2, 0, 3])],
    ids=["bare", "biased", "ragged"],
)
def test_the_aten_route_against_numpy(layer, direction, layout, optional, lengths):
    kind, attributes = ATEN_LAYERS[layer]
    call = make_call(kind, optional=optional, direction=direction, layout=layout, **attributes)
    call = call.with_inputs(sequence_lens=lengths)
    with route("aten"):
        for dtype in DTYPES:
            call.check(dtype)
        call.with_attributes(return_sequences=False).check()
        found = gradients(from_call(call), torch.float64)
        assert_near(gradients(from_call(call)), found)
    assert_gradients_are_the_numpy_models(call, found)


@pytest.mark.parametrize("layer", ATEN_LAYERS)
def test_a_device_sends_to_aten_what_it_can_express(layer):
    kind, attributes = ATEN_LAYERS[layer]
    call = make_call(kind, optional=["B", "sequence_lens", "initial_h"], **attributes)
    with route("device"):
        assert operators_run_by(call.run).count(layer) == 1


@pytest.mark.parametrize(
    "call",
    [
        make_call("lstm", optional=["P"]),
        make_call("lstm", optional=[], clip=1.0),
        make_call("lstm", optional=[], input_forget=True),
        make_call("lstm", optional=[], activations=["Sigmoid", "Tanh", "Softsign"]),
        make_call("gru"),
        make_call("rnn", direction="bidirectional", activations=["Relu", "Tanh"]),
        make_call("rnn", direction="bidirectional", activations=["Tanh", "Relu"]),
    ],
    ids=["P", "clip", "input_forget", "activations", "default-gru", "relu-tanh", "tanh-relu"],
)
def test_what_aten_cannot_express_takes_the_portable_route(call):
    with route("aten"), pytest.raises(RuntimeError, match="cannot express"):
        call.run()
    with route("device"):
        assert_matches(call.run(), call.expected())


@each_case
@pytest.mark.parametrize("chosen", ["device", "portable"])
def test_every_operator_agrees_with_the_fused_kernels(name, chosen):
    case = make_case(name)
    with route(chosen):
        outputs = case.run()
    assert_near(outputs, case.run(torch.float64))
    assert all(output.is_contiguous() for output in outputs)


@each_trainable
@pytest.mark.parametrize("chosen", ["device", "portable"])
@pytest.mark.parametrize("empty", ["", "T", "N", "H"])
def test_gradients_agree_with_the_fused_backward(name, chosen, empty):
    case = make_case(name, **dict.fromkeys(empty, 0))
    with route(chosen):
        found = gradients(case)
    assert_near(found, gradients(case, torch.float64))


@each_ragged
@pytest.mark.parametrize("chosen", ["device", "portable"])
def test_nan_in_padding_reaches_nothing(name, chosen):
    case = make_case(name, 6, 4).with_lengths([2, 0, 5, 1])
    x = case.inputs[case.x_name].masked_fill(case.padding(), torch.nan)
    spoilt = case.with_inputs(**{case.x_name: x})
    with route(chosen):
        outputs, found = spoilt.run(), gradients(spoilt)
    assert_near(outputs, case.run(torch.float64))
    assert_near(found, gradients(case, torch.float64))


@each_ragged
@pytest.mark.parametrize("chosen", ["device", "portable"])
@pytest.mark.parametrize("length", [-1, 5])
def test_lengths_are_checked(name, chosen, length):
    case = make_case(name).with_lengths([1, length, 2])
    with route(chosen), pytest.raises(RuntimeError, match=rf"{case.lengths_name}\[1\]"):
        case.run()


@each_trainable
def test_the_portable_loop_never_waits_for_the_device(name):
    case = make_case(name)
    with route("portable"):
        called = operators_run_by(lambda: gradients(case))
    assert "aten::linear" in called
    assert not READS_VALUES_ON_THE_HOST & set(called)
    # The lengths are read once, before the loop, to check them.
    assert called.count("onnxrnn::_checked_lengths") == (case.lengths_name is not None)


def test_the_portable_route_projects_the_inputs_once():
    def products(T):
        with route("portable"):
            return operators_run_by(make_case("lstm-peepholes", T).run).count("aten::linear")

    assert [products(T) for T in (3, 8)] == [3 + 1, 8 + 1]


@contextmanager
def watching_atens_lstm():
    """Collects the arguments of each call. It computes nothing."""
    calls = []

    def watch(x, hx, params, has_biases, layers, dropout, train, both, batch_first):
        calls.append({"params": params, "train": train})
        return x.new_zeros(len(x), *hx[0].shape[1:]), *hx

    with torch.library._scoped_library("aten", "IMPL") as library, route("aten"):
        library.impl("lstm.input", watch, "CPU")
        yield calls


def test_cudnn_gets_no_storage_to_mistake_for_biases_and_trains_only_if_it_must():
    layer = onnxrnn.nn.LSTM(3, 4, num_layers=2, bias=False).requires_grad_(False)
    torch.nn.utils.vector_to_parameters(torch.rand(1000), layer.parameters())  # one flat buffer
    with watching_atens_lstm() as calls:
        layer(torch.rand(2, 1, 3))
    assert [call["train"] for call in calls] == [False, False]
    for first, *_ in (call["params"] for call in calls):
        assert first.untyped_storage().nbytes() == first.nbytes


def test_no_cuda_graph_may_hold_a_call():
    assert torch.Tag.cudagraph_unsafe in torch.ops.onnxrnn.lstm.default.tags
