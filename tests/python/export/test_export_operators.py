"""Each operator as one node, through every exporter, judged by ONNX Runtime and the NumPy model."""

import math

import numpy as np
import onnx
import pytest
import torch
from hypothesis import Phase, assume, given, settings

import onnxrnn
from support.exporting import EXPORTERS, attributes_of, export, recurrent_nodes, run_exported
from support.marks import needs_torchscript
from support.samples import KINDS, OUTPUTS, assert_matches, make_busy_call, make_call
from support.strategies import calls

WEIGHTS = ("W", "R", "B", "P")


class Calls(torch.nn.Module):
    """Several calls in one module, as each export takes seconds. It stores what `stored` names."""

    def __init__(self, calls, stored=WEIGHTS, dtype=torch.float32):
        super().__init__()
        self.calls, self.stored = calls, stored
        for i, call in enumerate(calls):
            for name, tensor in call.tensors(dtype).items():
                if name in stored:
                    self.register_buffer(f"{name}{i}", tensor)

    def inputs(self, dtype=torch.float32):
        tensors = (call.tensors(dtype) for call in self.calls)
        return [x for each in tensors for name, x in each.items() if name not in self.stored]

    def expected(self):
        return [output for call in self.calls for output in call.expected()]

    def forward(self, *inputs):
        inputs, outputs = iter(inputs), []
        for i, call in enumerate(self.calls):
            tensors = {
                name: getattr(self, f"{name}{i}") if name in self.stored else next(inputs)
                for name in call.inputs
            }
            outputs += call.apply(tensors)
        return tuple(outputs)


def check(exporter, calls, folder, stored=WEIGHTS, **options):
    module = Calls(calls, stored).eval()
    model = export(exporter, module, module.inputs(), folder, **options)
    outputs = iter(run_exported(model, module.inputs()))
    for call in calls:
        try:
            assert_matches([next(outputs) for _ in OUTPUTS[call.kind]], call.expected())
        except AssertionError as error:
            error.add_note(repr(call))
            raise
    return recurrent_nodes(model.graph)


