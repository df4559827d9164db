"""Forward-mode AD and torch.func, against the fused backward and finite differences."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from support.cases import each_ragged, each_trainable, each_trainable_op, make_case
from support.gradients import assert_near, gradients, loss_of, seed_for


def floats_of(case, dtype=torch.float64):
    tensors = case.tensors(dtype)
    return {key: tensors[key] for key in case.float_names}


def outputs_function(case):
    return lambda floats: case.apply(case.inputs | floats)


def loss_function(case):
    return lambda floats: loss_of(case.apply(case.inputs | floats))


def slope(function, floats, tangents, step=1e-6):
    """The central difference of each of `function`'s results along `tangents`."""
    ahead, behind = (
        function({key: x + sign * step * tangents.get(key, 0) for key, x in floats.items()})
        for sign in (1, -1)
    )
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def assert_is_slope(found, expected):
    assert any(tensor.any() for tensor in expected)
    torch.testing.assert_close(list(found), expected, rtol=1e-6, atol=1e-7)


@each_trainable_op
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_tangent_on_any_one_input(name, requires_grad):
    case = make_case(name)
    floats = floats_of(case)
    for key, value in floats.items():
        with forward_ad.dual_level():
            tensors = case.tensors(torch.float64, grad=requires_grad or ())
            tensors[key] = forward_ad.make_dual(tensors[key], seed_for(value))
            tangents = [forward_ad.unpack_dual(y).tangent for y in case.apply(tensors)]
        expected = slope(outputs_function(case), floats, {key: seed_for(value)})
        # An output that does not depend on the input may have no tangent.
        found = [e * 0 if t is None else t for t, e in zip(tangents, expected, strict=True)]
        assert_is_slope(found, expected)


@each_trainable
def test_jvp(name):
    case = make_case(name)
    floats = floats_of(case)
    tangents = {key: seed_for(value) for key, value in floats.items()}
    outputs, found = func.jvp(outputs_function(case), (floats,), (tangents,))
    assert_near(outputs, case.run(torch.float64))
    assert_is_slope(found, slope(outputs_function(case), floats, tangents))


@each_trainable
def test_grad_and_vjp(name):
    case = make_case(name)
    expected = gradients(case, torch.float64)
    assert_near(func.grad(loss_function(case))(floats_of(case, torch.float32)), expected)
    outputs, pull_back = func.vjp(outputs_function(case), floats_of(case))
    assert_near(pull_back(tuple(map(seed_for, outputs)))[0], expected)


@each_trainable_op
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians(name, jacobian):
    case = make_case(name, 3, 2, 2, 3)
    function = case.function_of([case.x_name], case.inputs)
    x = case.inputs[case.x_name]
    expected = torch.autograd.functional.jacobian(lambda x: function(x)[0], x)
    assert expected.any()
    assert_near([jacobian(lambda x: function(x)[0])(x)], [expected])


@each_trainable_op
def test_hessian(name):
    case = make_case(name, 3, 2, 2, 3).smooth()
    key = case.weight_names[0]
    weights = {key: case.inputs[key]}
    hessian = func.hessian(loss_function(case))(weights)[key][key]
    tangent = seed_for(weights[key])
    expected = slope(
        lambda moved: [gradients(case.with_inputs(**moved), torch.float64)[key]],
        weights,
        {key: tangent},
    )
    assert_is_slope([torch.tensordot(hessian, tangent, tangent.ndim)], expected)


@each_trainable_op
def test_vmap_over_each_input_and_over_all(name):
    case, other = make_case(name), make_case(name, seed=1)
    for keys in [*([key] for key in case.inputs), list(case.inputs)]:
        stacked = [torch.stack([case.inputs[key], other.inputs[key]], 1) for key in keys]
        found = func.vmap(case.function_of(keys, case.inputs), in_dims=1)(*stacked)
        second = case.with_inputs(**{key: other.inputs[key] for key in keys})
        assert_near([y[0] for y in found], case.run(torch.float64))
        assert_near([y[1] for y in found], second.run(torch.float64))


@each_trainable_op
def test_vmap_stays_on_the_fused_kernels(name):
    case = make_case(name)
    key = next(iter(case.inputs))
    streams = torch.stack([case.inputs[key], -case.inputs[key]]).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = func.vmap(case.function_of([key], case.inputs))(streams)
        (gradient,) = torch.autograd.grad(loss_of([y[0] for y in found]), streams)
    assert {"aten::sigmoid", "aten::tanh", "aten::mm"}.isdisjoint(x.name for x in profile.events())
    assert_near([gradient[0]], [gradients(case, torch.float64, needed=[key])[key]])
    assert not gradient[1].any()


@each_trainable
def test_per_sample_gradients(name):
    case = make_case(name, 5, 4)
    if case.lengths_name:
        case = case.with_lengths([3, 0, 5, 1])
    weights = {key: case.inputs[key] for key in case.weight_names}
    axes = {key: case.axes[key].index("N") for key in case.inputs if key not in weights}

    def loss(weights, sample):
        rows = {key: value.unsqueeze(axes[key]) for key, value in sample.items()}
        return loss_of(case.apply(weights | rows))

    samples = {key: case.inputs[key] for key in axes}
    found = func.vmap(func.grad(loss), in_dims=(None, axes))(weights, samples)
    for n in range(4):
        alone = case.with_inputs(**{key: samples[key].narrow(axes[key], n, 1) for key in axes})
        expected = gradients(alone, torch.float64, needed=case.weight_names)
        assert_near({key: value[n] for key, value in found.items()}, expected)


@each_ragged
def test_a_batched_length_out_of_range_is_an_error(name):
    case = make_case(name, T=4, N=2)
    function = func.vmap(case.function_of([case.lengths_name], case.inputs))
    with pytest.raises(RuntimeError, match=rf"{case.lengths_name}.*got 5"):
        function(torch.tensor([[1, 4], [5, 2]]))


@each_trainable_op
@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_batched_gradients_of_an_eager_graph(name, how):
    case = make_case(name)
    tensors = case.tensors(grad=True)
    outputs, leaves = case.apply(tensors), [tensors[key] for key in case.float_names]
    seeds = [torch.stack([seed_for(y), -2 * seed_for(y)]) for y in outputs]
    if how == "vmap":
        found = func.vmap(lambda seeds: torch.autograd.grad(outputs, leaves, seeds))(seeds)
    else:
        found = torch.autograd.grad(outputs, leaves, seeds, is_grads_batched=True)
    expected = gradients(case, torch.float64).values()
    assert_near(found, [torch.stack([value, -2 * value]) for value in expected])


@each_trainable_op
def test_functionalize(name):
    case = make_case(name)
    assert_near(func.functionalize(case.apply)(case.tensors()), case.run(torch.float64))
