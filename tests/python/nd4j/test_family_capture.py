"""`onnxrnn.nd4j` under TorchScript, torch.export and torch.compile, at sizes they never saw."""

import io

import pytest
import torch

import onnxrnn
from nd4j.nd4j_calls import CASES, FULL
from support.comparison import assert_same, results_and_gradients
from support.marks import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning")

CAPTURED = [*FULL, "lstm_block-NST", "lstm_block-NTS", "lstm_block-long-limit", "sru_bi-plain"]
# On both sides of lstm_block's max_length, and of the example's sizes.
OTHER_SIZES = [{"T": 9, "N": 5}, {"T": 2, "N": 2}, {"T": 1, "N": 1}]


class Caller(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.function = getattr(onnxrnn.nd4j, case.function)
        self.options = case.options

    def forward(self, inputs):
        return self.function(**inputs, **self.options)


def check_at_other_sizes(captured, case, sizes=OTHER_SIZES):
    for size in sizes:
        inputs = case.inputs(**size)
        actual = results_and_gradients(lambda **tensors: captured(tensors), inputs)
        assert_same(actual, results_and_gradients(case.expect, inputs), torch.float64)


@needs_torchscript
@pytest.mark.parametrize("name", CASES)
def test_script(name):
    case, file = CASES[name], io.BytesIO()
    scripted = torch.jit.script(getattr(onnxrnn.nd4j, case.function))
    check_at_other_sizes(lambda inputs: scripted(**inputs, **case.options), case)

    torch.jit.save(scripted, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    # torch saves a function without its defaults.
    defaults = {argument.name: argument.default_value for argument in scripted.schema.arguments}
    inputs = case.inputs()
    assert_same(loaded(**defaults | inputs | case.options), case.expect(**inputs), torch.float64)


@needs_torchscript
@pytest.mark.parametrize("name", CAPTURED)
def test_trace(name):
    case = CASES[name]
    check_at_other_sizes(torch.jit.trace(Caller(case), (case.inputs(),)), case)


@pytest.mark.parametrize("name", CAPTURED)
def test_export(name):
    case = CASES[name]
    dims = {"T": torch.export.Dim("T"), "N": torch.export.Dim("N")}
    dynamic = {
        argument: {axis: dims[size] for axis, size in enumerate(shape) if size in dims}
        for argument, shape in case.shapes().items()
    }
    program = torch.export.export(Caller(case), (case.inputs(),), dynamic_shapes=(dynamic,))
    check_at_other_sizes(program.module(), case)


@pytest.mark.parametrize("name", FULL)
@pytest.mark.quick("lstm_block", "sru")
def test_compile(name):
    torch.compiler.reset()
    compiled = torch.compile(Caller(FULL[name]), fullgraph=True, backend="aot_eager")
    check_at_other_sizes(compiled, FULL[name], OTHER_SIZES[:1])
