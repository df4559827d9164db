"""`onnxrnn.nd4j` names a wrong argument as the caller passed it."""

import re

import pytest
import torch

from nd4j.nd4j_calls import CASES, FULL
from support.marks import needs_torchscript

ARGUMENTS = [(name, argument) for name, case in FULL.items() for argument in case.shapes()]
BESIDE_X = [(name, argument) for name, argument in ARGUMENTS if argument != "x"]


def run_with(name, argument, change):
    inputs = CASES[name].inputs()
    return CASES[name].run(**inputs | {argument: change(inputs[argument])})


@pytest.mark.parametrize(("name", "argument"), ARGUMENTS)
def test_a_wrong_rank(name, argument):
    shape = [*FULL[name].inputs()[argument].shape, 1, 1]
    with pytest.raises(RuntimeError, match=rf"\b{argument} must have .*{re.escape(str(shape))}"):
        run_with(name, argument, lambda tensor: tensor.reshape(shape))


@pytest.mark.parametrize(("name", "argument"), BESIDE_X)
def test_a_wrong_size(name, argument):
    shape = list(FULL[name].inputs()[argument].shape)
    shape[-1] += 1
    with pytest.raises(RuntimeError, match=rf"\b{argument} must .*got {re.escape(str(shape))}"):
        run_with(name, argument, lambda tensor: tensor.new_zeros(shape))


@pytest.mark.parametrize(("name", "argument"), ARGUMENTS)
def test_a_wrong_dtype(name, argument):
    dtype = torch.int16 if argument == "x" else torch.float32
    with pytest.raises(RuntimeError, match=rf"\b{argument} must have .*dtype.*got .*(16|32)"):
        run_with(name, argument, lambda tensor: tensor.to(dtype))


@pytest.mark.parametrize(("name", "argument"), BESIDE_X)
def test_a_wrong_device(name, argument):
    with pytest.raises(RuntimeError, match=rf"\b{argument} must be on .*got meta"):
        run_with(name, argument, lambda tensor: tensor.to("meta"))


@pytest.mark.parametrize(("name", "argument"), ARGUMENTS)
def test_something_else_than_a_tensor(name, argument):
    with pytest.raises((TypeError, RuntimeError), match=rf"\b{argument}\b.* (got |type ')list"):
        run_with(name, argument, lambda tensor: tensor.tolist())


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("lstm", "Wx", "Wx must have shape [I, 4H] = [5, 28], got [28, 5]"),
        ("lstm", "Wp", "Wp must have shape [H, Q] = [7, 4], got [4, 7]"),
        ("sru", "W", "W must have shape [3K, K] = [21, 7], got [7, 21]"),
        ("sru_cell", "W", "W must have shape [K, 3K] = [7, 21], got [21, 7]"),
        ("dynamic_rnn", "h0", "h0 must have shape [N, H] = [3, 7], got [7, 3]"),
    ],
)
def test_a_transposed_matrix_is_described_in_the_callers_layout(name, argument, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        run_with(name, argument, torch.t)


def test_the_layout_of_x_follows_data_format():
    with pytest.raises(RuntimeError, match=re.escape("x must have shape [N, I, T], got [5, 4]")):
        run_with("lstm_block-NST", "x", lambda x: x[0])


def test_sru_bi_needs_an_even_width():
    with pytest.raises(RuntimeError, match=r"x must .*got \[4, 3, 13\].*even"):
        run_with("sru_bi", "x", lambda x: x[..., 1:])


@pytest.mark.parametrize("name", [name for name in FULL if name.endswith("rnn")])
@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_out_of_range(name, length):
    with pytest.raises(RuntimeError, match=rf" lengths\[1\] must be in .*got {length}"):
        run_with(name, "lengths", lambda _: torch.tensor([1, length, 1]))


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        ("lstm-plain", "cell_clip", -1.0, ValueError),
        ("lstm-plain", "cell_clip", None, TypeError),
        ("lstm-plain", "proj_clip", -1.0, ValueError),
        ("lstm-projection-only", "proj_clip", float("nan"), ValueError),
        ("lstm_block-plain", "cell_clip", -2, ValueError),
        ("lstm_block-plain", "data_format", "TSN", ValueError),
        ("lstm_block-plain", "max_length", -1, ValueError),
        ("lstm_block-plain", "max_length", 2.5, TypeError),
    ],
)
def test_a_wrong_option(name, option, value, error):
    with pytest.raises(error, match=f"^{option} must .*got"):
        CASES[name].run(**CASES[name].inputs(), **{option: value})


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_keeps_the_checks():
    from onnxrnn.nd4j import sru

    inputs = FULL["sru"].inputs()
    with pytest.raises(torch.jit.Error, match=re.escape("mask must have shape [N, K] = [3, 7]")):
        torch.jit.script(sru)(**inputs | {"mask": inputs["mask"][:1]})
