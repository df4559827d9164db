"""The operators on a GPU, against the CPU's results."""

import pytest
import torch

from support.cases import ON_A_GPU, each_case, each_trainable, each_trainable_op, make_case
from support.gradients import assert_near, gradients, gradients_of, operators_run_by
from support.samples import DTYPES

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("exact_gpu_arithmetic")]


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_outputs(name, dtype):
    ragged = make_case(name, 9, 7, 19, 21)
    for case in (ragged, ragged.without_lengths()):
        outputs = case.apply(case.tensors(dtype, "cuda"))
        assert all(output.is_cuda for output in outputs)
        assert_near(outputs, case.run(torch.float64))


@each_trainable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradients(name, dtype):
    ragged = make_case(name, 9, 7, 19, 21)
    for case in (ragged, ragged.without_lengths()):
        assert_near(gradients(case, dtype, device="cuda"), gradients(case, torch.float64))


@pytest.mark.parametrize("name", ["lstm", "lstm-busy", "gru"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lengths_may_stay_on_the_cpu(name, dtype):
    case = make_case(name).with_lengths([2, 0, 3]).rounded(dtype)
    tensors = case.tensors(dtype, "cuda") | {"sequence_lens": case.inputs["sequence_lens"]}
    assert_near(case.apply(tensors), case.run(torch.float64))


@pytest.mark.parametrize("name", ["lstm", "rnn", "nn_lstm", "nn_gru", "nn_rnn"])
def test_plain_layers_get_cudnn(name):
    called = operators_run_by(lambda: gradients(make_case(name), device="cuda"))
    assert {"aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"} <= set(called)


def test_the_portable_loop_does_not_synchronise():
    case = make_case("lstm-busy").without_lengths()
    tensors = case.tensors(device="cuda", grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients_of(case.apply(tensors), tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(found, gradients(case, torch.float64))


@each_trainable_op
def test_compiled_training(name):
    torch.compiler.reset()
    case = make_case(name)
    tensors = case.tensors(device="cuda", grad=True)
    outputs = torch.compile(case.apply, fullgraph=True, backend="aot_eager")(tensors)
    assert_near(gradients_of(outputs, tensors), gradients(case, torch.float64))
