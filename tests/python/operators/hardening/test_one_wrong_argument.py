"""Changing one argument of a valid call gives the right answer, or an error that names it."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.cases import ALL, LENGTHS, each_case, each_ragged, make_case, route
from support.gradients import assert_near

WRONG_ATTRIBUTES = {
    "direction": ["", "Forward", "both", "forward\0"],
    "layout": [-1, 2, 2**40],
    "hidden_size": [-7, 0, 8, 2**62],
    "activations": ["Gelu", ",", "Tanh," * 7 + "Tanh"],
    "clip": [0.0, -1.0, float("nan")],
    "nonlinearity": ["", "sigmoid"],
    "gate_order": ["", "iof", "iiof", "iofcc", "abcd"],
    "cell_clip": [0.0, -1.0, float("nan")],
    "projection_clip": [0.0, -1.0, float("nan")],
    "num_layers": [-1, 0, 1, 3, 2**62],
}
# An attribute that changes which shapes are right may be reported as a tensor's shape.
SHAPING_FLAGS = ("bidirectional", "batch_first", "has_biases")


def resized(tensor, axis, size):
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def mutations(tensor):
    """Copies of a tensor that each differ from it in one way."""
    yield tensor[None]
    yield tensor[0]
    yield tensor.flatten()[0]
    for axis, size in enumerate(tensor.shape):
        for other in {0, 1, size - 1, size + 1, 2 * size} - {size}:
            yield resized(tensor, axis, other)
    for dtype in (torch.float64, torch.bfloat16, torch.int32, torch.int16, torch.bool):
        yield tensor.to(dtype)
    yield tensor.to(torch.complex64)
    yield tensor.to("meta")
    yield tensor.to_sparse()


def outcome(case, tensors):
    try:
        return case.apply(tensors)
    except RuntimeError as error:
        return error


def names(error, argument):
    return re.search(rf"(?<![\w.]){re.escape(argument)}(?!\w)", str(error)) is not None


def assert_right_or_named(case, tensors, changed, original):
    result = outcome(case, tensors)
    if isinstance(result, RuntimeError):
        too_short = "must be in [0, T]" in str(result) and changed == case.x_name
        named = names(result, case.lengths_name if too_short else changed)
        assert named, (changed, tensors[changed].shape, str(result))
        return
    # Only these can change alone: the number of steps, and the lengths' integer type.
    tensor = tensors[changed]
    if changed in LENGTHS:
        assert tensor.shape == original.shape and tensor.dtype in (torch.int32, torch.int64)
    else:
        sizes = zip(case.axes[changed], tensor.shape, original.shape, strict=True)
        assert {axis for axis, new, old in sizes if new != old} == {"T"}, (changed, tensor.shape)
    assert not tensor.is_meta and not tensor.is_sparse
    with route("portable"):
        assert_near(result, case.with_inputs(**{changed: tensor}).run(torch.float64))


@each_case
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_every_change_to_every_tensor(name, training):
    case = make_case(name)
    tensors = case.tensors(grad=training or ())
    for changed, original in tensors.items():
        for tensor in mutations(original.detach()):
            assert_right_or_named(case, tensors | {changed: tensor}, changed, original)


@settings(max_examples=300)
@given(st.sampled_from(ALL), st.tuples(*[st.integers(1, 9)] * 4), st.data())
def test_one_dimension_of_a_call_of_any_size(name, sizes, data):
    case = make_case(name, *sizes).smooth()
    tensors = case.tensors()
    changed = data.draw(st.sampled_from(list(tensors)))
    original = tensors[changed]
    axis = data.draw(st.integers(0, original.ndim - 1))
    size = data.draw(st.integers(0, 40).filter(lambda size: size != original.shape[axis]))
    tensors[changed] = resized(original, axis, size)
    assert_right_or_named(case, tensors, changed, original)


@each_case
def test_every_wrong_attribute(name):
    case = make_case(name)
    for argument in case.operator._schema.arguments:
        for value in WRONG_ATTRIBUTES.get(argument.name, ()):
            with pytest.raises(RuntimeError, match=argument.name):
                case.with_attributes(**{argument.name: value}).run()
        if argument.name in SHAPING_FLAGS:
            flipped = {argument.name: not case.attributes.get(argument.name, False)}
            with pytest.raises(RuntimeError, match=r"must (have|hold)"):
                case.with_attributes(**flipped).run()


@each_ragged
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("length", [-1, 5, 2**32 + 1, -(2**63)])
def test_a_length_out_of_range(name, training, length):
    case = make_case(name, T=4).with_lengths([1, 4, length])
    with pytest.raises(RuntimeError, match=rf"{case.lengths_name}\[2\].*got {length}"):
        case.apply(case.tensors(grad=training or ()))


@pytest.mark.parametrize("name", ["nn_lstm-projected", "nn_gru", "nn_rnn"])
def test_a_parameter_that_only_one_direction_has(name):
    case = make_case(name)
    for missing in case.weight_names[2:]:
        with pytest.raises(RuntimeError, match=missing):
            case.apply(case.tensors() | {missing: None})
