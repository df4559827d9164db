"""The operators as nodes of an eager autograd graph."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.cases import each_trainable, each_trainable_op, make_case
from support.gradients import (
    assert_identical,
    assert_near,
    expected_gradients,
    gradients,
    gradients_of,
    loss_of,
    operators_run_by,
    seed_for,
)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return saved


@each_trainable
def test_training_is_fused(name):
    def count(T):
        case = make_case(name, T)
        return len(operators_run_by(lambda: gradients(case)))

    assert count(40) == count(4)


@each_trainable
def test_training_gives_the_outputs_of_inference(name):
    case = make_case(name, 9, 7, 19, 21)
    assert_identical(case.apply(case.tensors(grad=True)), case.run())


@each_trainable_op
def test_inference_saves_nothing(name):
    case = make_case(name)
    assert saved_by(lambda: case.apply(case.tensors(grad=True)))
    assert not saved_by(case.run)
    for mode in (torch.no_grad, torch.inference_mode):
        tensors = case.tensors(grad=True)
        with mode():
            assert not saved_by(lambda tensors=tensors: case.apply(tensors))


@each_trainable_op
def test_retain_graph(name):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    outputs = case.apply(tensors)
    assert_identical(gradients_of(outputs, tensors, retain_graph=True), gradients(case))
    assert_identical(gradients_of(outputs, tensors), gradients(case))
    with pytest.raises(RuntimeError, match="second time"):
        gradients_of(outputs, tensors)


@each_trainable_op
def test_an_input_changed_before_the_backward_is_an_error(name):
    case = make_case(name)
    for changed in case.inputs:
        tensors = case.tensors(grad=True)
        outputs = case.apply(tensors)
        tensors[changed].detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients_of(outputs, tensors)


@each_trainable_op
def test_outputs_may_be_changed_in_place(name):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    doubled = [output.mul_(2) for output in case.apply(tensors)]
    expected = {key: 2 * value for key, value in expected_gradients(case).items()}
    assert_near(gradients_of(doubled, tensors), expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("lstm", "W", "R"),
        ("lstm-busy", "initial_h", "initial_c"),
        ("gru", "W", "R"),
        ("nn_gru", "weight_hh", "weight_hh_reverse"),
        ("nn_lstm", "bias_ih", "bias_hh"),
        ("sru", "initial_c", "cell_mask"),
    ],
)
def test_a_tensor_passed_twice_gets_the_sum(name, first, second, create_graph):
    case = make_case(name, I=7, H=7)
    case = case.with_inputs(**{second: case.inputs[first]})
    apart = expected_gradients(case)
    tensors = case.tensors(grad=[first])
    outputs = case.apply(tensors | {second: tensors[first]})
    found = gradients_of(outputs, tensors, create_graph=create_graph)
    assert_near(found, {first: apart[first] + apart[second]})


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_sequence_in_pieces_has_the_gradients_of_the_whole(create_graph):
    case = make_case("lstm", T=9).without_lengths()
    tensors = case.tensors(grad=True)
    pieces, h, c = [], tensors["initial_h"], tensors["initial_c"]
    for x in tensors["X"].split(4):
        y, h, c = case.apply(tensors | {"X": x, "initial_h": h, "initial_c": c})
        pieces.append(y)
    found = gradients_of((torch.cat(pieces), h, c), tensors, create_graph=create_graph)
    assert_near(found, expected_gradients(case))


@each_trainable_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    leaves = {key: tensors[key] for key in case.float_names}
    function = case.function_of(case.float_names, tensors)
    loss_of(checkpoint(function, *leaves.values(), use_reentrant=reentrant)).backward()
    assert_identical({key: leaf.grad for key, leaf in leaves.items()}, gradients(case))


@each_trainable_op
def test_selective_checkpointing(name):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    kept = [case.operator]
    outputs = checkpoint(
        case.apply,
        tensors,
        use_reentrant=False,
        context_fn=lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts(kept),
    )
    assert_near(gradients_of(outputs, tensors), expected_gradients(case))


@each_trainable_op
def test_saved_tensors_may_come_back_in_another_layout(name):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: torch.stack([saved.detach()] * 2, -1), lambda packed: packed[..., 1]
    ):
        outputs = case.apply(tensors)
    assert_identical(gradients_of(outputs, tensors), gradients(case))


@each_trainable_op
def test_a_backward_with_gradients_that_have_tangents(name):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    outputs = case.apply(tensors)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        seeds = [forward_ad.make_dual(torch.ones_like(y), seed_for(y)) for y in outputs]
        duals = torch.autograd.grad(outputs, [tensors[key] for key in case.float_names], seeds)
        tangents = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    assert_near(tangents, list(expected_gradients(case).values()))


def test_inference_lstm_refuses_every_derivative():
    case = make_case("inference_lstm")
    tensors = case.tensors(grad=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        gradients_of(case.apply(tensors), tensors)
    plain = case.tensors()
    x = plain[case.x_name]
    with pytest.raises(RuntimeError, match=r"(?i)not implemented|forward AD"):
        torch.func.jvp(case.function_of([case.x_name], plain), (x,), (x,))
