"""`torch.library.opcheck`, for every operator in the namespace."""

import pytest
import torch
from torch.library import opcheck

import onnxrnn
from support.cases import DEVICES, ONE_FOR_EACH_OP, each_trainable_op, make_case, route
from support.gradients import assert_near, expected_gradients, seed_for

each_device = pytest.mark.parametrize("device", DEVICES)
CELLS = {"nn_lstm_cell": 4, "nn_gru_cell": 3, "nn_rnn_cell": 1}  # with their gates


def overload(name):
    return getattr(torch.ops.onnxrnn, name).default


def backward_call(case, tensors, used=None):
    """The backward operator with its arguments and keywords, to every floating-point input."""
    names = [argument.name for argument in case.operator._schema.arguments]
    needed = sum(1 << names.index(key) for key in case.float_names)
    seeds = [
        seed_for(output) if used is None or index in used else None
        for index, output in enumerate(case.apply(tensors))
    ]
    arguments, keywords = case.split_arguments(tensors)
    return overload(f"_{case.op}_backward"), (seeds, needed, *arguments), keywords


def assert_passes(*call):
    assert set(opcheck(*call).values()) == {"SUCCESS"}


def test_every_operator_is_covered_here():
    layers = {make_case(name).op for name in ONE_FOR_EACH_OP} | set(CELLS)
    others = {"inference_lstm", "_checked_lengths", "_force_route", "_check_packed"}
    others |= {"_packed_lstm", "_packed_rnn"}  # test_prepack.py checks these
    others |= {"_pack_feedforward", "_packed_feedforward"}  # test_feedforward.py
    others |= {"_run_program", "_check_program", "_time_program", "_program_names"}
    others |= {"_run_loop"}  # which only scan calls, and no graph holds
    others |= {f"_pack_{prefix}{op}" for prefix in ("", "nn_") for op in ("lstm", "gru", "rnn")}
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("onnxrnn::")}
    covered = {*layers, *(f"_{layer}_backward" for layer in layers), *others}
    assert registered == {f"onnxrnn::{name}" for name in covered}


@each_trainable_op
@each_device
def test_layers(name, device):
    case = make_case(name)
    tensors = case.tensors(device=device, grad=True)
    assert_passes(case.operator, *case.split_arguments(tensors))


@each_trainable_op
@each_device
def test_backward_operators(name, device):
    case = make_case(name)
    assert_passes(*backward_call(case, case.tensors(device=device), used=[0]))


def test_a_backward_operator_that_is_itself_differentiated():
    case = make_case("rnn", T=2)
    operator, arguments, keywords = backward_call(case, case.tensors(grad=True))
    eager = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(operator, arguments, keywords, test_utils=eager)
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(Exception, match="take second derivatives outside"):
        torch.library.opcheck(operator, arguments, keywords, test_utils="test_aot_dispatch_dynamic")


def test_a_step_program():
    fused = onnxrnn.fuse(torch.nn.GRUCell(3, 4), (x := torch.randn(2, 3),))
    assert_passes(overload("_run_program"), (fused.packed, [x], fused.form, 0), {})


@each_device
def test_inference_lstm(device):
    case = make_case("inference_lstm")
    assert_passes(case.operator, *case.split_arguments(case.tensors(device=device)))


@pytest.mark.parametrize(("name", "gates"), CELLS.items())
def test_cells(name, gates):
    states = [(2, 5)] * (1 + (gates == 4))
    shapes = [(2, 3), *states, (gates * 5, 3), (gates * 5, 5), (gates * 5,), (gates * 5,)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_passes(overload(name), (*tensors, *["tanh"] * (gates == 1)))


def test_private_helpers():
    assert_passes(overload("_checked_lengths"), (torch.tensor([3, 0, 4]), 4, "lengths"))
    assert_passes(overload("_force_route"), ("",))


@each_trainable_op
@pytest.mark.parametrize("chosen", ["", "device", "portable"])
@pytest.mark.parametrize("used", [None, [1]], ids=["all-outputs", "one-output"])
def test_backward_operators_give_the_gradients(name, chosen, used):
    case = make_case(name)
    operator, arguments, keywords = backward_call(case, case.tensors(), used)
    with route(chosen):
        found = operator(*arguments, **keywords)
    assert_near(found, list(expected_gradients(case, used).values()))


@each_trainable_op
def test_backward_operators_check_their_own_arguments(name):
    case = make_case(name)
    operator, (seeds, needed, *arguments), keywords = backward_call(case, case.tensors())
    for wrong in (seeds[:-1], [seeds[0][1:], *seeds[1:]], [seeds[0].double(), *seeds[1:]]):
        with pytest.raises(RuntimeError, match="grad_outputs"):
            operator(wrong, needed, *arguments, **keywords)
    with pytest.raises(RuntimeError, match="needed"):
        operator(seeds, -1, *arguments, **keywords)
