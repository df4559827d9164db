"""Modules that call the operators, under TorchScript, torch.export, torch.fx and torch.compile."""

import inspect

import pytest
import torch
from torch import Tensor

import onnxrnn
from support.marks import needs_torchscript
from support.processes import run_python
from support.samples import KINDS, assert_matches, make_call

ATTRIBUTES = {
    "lstm": {
        "direction": "bidirectional",
        "activations": ["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "Elu", "Tanh"],
        "activation_alpha": [0.25, 0.5],
        "clip": 1.5,
        "input_forget": True,
    },
    "gru": {"direction": "reverse", "linear_before_reset": True, "return_sequences": False},
    "rnn": {"layout": 1, "activations": ["Relu"], "hidden_size": 7},
}
WEIGHTS = {kind: make_call(kind, optional=["B"], **ATTRIBUTES[kind]) for kind in KINDS}
OTHER_SIZES = [(9, 6), (1, 1), (40, 2)]


class Layers(torch.nn.Module):
    """The three layers side by side, through the functions and through `torch.ops`."""

    def __init__(self):
        super().__init__()
        for kind, call in WEIGHTS.items():
            for name in "WRB":
                setattr(self, f"{kind}_{name}", torch.nn.Parameter(call.tensors()[name]))

    def forward(self, x: Tensor, lengths: Tensor, h: Tensor):
        y, last_h, last_c = onnxrnn.lstm(
            *(x, self.lstm_W, self.lstm_R, self.lstm_B, lengths),
            initial_c=h,
            direction="bidirectional",
            activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "Elu", "Tanh"],
            activation_alpha=[0.25, 0.5],
            clip=1.5,
            input_forget=True,
        )
        gru = torch.ops.onnxrnn.gru(
            *(x, self.gru_W, self.gru_R, self.gru_B, lengths, h[:1]),
            direction="reverse",
            linear_before_reset=True,
            return_sequences=False,
        )
        rnn = onnxrnn.rnn(
            *(x.transpose(0, 1), self.rnn_W, self.rnn_R, self.rnn_B),
            layout=1,
            activations=["Relu"],
            hidden_size=7,
        )
        return y, last_h, last_c, gru[0], gru[1], rnn[0], rnn[1]


def example(T=4, N=3):
    """Inputs for `Layers`, and the outputs that the NumPy model gives."""
    data = make_call("lstm", T, N, direction="bidirectional", seed=T)
    x, lengths, h = (data.inputs[name] for name in ("X", "sequence_lens", "initial_h"))
    expected = [
        *WEIGHTS["lstm"].with_inputs(X=x, sequence_lens=lengths, initial_c=h).expected(),
        *WEIGHTS["gru"].with_inputs(X=x, sequence_lens=lengths, initial_h=h[:1]).expected(),
        *WEIGHTS["rnn"].with_inputs(X=x.swapaxes(0, 1)).expected(),
    ]
    return tuple(data.tensors()[name] for name in ("X", "sequence_lens", "initial_h")), expected


def assert_right_at_other_sizes(module):
    for sizes in OTHER_SIZES:
        inputs, expected = example(*sizes)
        assert_matches(module(*inputs), expected)


def operators_in(graph):
    names = (str(node.target).removesuffix(".default") for node in graph.nodes)
    return [name.removeprefix("onnxrnn.") for name in names if name.startswith("onnxrnn.")]


def export(strict=False):
    T, N = torch.export.Dim("T"), torch.export.Dim("N")
    shapes = ({0: T, 1: N}, {0: N}, {1: N})
    return torch.export.export(Layers(), example()[0], dynamic_shapes=shapes, strict=strict)


LOAD_AND_RUN = """
import sys, torch, onnxrnn
for path in sys.argv[2:]:
    module = torch.export.load(path).module() if path.endswith(".pt2") else torch.jit.load(path)
    torch.save([module(*inputs) for inputs in torch.load(sys.argv[1])], path + ".results")
"""


def assert_right_in_a_new_process(folder, *names):
    inputs, expected = zip(*(example(*sizes) for sizes in OTHER_SIZES), strict=True)
    torch.save(inputs, folder / "inputs")
    run_python("-c", LOAD_AND_RUN, folder / "inputs", *(folder / name for name in names))
    for name in names:
        for outputs, wanted in zip(torch.load(folder / f"{name}.results"), expected, strict=True):
            assert_matches(outputs, wanted)


@needs_torchscript
@pytest.mark.slow
def test_script_and_trace_in_a_new_process(tmp_path):
    modules = {
        "scripted.pt": torch.jit.script(Layers()),
        "traced.pt": torch.jit.trace(Layers(), example()[0]),
        "frozen.pt": torch.jit.freeze(torch.jit.script(Layers().eval())),
    }
    for name, module in modules.items():
        for kind in KINDS:
            assert len(module.inlined_graph.findAllNodes(f"onnxrnn::{kind}")) == 1
        module.save(tmp_path / name)
    assert_right_in_a_new_process(tmp_path, *modules)


@pytest.mark.slow
def test_export_in_a_new_process(tmp_path):
    programs = {
        "plain.pt2": export(),
        "strict.pt2": export(strict=True),
        "decomposed.pt2": export().run_decompositions(),
    }
    for name, program in programs.items():
        assert operators_in(program.graph) == list(KINDS), name
        torch.export.save(program, tmp_path / name)
    assert_right_in_a_new_process(tmp_path, *programs)


def test_symbolic_trace():
    module = torch.fx.symbolic_trace(Layers())
    assert operators_in(module.graph) == list(KINDS)
    assert_right_at_other_sizes(module)


def test_compile_without_a_graph_break():
    with torch.no_grad():
        assert_right_at_other_sizes(
            torch.compile(Layers(), backend="aot_eager", fullgraph=True, dynamic=True)
        )


@needs_torchscript
@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_script_on_their_own(kind):
    scripted = torch.jit.script(getattr(onnxrnn, kind))
    for call in (make_call(kind, optional=[]), make_call(kind, **ATTRIBUTES[kind])):
        assert_matches(scripted(**call.tensors(), **call.attributes), call.expected())
    with pytest.raises(torch.jit.Error, match="must be one name"):
        scripted(**call.tensors(), activations=["Sigmoid,Tanh"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_functions_have_the_operators_arguments_and_defaults(kind):
    schema = getattr(torch.ops.onnxrnn, kind).default._schema
    expected = {
        argument.name: argument.default_value
        if argument.has_default_value()
        else inspect.Parameter.empty
        for argument in schema.arguments
    }
    expected["activations"] = None
    parameters = inspect.signature(getattr(onnxrnn, kind)).parameters
    assert [(name, p.default) for name, p in parameters.items()] == list(expected.items())
