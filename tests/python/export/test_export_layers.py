"""`onnxrnn.nn` and `inference_lstm` as real recurrent nodes, judged by `torch.nn`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

import onnxrnn
from support.exporting import EXPORTERS, export, recurrent_nodes, run_exported
from support.marks import needs_torchscript

I, H = 3, 5
pytestmark = pytest.mark.filterwarnings("error:onnxrnn.accelerate left")


def assert_close(outputs, expected):
    torch.testing.assert_close(outputs, tree_leaves(expected), rtol=0, atol=1e-5)


def initial_state(layer, N):
    state = torch.randn(2, layer.num_layers * (1 + layer.bidirectional), N, H)
    return tuple(state.clone() for state in state) if layer.mode == "LSTM" else state[0].clone()


class Layers(nn.ModuleList):
    """Runs each layer three ways: from zeros, from a given state, and with lengths too."""

    def inputs(self, T, N):
        lengths = torch.randint(1, T + 1, (N,))
        return tree_leaves([torch.randn(T, N, I), lengths, [initial_state(x, N) for x in self]])

    def forward(self, x, lengths, *states):
        states, outputs = iter(states), []
        for layer in self:
            own = x.transpose(0, 1) if layer.batch_first else x
            state = (next(states), next(states)) if layer.mode == "LSTM" else next(states)
            outputs += [layer(own), layer(own, state), self.ragged(layer, own, state, lengths)]
        return tree_leaves(outputs)

    @staticmethod
    def ragged(layer, x, state, lengths):
        if layer.__module__.startswith("onnxrnn"):
            return layer(x, state, lengths=lengths)
        first = layer.batch_first
        y, final = layer(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), state)
        return rnn.pad_packed_sequence(y, first, total_length=x.size(int(first)))[0], final


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_layers_with_dynamic_steps_and_batch(exporter, tmp_path):
    torch.manual_seed(0)
    original = Layers(
        [
            nn.LSTM(I, H, num_layers=2, bidirectional=True, batch_first=True, dropout=0.5),
            nn.LSTM(I, H, bias=False),
            nn.GRU(I, H, num_layers=2, bidirectional=True),
            nn.GRU(I, H, bias=False, batch_first=True),
            nn.RNN(I, H, nonlinearity="relu", bidirectional=True),
            nn.RNN(I, H, batch_first=True),
        ]
    ).eval()
    example = original.inputs(4, 3)
    axes = [{0: "T", 1: "N"}, {0: "N"}, *({1: "N"} for _ in example[2:])]
    model = export(exporter, onnxrnn.accelerate(copy.deepcopy(original)), example, tmp_path, axes)
    assert len(recurrent_nodes(model.graph)) == 3 * sum(layer.num_layers for layer in original)
    for inputs in (original.inputs(7, 6), original.inputs(1, 1)):
        assert_close(run_exported(model, inputs), original(*inputs))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_weights_become_initializers(exporter, tmp_path):
    # PyTorch's own optimiser, which a plain dynamo export runs, folds only small tensors.
    original = nn.LSTM(I, H if exporter == "dynamo" else 260, bidirectional=True).eval()
    x = torch.randn(4, I)  # unbatched
    model = export(exporter, onnxrnn.accelerate(copy.deepcopy(original)), [x], tmp_path)
    (node,) = recurrent_nodes(model.graph)
    assert set(node.input[1:4]) <= {tensor.name for tensor in model.graph.initializer}
    assert model.ByteSize() < 4 * sum(map(torch.numel, original.parameters())) + 20_000
    assert_close(run_exported(model, [x]), original(x))


@needs_torchscript
def test_a_traced_layer(tmp_path):
    original, x = nn.GRU(I, H).eval(), torch.randn(4, 2, I)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = onnxrnn.accelerate(copy.deepcopy(original))

        def forward(self, x):
            return self.layer(x)

    model = export("torchscript", torch.jit.trace(Model().eval(), x), [x], tmp_path)
    assert_close(run_exported(model, [x]), original(x))


class OneBias(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        w, r, _, bias_hh = self.layer.parameters()
        return torch.ops.onnxrnn.nn_gru(x, None, None, w, r, None, bias_hh)


def test_a_missing_bias_is_zero(tmp_path):
    original, x = nn.GRU(I, H), torch.randn(4, 2, I)
    nn.init.zeros_(original.bias_ih_l0)
    model = export("to_onnx", OneBias(original), [x], tmp_path)
    assert_close(run_exported(model, [x]), original(x))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_projection_is_folded_into_the_node(exporter, tmp_path):
    original = nn.LSTM(I, H, 2, bidirectional=True, proj_size=2).eval()
    layer = onnxrnn.accelerate(copy.deepcopy(original))
    model = export(exporter, layer, [torch.randn(4, 2, I)], tmp_path, [{0: "T", 1: "N"}])
    assert [node.op_type for node in model.graph.node].count("LSTM") == 2
    x = torch.randn(7, 3, I)
    assert_close(run_exported(model, [x]), original(x))


class Projected(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, h, c, lengths, mask):
        from_state = self.layer(x, (h, c)), self.layer(x, (h, c), lengths, mask=mask)
        return *from_state, self.layer(x, None, lengths, resets=mask)


def test_a_projection_with_states_lengths_and_flags(tmp_path):
    original = nn.LSTM(I, H, bidirectional=True, batch_first=True, proj_size=2).eval()
    module = Projected(onnxrnn.accelerate(copy.deepcopy(original)))

    def inputs(N, T):
        states = torch.randn(2, N, 2), torch.randn(2, N, H)
        return torch.randn(N, T, I), *states, torch.arange(N) + 1, torch.rand(N, T) < 0.6

    axes = [{0: "N", 1: "T"}, {1: "N"}, {1: "N"}, {0: "N"}, {0: "N", 1: "T"}]
    model, given = export("to_onnx", module, inputs(2, 4), tmp_path, axes), inputs(3, 6)
    results = run_exported(model, given)
    assert_close(results[:3], original(given[0], given[1:3]))
    assert_close(results, module(*given))


class Renamed(nn.LSTM):
    pass


class WithOwnForward(nn.LSTM):
    def forward(self, x):
        return super().forward(x.relu())


@pytest.mark.filterwarnings("error:onnxrnn.accelerate")  # which the user did not call
def test_a_projection_that_stays_torchs_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="torch's own LSTM with a proj_size"):
        export("to_onnx", WithOwnForward(I, H, proj_size=2), [torch.randn(4, 2, I)], tmp_path)


@pytest.mark.parametrize("kind", [nn.LSTM, Renamed])
def test_torchs_own_layer_with_a_projection(kind, tmp_path):
    layer, x = kind(I, H, proj_size=2), torch.randn(4, 2, I)
    assert_close(run_exported(export("to_onnx", layer, [x], tmp_path), [x]), layer(x))
    assert type(layer) is kind


class InferenceLstms(nn.ModuleList):
    def forward(self, *inputs):
        outputs = []
        for i, layer in enumerate(self):
            tensors = [*inputs[3 * i : 3 * i + 3], *layer.parameters()]
            options = (layer.num_layers, layer.bias, layer.batch_first, layer.bidirectional)
            outputs += torch.ops.onnxrnn.inference_lstm(tensors, *options)
        return outputs


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_inference_lstm(exporter, tmp_path):
    deep = nn.LSTM(I, H, num_layers=3, bidirectional=True, batch_first=True)
    module = InferenceLstms([deep, nn.LSTM(I, H, bias=False)]).eval()

    def inputs(T, N):
        shapes = (N, T, I), (T, N, I)
        return [(torch.randn(x), initial_state(f, N)) for x, f in zip(shapes, module, strict=True)]

    states = [{1: "N"}, {1: "N"}]
    axes = [{0: "N", 1: "T"}, *states, {0: "T", 1: "N"}, *states]
    model = export(exporter, module, tree_leaves(inputs(4, 3)), tmp_path, axes)
    assert len(recurrent_nodes(model.graph)) == 4
    other = inputs(7, 2)
    expected = [layer(*each) for layer, each in zip(module, other, strict=True)]
    assert_close(run_exported(model, tree_leaves(other)), expected)
