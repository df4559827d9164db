"""A `torch.nn` layer and its replacement with the same weights, and inputs for both."""

import itertools

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import onnxrnn
from support.comparison import assert_same, float_leaves, gradients_of

ignore_onednn = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 3}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
}
DEEP = {"num_layers": 2, "bidirectional": True}
OPTION_GRID = [
    dict(zip(("num_layers", "bias", "batch_first", "bidirectional"), values, strict=True))
    for values in itertools.product([1, 3], *[[True, False]] * 3)
]


def describe(options):
    return ",".join(f"{name}={int(value)}" for name, value in options.items())


def make_pair(kind, I=5, H=7, dtype=torch.float64, **options):
    """Our layer and torch's, each initialised from the same seed."""
    name, own_options = KINDS[kind]
    layers = []
    for package in (onnxrnn.nn, torch.nn):
        torch.manual_seed(0)
        layers.append(getattr(package, name)(I, H, **own_options | options, dtype=dtype))
    return layers


def make_inputs(layer, T=4, N=3, requires_grad=False):
    """x and hx for a layer. They are unbatched if N is None."""
    generator = torch.Generator().manual_seed(2)
    weight = next(layer.parameters())

    def draw(*shape):
        values = torch.randn([size for size in shape if size is not None], generator=generator)
        return values.to(weight.detach()).requires_grad_(requires_grad)

    x = draw(N, T, layer.input_size) if layer.batch_first else draw(T, N, layer.input_size)
    count = layer.num_layers * (1 + layer.bidirectional)
    h = draw(count, N, layer.proj_size or layer.hidden_size)
    return x, (h, draw(count, N, layer.hidden_size)) if layer.mode == "LSTM" else h


def pack(layer, x, lengths, enforce_sorted=False):
    return pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted)


def outcome(layer, call, *inputs):
    """The results of call(layer), then the gradients of `inputs` and of the layer's parameters."""
    torch.manual_seed(3)
    results = float_leaves(call(layer))
    return results + gradients_of(results, float_leaves([*inputs, *layer.parameters()]))


def assert_agree(ours, theirs, call, *inputs):
    expected = outcome(theirs, call, *inputs)
    assert_same(outcome(ours, call, *inputs), expected, expected[0].dtype)


def row_by_row(layer, x, hx, lengths):
    """What `lengths` should give, from a torch.nn layer run on each row alone."""
    x = x if layer.batch_first else x.transpose(0, 1)
    outputs, finals = [], []
    for n, length in enumerate(lengths.tolist()):
        states = [state[:, n] for state in float_leaves(hx)]
        if length == 0:
            y = x.new_zeros(0, (1 + layer.bidirectional) * states[0].size(1))
            final = [torch.zeros_like(state) for state in states]
        else:
            y, final = layer(x[n, :length], tuple(states) if len(states) == 2 else states[0])
        outputs.append(torch.nn.functional.pad(y, (0, 0, 0, x.size(1) - length)))
        finals.append(float_leaves(final))
    states = [torch.stack(rows, 1) for rows in zip(*finals, strict=True)]
    return torch.stack(outputs, 0 if layer.batch_first else 1), *states
