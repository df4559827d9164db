"""If, Loop and Scan: decided at conversion, kept, or refused by name. Never frozen."""

import numpy as np
import pytest
import torch

import onnxrnn
from support.forms import (
    assert_agrees,
    assert_all_forms_agree,
    back_in_onnx,
    compiled,
    exported,
    floats,
    parse,
    scripted,
    tensors,
)
from support.marks import needs_torchscript

WEIGHTS = {"W": floats(1, 4, 3), "R": floats(1, 4, 4), "zero": np.float32(0), "i0": 0, "one": 1}
RECURRENT = 'then () => (a) { "", a = RNN<hidden_size = 4>(x, W, R) }'


def named(model, name):
    model.graph.node[-1].name = name
    return model


def if_on_data(otherwise='"", h = RNN<hidden_size = 4, direction = "reverse">(x, W, R) b = Neg(h)'):
    text = f"""(float[T, N, 3] x) => (y) {{
        total = ReduceSum<keepdims = 0>(x)
        c = Greater(total, zero)
        y = If<then_branch = {RECURRENT}, else_branch = other () => (b) {{ {otherwise} }}>(c)
    }}"""
    return named(parse(text, **WEIGHTS), "by_sign")


def if_on_size(then="a = Neg(x)"):
    text = f"""(float[T, N, 3] x) => (y) {{
        shape = Shape(x)
        t = Gather(shape, i0)
        c = Equal(t, one)
        y = If<
            then_branch = a () => (a) {{ {then} }},
            else_branch = b () => (b) {{ b = Identity(x) }}
        >(c)
    }}"""
    return named(parse(text, **WEIGHTS), "by_length")


BOTH_SIGNS = [abs(floats(5, 2, 3))], [-abs(floats(5, 2, 3))], [-abs(floats(7, 3, 3))]
LONG_AND_SHORT = [floats(5, 2, 3)], [floats(1, 2, 3)], [floats(3, 2, 3)]


def test_if_on_data_keeps_both_branches():
    assert_all_forms_agree(if_on_data(), *BOTH_SIGNS, compile=True)


def test_if_on_a_size_keeps_the_branch_for_one():
    assert_all_forms_agree(if_on_size(), *LONG_AND_SHORT, compile=True)


@pytest.mark.parametrize(
    "model, samples, name",
    [
        (if_on_data("b = Flatten(x)"), BOTH_SIGNS, "by_sign"),
        (if_on_size("a = Gather(x, i0)"), LONG_AND_SHORT, "by_length"),
    ],
)
def test_unlike_branches_run_but_do_not_export(model, samples, name):
    module = assert_all_forms_agree(model, *samples, export=False)
    assert_agrees(model, compiled(module, fullgraph=False), *samples)
    with pytest.raises(RuntimeError, match=f"If node '{name}' .* constants= or input_shapes="):
        exported(module, *samples)


def test_fixed_export_decides_an_if_on_a_size():
    model = if_on_size("a = Gather(x, i0)")
    for sample in LONG_AND_SHORT:
        assert_agrees(model, exported(onnxrnn.convert(model), sample), sample)


@pytest.mark.parametrize("steps", [1, 5])
def test_input_shapes_decide_an_if(steps):
    model = if_on_size("a = Gather(x, i0)")
    module = onnxrnn.convert(model, input_shapes={"x": (steps, "batch", 3)})
    assert not list(module.children())
    assert_agrees(model, module, [floats(steps, 2, 3)], [floats(steps, 1, 3)])
    with pytest.raises(
        ValueError, match=rf"input x must have shape \[{steps}, -1, 3\].*\[2, 2, 3\]"
    ):
        module(torch.zeros(2, 2, 3))


@needs_torchscript
def test_torchscript_keeps_the_check_of_an_input_that_only_gave_its_shape():
    module = onnxrnn.convert(parse("(float[3] x) => (y) { y = Shape(x) }"))
    with pytest.raises(torch.jit.Error, match="input x must have shape"):
        scripted(module, [floats(3)])(torch.zeros(4))


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_tracing_is_refused():
    with pytest.raises(RuntimeError, match="Tracing would freeze If node 'by_sign'"):
        torch.jit.trace(onnxrnn.convert(if_on_data()), tensors(BOTH_SIGNS[0]))