@pytest.fixture(scope="module")
def random_calls():
    drawn = []

    @settings(max_examples=150, phases=[Phase.generate])
    @given(calls())
    def draw(call):
        assume(call.is_well_conditioned(torch.float32))
        drawn.append(call)

    draw()
    return drawn


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.quick("torchscript")
def test_random_calls(exporter, random_calls, tmp_path):
    # The translation is shared, so the fastest exporter takes most of the calls.
    chosen = random_calls if exporter == "torchscript" else random_calls[::6]
    check(exporter, chosen, tmp_path)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_steps_and_batch_are_dynamic(exporter, tmp_path):
    def module(T, N):
        batch_first = [make_busy_call(kind, T, N) for kind in KINDS]
        last = make_busy_call("lstm", T, N, return_sequences=False)
        return Calls([*batch_first, last], stored=()).eval()

    example = module(4, 3)
    by_name = {"X": {0: "N", 1: "T"}} | {name: {} for name in WEIGHTS}
    axes = [by_name.get(name, {0: "N"}) for call in example.calls for name in call.inputs]
    model = export(exporter, example, example.inputs(), tmp_path, axes)
    types = [node.op_type for node in recurrent_nodes(model.graph)]
    assert types == ["LSTM", "GRU", "RNN", "LSTM"]
    for other in (module(9, 5), module(1, 1)):
        assert_matches(run_exported(model, other.inputs()), other.expected())


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_attributes_leave_a_runtime_no_choice(exporter, tmp_path):
    both = {"direction": "bidirectional"}
    written = [
        (
            make_call("lstm", activations=["hardsigmoid", "AFFINE", "Elu"]),
            {
                "activations": [b"HardSigmoid", b"Affine", b"Elu"],
                "activation_alpha": pytest.approx([0.2, 1, 1]),
                "activation_beta": [0.5, 0],
            },
        ),
        (
            make_call("gru", activations=["Sigmoid", "Elu"], activation_alpha=[0.5, 9.0]),
            {"activation_alpha": [0.5], "activation_beta": None},
        ),
        (
            make_call("rnn", activations=["Tanh", "Elu"], activation_alpha=[9.0, 0.5], **both),
            {"activation_alpha": [0.5, 0.5]},
        ),
        (
            make_call("rnn", activations=["leakyrelu", "Tanh"]),
            {"activations": [b"LeakyRelu"], "activation_alpha": pytest.approx([0.01])},
        ),
        (make_call("rnn", activations=["ThresholdedRelu"], clip=1.0), {"clip": 1}),
        (make_call("gru", clip=math.inf, H=6), {"clip": None, "hidden_size": 6}),
        (make_call("gru", clip=1e300), {"clip": None}),
        (make_call("lstm", clip=0.5, input_forget=True), {"clip": 0.5, "input_forget": 1}),
    ]
    nodes = check(exporter, [call for call, _ in written], tmp_path)
    for node, (_, expected) in zip(nodes, written, strict=True):
        attributes = attributes_of(node)
        assert {name: attributes.get(name) for name in expected} == expected


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_call_on_constants_is_not_folded_by_an_evaluator_that_ignores_clip(exporter, tmp_path):
    class Shifted(Calls):
        def forward(self, shift):
            return tuple(output + shift for output in super().forward()[:6:2])

    chosen = [make_call(kind, optional=(), clip=0.25) for kind in ("gru", "rnn", "lstm")]
    module, shift = Shifted(chosen, stored=("X", *WEIGHTS)).eval(), [torch.zeros(1)]
    model = export(exporter, module, shift, tmp_path)
    assert_matches(run_exported(model, shift), module.expected()[:6:2])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_each_dtype(exporter, tmp_path):
    call = make_busy_call("lstm")
    dtypes = (torch.float16, torch.bfloat16)

    class EachHalfType(torch.nn.ModuleList):
        def forward(self, *inputs):
            return [
                output.float()
                for part, dtype in zip(self, dtypes, strict=True)
                for output in part(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
            ]

    module = EachHalfType(Calls([call], dtype=dtype) for dtype in dtypes).eval()
    inputs = module[0].inputs()
    outputs = run_exported(export(exporter, module, inputs, tmp_path), inputs)
    for i, dtype in enumerate(dtypes):
        for output, expected in zip(outputs[3 * i : 3 * i + 3], call.expected(dtype), strict=True):
            np.testing.assert_allclose(output, expected, rtol=0, atol=torch.finfo(dtype).eps * 2)


def test_float64_stays_float64(tmp_path):
    call = make_busy_call("gru")
    module = Calls([call], dtype=torch.float64)
    inputs = module.inputs(torch.float64)
    model = export("to_onnx", module, inputs, tmp_path)
    assert_matches(onnxrnn.convert(model)(*inputs), call.expected())  # ONNX Runtime has no float64


@pytest.mark.parametrize(
    ("exporter", "opset"),
    [
        ("dynamo", 22),
        *(pytest.param("torchscript", n, marks=needs_torchscript) for n in (9, 12, 13, 17)),
    ],
)
def test_other_opsets(exporter, opset, tmp_path):
    chosen = [make_busy_call(kind, return_sequences=kind != "gru") for kind in KINDS]
    check(exporter, chosen, tmp_path, opset_version=opset)
    assert onnx.load(tmp_path / "exported.onnx").opset_import[0].version == opset


class Scriptable(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.W, self.R = (torch.nn.Parameter(call.tensors()[name]) for name in "WR")

    def forward(self, x):
        return torch.ops.onnxrnn.gru(
            x, self.W, self.R, activations="Sigmoid,Elu", activation_alpha=[0.5], clip=0.75
        )


@needs_torchscript
def test_a_scripted_module(tmp_path):
    attributes = {"activations": ["Sigmoid", "Elu"], "activation_alpha": [0.5], "clip": 0.75}
    call = make_call("gru", optional=(), **attributes)
    inputs = [call.tensors()["X"]]
    model = export("torchscript", torch.jit.script(Scriptable(call)), inputs, tmp_path)
    assert_matches(run_exported(model, inputs), call.expected())


class WithoutNode(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        if self.name == "sru":
            return torch.ops.onnxrnn.sru(x, torch.ones(1, 9, 3))
        return torch.ops.onnxrnn.extended_lstm(x, torch.ones(8, 3), torch.ones(8, 2))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_operator_without_a_node_is_refused(exporter, tmp_path):
    name = "extended_lstm" if exporter == "to_onnx" else "sru"  # they share the translation
    with pytest.raises(RuntimeError, match=f"{name} cannot be exported: it has no ONNX node"):
        export(exporter, WithoutNode(name).eval(), [torch.ones(4, 2, 3)], tmp_path)
