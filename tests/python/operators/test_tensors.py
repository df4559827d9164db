"""Dtypes, strides and empty dimensions."""

import numpy as np
import pytest
import torch

import onnxrnn
from support.samples import DTYPES, KINDS, assert_matches, make_busy_call, make_call

each_kind = pytest.mark.parametrize("kind", KINDS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_size = pytest.mark.parametrize("sizes", [(1, 2, 19, 21), (9, 7, 19, 21)], ids=["few", "many"])


def poisoned(tensor, shape):
    """Storage that spoils the result if anything outside the view is read."""
    return tensor.new_full(shape, np.nan if tensor.is_floating_point() else -1)


def column_major(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def every_other_element(tensor):
    return poisoned(tensor, [*tensor.shape, 2])[..., 1].copy_(tensor)


def inside_a_larger_tensor(tensor):
    larger = poisoned(tensor, [size + 2 for size in tensor.shape])
    return larger[(slice(1, -1),) * tensor.ndim].copy_(tensor)


def unaligned(tensor):
    return poisoned(tensor, [tensor.numel() + 80])[3:-77].view(tensor.shape).copy_(tensor)


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


@each_kind
@each_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "view", [column_major, every_other_element, inside_a_larger_tensor, unaligned, lazily_negated]
)
def test_any_strides(kind, sizes, dtype, view):
    for layout in (0, 1):
        call = make_call(kind, *sizes, direction="bidirectional", layout=layout)
        tensors, expected = call.tensors(dtype), call.expected(dtype)
        views = {name: view(tensor) for name, tensor in tensors.items()}
        assert_matches(call.apply(views), expected)
        for name in tensors:
            assert_matches(call.apply(tensors | {name: views[name]}), expected)


@each_kind
@each_dtype
def test_every_dtype_with_every_attribute(kind, dtype):
    make_busy_call(kind, 20, 5, 33, 35).check(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_keep_state_in_float32(dtype):
    # A running sum of ones, which would stall at 2048 in float16 and at 256 in bfloat16.
    one = torch.ones(1, 1, 1, dtype=dtype)
    _, h = onnxrnn.rnn(one.expand(4096, 1, 1), one, one, activations=["Affine"])
    assert h.item() == 4096


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_accumulate_in_float32(dtype):
    ones = torch.ones(1, 1, 40960, dtype=dtype)
    _, h = onnxrnn.rnn(ones, ones, ones[..., :1], activations=["Affine"])
    assert h.item() == 40960


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_decaying_state_skips_the_denormals(dtype):
    # Arithmetic on denormals is many times slower. This state halves at every step.
    tiny, one = torch.finfo(dtype).tiny, torch.ones(1, 1, 1, dtype=dtype)
    x = torch.zeros(4, 1, 1, dtype=dtype)
    y, _ = onnxrnn.rnn(x, one, one / 2, initial_h=one * 4 * tiny, activations=["Affine"])
    assert y.flatten().tolist() == [2 * tiny, tiny, 0, 0]


@each_kind
@each_dtype
@pytest.mark.parametrize("empty", ["T", "N", "I", "H", "TN", "TNIH"])
def test_empty_dimensions(kind, dtype, empty):
    sizes = dict.fromkeys(empty, 0)
    make_call(kind, **sizes, optional=[]).check(dtype)
    make_call(kind, **sizes, direction="bidirectional", layout=1).check(dtype)


@each_kind
def test_no_input_features_with_many_rows(kind):
    make_call(kind, T=30, N=9, I=0).check()


@each_kind
def test_no_steps_give_zero_states_and_not_the_initial_ones(kind):
    _, *states = make_call(kind, T=0).with_inputs(sequence_lens=None).run()
    assert all(torch.equal(state, torch.zeros(1, 3, 7)) for state in states)


@each_kind
@each_size
def test_a_call_full_of_nan_leaves_nothing_behind(kind, sizes):
    spoilt = make_call(kind, 12, 9, 40, 40, optional=[])
    spoilt.apply({name: tensor.fill_(np.nan) for name, tensor in spoilt.tensors().items()})
    make_call(kind, *sizes).check()


@each_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_in_the_modes_without_gradients(kind, mode):
    call = make_call(kind)
    tensors = call.tensors()
    tensors["W"] = torch.nn.Parameter(tensors["W"])
    with mode():
        outputs = call.apply(tensors)
    assert not any(output.requires_grad for output in outputs)
    assert_matches(outputs, call.expected())
