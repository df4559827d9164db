"""Tools that worked on a model before `accelerate`, and `restore` for those that cannot after."""

import copy

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import onnxrnn
from support.comparison import assert_same
from support.forms import expected_outputs
from support.marks import needs_torchscript


class Named(nn.GRU):
    def __init__(self):
        super().__init__(3, 4, 2, bidirectional=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = Named(), nn.LSTMCell(8, 5)

    def forward(self, x):
        y, _ = self.gru(x)
        return self.cell(y[-1])[0]


def pair(kind=Model):
    stock = kind().eval()
    return stock, onnxrnn.accelerate(copy.deepcopy(stock))


def test_flop_counts_are_torchs():
    counts = []
    for model in pair():
        with FlopCounterMode(display=False) as counter:
            y = model(torch.rand(20, 2, 3))
            forward = counter.get_total_flops()
            y.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[1][0] == counts[0][0] > 0
    assert counts[1][1] == pytest.approx(counts[0][1], rel=0.02)  # torch skips the first state's


def test_symbolic_trace_keeps_the_layers_whole():
    (stock, ours), x = pair(), torch.rand(4, 2, 3)
    traced = torch.fx.symbolic_trace(ours)
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["gru", "cell"]
    assert_same(traced(x), stock(x))
    assert_same(onnxrnn.restore(traced)(x), stock(x))


class Packing(Model):
    def forward(self, x, lengths):
        return pad_packed_sequence(self.gru(pack_padded_sequence(x, lengths))[0])[0]


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_packed_sequences_export_to_onnx(tmp_path):
    (stock, ours), x, path = pair(Packing), torch.rand(4, 2, 3), tmp_path / "out.onnx"
    torch.onnx.export(ours, (x, torch.tensor([4, 2])), path, dynamo=False)
    lengths = torch.tensor([4, 3])
    assert_same(expected_outputs(onnx.load(path), [x.numpy(), lengths.numpy()]), stock(x, lengths))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantize_dynamic_warns_and_works_after_restore():
    quantize = pytest.importorskip("torch.ao.quantization").quantize_dynamic
    model = onnxrnn.accelerate(nn.Sequential(nn.LSTM(3, 4)))
    with pytest.warns(UserWarning, match="onnxrnn.restore"):
        quantize(model)
    assert "quantized" in type(quantize(onnxrnn.restore(model))[0]).__module__


def test_restore_brings_back_each_class_in_place():
    model, x = Model(), torch.rand(4, 2, 3)
    parametrizations.weight_norm(model.cell, "weight_hh")
    expected, parameters = model(x), list(model.parameters())
    assert onnxrnn.restore(onnxrnn.accelerate(model)) is model
    assert type(model.gru) is Named and not isinstance(model.cell, onnxrnn.nn.LSTMCell)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(model(x), expected)
    with pytest.warns(UserWarning, match="left 'gru', a FrozenRNN"):
        onnxrnn.restore(onnxrnn.freeze(model))


def test_symbolic_trace_with_only_the_state_traced():
    class FromState(Model):
        def forward(self, h):
            return self.cell(self.gru(torch.ones(2, 1, 3), h)[0][-1])[0]

    (stock, ours), h = pair(FromState), torch.rand(4, 1, 4)
    assert_same(torch.fx.symbolic_trace(ours)(h), stock(h))


def test_a_cell_keeps_its_states_precision_under_autocast():
    (stock, ours), x, h = pair(), torch.rand(2, 8), torch.rand(2, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(ours.cell(x, (h, h)), stock.cell(x, (h, h)))
