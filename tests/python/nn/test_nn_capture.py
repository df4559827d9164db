"""`onnxrnn.nn` under TorchScript, torch.export and torch.compile, at sizes they never saw."""

import io

import pytest
import torch
from torch import Tensor
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import onnxrnn
from nn.layer_pairs import (
    DEEP,
    KINDS,
    assert_agree,
    describe,
    ignore_onednn,
    make_inputs,
    make_pair,
    outcome,
    row_by_row,
)
from support.comparison import assert_same
from support.marks import IS_OLDEST_TORCH, needs_torchscript

pytestmark = [
    ignore_onednn,
    pytest.mark.filterwarnings("ignore:.*torch.jit", "error::torch.jit.TracerWarning"),
]
each_kind = pytest.mark.parametrize("kind", KINDS)
each_shape = pytest.mark.parametrize(
    "options", [{"bias": False}, DEEP | {"batch_first": True}], ids=describe
)


def inputs_with_lengths(layer, T=4, N=3):
    return *make_inputs(layer, T, N), (torch.arange(N) * 2 + 1) % (T + 1)


def check_at_other_sizes(captured, theirs, sizes=((7, 5), (1, 1))):
    for T, N in sizes:
        inputs = inputs_with_lengths(theirs, T, N)
        actual = outcome(captured, lambda layer, inputs=inputs: layer(*inputs))
        expected = outcome(theirs, lambda layer, inputs=inputs: row_by_row(layer, *inputs))
        assert_same(actual, expected, torch.float64)


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


class BothCalls(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, lengths: Tensor):
        output, final = self.layer(x)
        packed, final = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False), final)
        return output, pad_packed_sequence(packed)[0], final


@needs_torchscript
@each_kind
@each_shape
def test_script(kind, options):
    ours, theirs = make_pair(kind, **options)
    loaded = reloaded(torch.jit.script(ours))
    check_at_other_sizes(loaded, theirs)
    row, _ = make_inputs(ours, N=None)
    assert_agree(loaded, theirs, lambda layer: layer(row))


@needs_torchscript
@each_kind
def test_script_of_a_model_that_passes_tensors_and_packed_sequences(kind):
    ours, theirs = map(BothCalls, make_pair(kind, dropout=0.5, **DEEP))
    layer = ours.layer
    x, lengths = make_inputs(layer)[0], torch.tensor([2, 4, 1])
    loaded = reloaded(torch.jit.script(ours))
    assert ours.layer is layer
    for training in (True, False):
        assert_agree(loaded.train(training), theirs.train(training), lambda m: m(x, lengths))


@needs_torchscript
def test_a_script_follows_its_parameters():
    ours, theirs = make_pair("lstm")
    ours._parameters["weight_hh_l0"] = torch.nn.Parameter(torch.zeros_like(ours.weight_hh_l0))
    scripted = torch.jit.script(ours)
    for script in (scripted, reloaded(scripted)):
        theirs.reset_parameters()
        script.load_state_dict(theirs.state_dict())
        check_at_other_sizes(script, theirs)


@needs_torchscript
def test_computed_weights_trace_but_do_not_script():
    ours, theirs = (parametrizations.weight_norm(m, "weight_hh_l0") for m in make_pair("gru"))
    with pytest.raises(RuntimeError, match="weight_hh_l0 is not a Parameter"):
        torch.jit.script(ours)
    x, _ = make_inputs(ours)
    assert_agree(torch.jit.trace(ours, x), theirs, lambda layer: layer(x))


@needs_torchscript
def test_a_model_scripts_before_and_after_accelerate():
    model = BothCalls(make_pair("lstm")[1])
    x, lengths = make_inputs(model.layer)[0], torch.tensor([2, 4, 1])
    before, after = torch.jit.script(model), torch.jit.script(onnxrnn.accelerate(model))
    assert "onnxrnn::nn_lstm" in str(after.inlined_graph)
    assert_agree(after, before, lambda script: script(x, lengths))


@needs_torchscript
@each_kind
@each_shape
def test_trace(kind, options):
    ours, theirs = make_pair(kind, **options)
    check_at_other_sizes(reloaded(torch.jit.trace(ours, inputs_with_lengths(ours))), theirs)


@needs_torchscript
def test_trace_through_a_packed_sequence():
    ours, theirs = map(BothCalls, make_pair("gru", **DEEP))
    traced = torch.jit.trace(ours, (make_inputs(ours.layer)[0], torch.tensor([2, 4, 1])))
    x, lengths = make_inputs(ours.layer, 7, 5)[0], torch.tensor([2, 7, 1, 6, 6])
    assert_agree(traced, theirs, lambda model: model(x, lengths))


@each_kind
@each_shape
@pytest.mark.quick("*-lstm", "*-gru")
def test_export(kind, options):
    ours, theirs = make_pair(kind, **options)
    T, N = torch.export.Dim("T"), torch.export.Dim("N")
    x = {0: N, 1: T} if ours.batch_first else {0: T, 1: N}
    hx = ({1: N}, {1: N}) if ours.mode == "LSTM" else {1: N}
    program = torch.export.export(
        ours, inputs_with_lengths(ours), dynamic_shapes=(x, hx, {0: N}), strict=kind == "lstm"
    )
    ops = [node for node in program.graph.nodes if str(node.target).startswith("onnxrnn.")]
    assert len(ops) == ours.num_layers
    file = io.BytesIO()
    torch.export.save(program, file)
    check_at_other_sizes(torch.export.load(file).module(), theirs)


@each_kind
@pytest.mark.quick("lstm", "gru")
def test_compile_into_one_graph_for_all_sizes(kind):
    ours, theirs = make_pair(kind, **DEEP)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    check_at_other_sizes(compiled, theirs, [(9, 6)])
    with torch.compiler.set_stance("fail_on_recompile"):
        check_at_other_sizes(compiled, theirs, [(2, 8)])


def test_a_compiled_layer_follows_a_replaced_parameter():
    ours, theirs = make_pair("gru")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    x, _ = make_inputs(ours)
    compiled(x)
    ours.weight_hh_l0 = theirs.weight_hh_l0 = torch.nn.Parameter(ours.weight_hh_l0.detach() * 2)
    assert_agree(compiled, theirs, lambda layer: layer(x))


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="cannot compile pad_packed_sequence")
def test_compile_of_a_model_that_packs():
    ours, theirs = map(BothCalls, make_pair("lstm"))
    torch.compiler.reset()
    x, lengths = make_inputs(ours.layer)[0], torch.tensor([2, 4, 1])
    assert_agree(torch.compile(ours, backend="eager"), theirs, lambda model: model(x, lengths))


class OwnGRU(onnxrnn.nn.GRU):
    pass


class Doubling(onnxrnn.nn.GRU):
    def forward(self, x: Tensor):
        return 2 * self._forward_tensor(x)[0], x


class Calling(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor):
        return self.layer(x)[0]


@needs_torchscript
@pytest.mark.parametrize("kind", [OwnGRU, Doubling])
def test_a_subclass_keeps_its_forward_in_a_script(kind):
    model, x = Calling(kind(3, 4)), torch.randn(5, 2, 3)
    scripted = torch.jit.script(model)
    assert_same([scripted(x), scripted.layer(x)[0]], [model(x)] * 2)
