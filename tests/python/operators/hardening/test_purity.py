"""A call depends on its arguments alone, and changes nothing else."""

import pytest
import torch

from support.cases import RAGGED, each_case, each_ragged, each_trainable, make_case
from support.gradients import assert_identical, assert_near, gradients, seed_for

each_size = pytest.mark.parametrize("sizes", [(1, 1, 19, 21), (9, 7, 19, 21)], ids=["few", "many"])
DENORMAL = torch.tensor(1e-39)


def assert_separate(tensors):
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    assert len(set(addresses)) == len(addresses)


def by_row(tensor, axes):
    return tensor.movedim(axes.index("N"), 0)


@each_case
@each_size
def test_inputs_are_untouched_and_outputs_are_fresh(name, sizes):
    case = make_case(name, *sizes)
    tensors = case.tensors()
    outputs = case.apply(tensors)
    assert_identical(tensors, case.tensors())
    assert_separate([*tensors.values(), *outputs, *case.apply(tensors)])
    assert all(output.is_contiguous() for output in outputs)


@each_trainable
@each_size
def test_the_backward_changes_and_aliases_nothing(name, sizes):
    case = make_case(name, *sizes)
    tensors = case.tensors(grad=True)
    outputs = case.apply(tensors)
    seeds = [seed_for(output) for output in outputs]
    found = torch.autograd.grad(outputs, [tensors[key] for key in case.float_names], seeds)
    assert_identical(tensors, case.tensors())
    assert_identical(outputs, case.run())
    assert_identical(seeds, [seed_for(output) for output in outputs])
    assert_separate([*tensors.values(), *outputs, *seeds, *found])


@each_case
@each_size
def test_weights_changed_through_data_take_effect(name, sizes):
    case, other = make_case(name, *sizes), make_case(name, *sizes, seed=1)
    tensors = case.tensors(grad=case.weight_names)
    for key in case.weight_names:
        case.apply(tensors)
        tensors[key].data.copy_(other.inputs[key])
        case = case.with_inputs(**{key: other.inputs[key]})
        assert_near(case.apply(tensors), case.run(torch.float64))


@each_ragged
@pytest.mark.parametrize("N", [2, 19])
def test_nan_in_padding_reaches_nothing(name, N):
    case = make_case(name, 6, N, 19, 21).with_lengths([(5 * n + 3) % 7 for n in range(N)])
    x = case.inputs[case.x_name].masked_fill(case.padding(), torch.nan)
    assert_identical(case.with_inputs(**{case.x_name: x}).run(), case.run())


@each_case
@pytest.mark.parametrize("N", [2, 19])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_in_a_real_step_spreads_in_its_own_row_only(name, N, dtype):
    case = make_case(name, 6, N, 19, 21)
    if name in RAGGED:
        case = case.with_lengths([5, 6, *range(1, 7), *[4] * 11][:N])
    x = case.inputs[case.x_name].clone()
    by_row(x, case.axes[case.x_name])[1, 2, 3] = torch.nan
    spoilt = case.with_inputs(**{case.x_name: x})
    pairs = list(zip(spoilt.run(dtype), case.run(dtype), case.output_axes, strict=True))
    for found, _, axes in pairs:
        assert found.numel() == 0 or by_row(found, axes)[1].isnan().any()
    if case.op != "inference_lstm":
        found, clean = gradients(spoilt, dtype), gradients(case, dtype)
        pairs += [(found[k], clean[k], case.axes[k]) for k in found if "N" in case.axes[k]]
    others = [n for n in range(N) if n != 1]
    for found, clean, axes in pairs:
        assert_identical(by_row(found, axes)[others], by_row(clean, axes)[others])


def flushes_denormals():
    return bool((DENORMAL * 2).view(torch.int32) == 0)


@each_case
@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_the_floating_point_mode_is_left_as_found(name, flush, threads, set_threads):
    set_threads(threads)
    case = make_case(name, 12, 16, 64, 64)
    expected = case.run()
    many = DENORMAL.expand(1 << 17).clone()  # enough for every thread of the pool to take some
    if not torch.set_flush_denormal(flush):
        pytest.skip("this processor has no such mode")
    try:
        before = (many * 2).view(torch.int32)
        assert flushes_denormals() == flush
        assert_identical(case.run(), expected)
        if case.op != "inference_lstm":
            gradients(case)
        assert flushes_denormals() == flush
        assert torch.equal((many * 2).view(torch.int32), before)
    finally:
        torch.set_flush_denormal(False)