def loop(steps, stop="go = Identity(going)"):
    text = f"""(float[T, N, 3] x) => (last, all) {{
        shape = Shape(x)
        t = Gather(shape, i0)
        three = Constant<value = int64 {{3}}>()
        yes = Constant<value = bool {{1}}>()
        start = Gather(x, i0)
        last, all = Loop<body = body (int64 i, bool going, float[N, 3] h) => (bool go, next, out) {{
            row = Gather(x, i)
            mixed = Add(row, h)
            next = Tanh(mixed)
            out = Neg(next)
            {stop}
        }}>({steps}, yes, start)
    }}"""
    return named(parse(text, **WEIGHTS), "stepper")


def test_loop_of_fixed_length_is_unrolled_on_export():
    assert_all_forms_agree(loop("three"), [floats(5, 2, 3)], [floats(4, 3, 3)], compile=True)


@pytest.mark.parametrize(
    "model",
    [loop("t"), loop("three", "s = ReduceSum<keepdims = 0>(next) go = Less(s, zero)")],
    ids=["free length", "stops on data"],
)
@pytest.mark.quick("stops*")
def test_loop_that_depends_on_inputs_is_kept(model):
    module = assert_all_forms_agree(model, *BOTH_SIGNS)
    assert_agrees(model, back_in_onnx(module, *BOTH_SIGNS), *BOTH_SIGNS)


def test_loop_that_collects_without_limit_runs_but_does_not_export():
    assert_all_forms_agree(loop('""', "go = Less(i, three)"), *BOTH_SIGNS)  # it only counts
    model = loop('""', "squared = Mul(i, i) go = Less(squared, three)")
    module = assert_all_forms_agree(model, *BOTH_SIGNS, export=False)
    with pytest.raises(RuntimeError, match="Loop node 'stepper' cannot be exported"):
        exported(module, *BOTH_SIGNS)


def appending(body, joins):
    """Two lists that a loop fills, as a scripted `outputs.append(y)` is exported."""
    text = f"""(float[T, N, 3] x) => (y, z) {{
        shape = Shape(x)
        t = Gather(shape, i0)
        none = SequenceEmpty()
        first, second = Loop<
            body = body (int64 i, bool going, seq(float[]) p, seq(float[]) q) => (bool go, u, v) {{
                go = Identity(going)
                row = Gather(x, i)
                {body}
                u = SequenceInsert(p, row)
                v = SequenceInsert(q, other)
            }}
        >(t, "", none, none)
        {joins}
    }}"""
    return parse(text, **WEIGHTS, axes=[0])


JOINS = "y = ConcatFromSequence<axis = -2, new_axis = 1>(first)"
JOINS += " z = ConcatFromSequence<axis = 1>(second)"


def test_lists_that_a_loop_fills():
    assert_all_forms_agree(appending("other = Neg(row)", JOINS), *BOTH_SIGNS)


def test_list_of_unequal_parts():
    body = "j = Unsqueeze(i, axes) k = Unsqueeze(one, axes) e = Unsqueeze(t, axes)"
    body += " other = Slice(row, j, e, k)"
    model = appending(body, JOINS)
    module = assert_all_forms_agree(model, *BOTH_SIGNS, export=False)
    with pytest.raises(RuntimeError, match=r"Loop node .* cannot be exported"):
        exported(module, *BOTH_SIGNS)


def test_list_that_the_loop_also_reads():
    model = appending("n = SequenceLength(p) f = Cast<to = 1>(n) other = Mul(row, f)", JOINS)
    assert_agrees(model, onnxrnn.convert(model), *BOTH_SIGNS)


def test_loop_whose_value_changes_rank():
    text = """(float[N] x, int64 steps) => (y) {
        grown = Loop<body = body (int64 i, bool going, h) => (bool go, next) {
            go = Identity(going)
            shape = Shape(h)
            rank = Size(shape)
            step = CastLike(rank, h)
            sum = Add(h, step)
            next = Unsqueeze(sum, first)
        }>(steps, "", x)
        y = Identity(grown)
    }"""
    module = onnxrnn.convert(parse(text, first=[0]))
    assert module(torch.zeros(2), torch.tensor(3)).tolist() == [[[[6, 6]]]]  # 1 + 2 + 3
    assert module(torch.zeros(2), torch.tensor(0)).tolist() == [0, 0]


def test_scan_with_axes_and_directions():
    text = """(float[N, T, 3] x, float[N, 3] h0) => (last, all) {
        last, all = Scan<
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = body (float[N, 3] h, float[N, 3] row) => (next, out) {
                mixed = Sub(row, h)
                next = Tanh(mixed)
                out = Neg(next)
            }
        >(h0, x)
    }"""
    samples = [floats(2, 5, 3), floats(2, 3)], [floats(4, 2, 3), floats(4, 3)]
    assert_all_forms_agree(parse(text), *samples)
