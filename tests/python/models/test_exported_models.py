"""Typical recurrent models, as PyTorch's two exporters write them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxrnn
from support.forms import (
    assert_agrees,
    assert_all_forms_agree,
    back_in_onnx,
    floats,
    listed,
    tensors,
)
from support.marks import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters warn about every recurrent layer


class Tagger(nn.Module):
    """Embedding, packed lengths, a bidirectional stack and masked attention pooling."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.score = nn.Linear(10, 1)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False
        )
        packed, (h, _) = self.lstm(packed)
        y, _ = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
        is_padding = torch.arange(y.size(1))[None] >= lengths[:, None]
        weights = self.score(y).squeeze(-1).masked_fill(is_padding, -1e9).softmax(1)
        return (weights[..., None] * y).sum(1), torch.cat([h[-2], h[-1]], 1)

    @staticmethod
    def sample(batch, steps):
        rng = np.random.default_rng(steps)
        return [rng.integers(0, 20, (batch, steps)), rng.integers(1, steps + 1, batch)]


class Recogniser(nn.Module):
    """A convolutional front end, as for speech or text lines."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, 4, 3, stride=(1, 2), padding=1),
            nn.BatchNorm2d(4),
            nn.Hardswish(),
            nn.MaxPool2d(2),
        )
        self.gru = nn.GRU(16, 7, bidirectional=True)
        self.head = nn.Sequential(nn.LayerNorm(14), nn.Linear(14, 5), nn.LogSoftmax(-1))

    def forward(self, x):
        x = self.front(x.transpose(1, 2)[:, None])
        batch, channels, height, width = x.shape
        return self.head(self.gru(x.reshape(batch, channels * height, width).permute(2, 0, 1))[0])

    @staticmethod
    def sample(batch, steps):
        return [floats(batch, steps, 8)]


class Enhancer(nn.Module):
    """An encoder and decoder around an LSTM, with padding and cropping by the input's length."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(8, 12, 4, stride=2)
        self.norm = nn.GroupNorm(1, 6)
        self.lstm = nn.LSTM(6, 6)
        self.decoder = nn.Sequential(nn.PReLU(6), nn.ConvTranspose1d(6, 8, 4, stride=2))

    def forward(self, x):
        x = x.transpose(1, 2)
        encoded = self.norm(F.glu(self.encoder(F.pad(x, (2, 3), mode="reflect")), 1))
        y = self.lstm(encoded.permute(2, 0, 1))[0].permute(1, 2, 0)
        return self.decoder(y + encoded)[..., : x.size(-1)] * x, F.interpolate(y, scale_factor=2.0)

    sample = staticmethod(Recogniser.sample)


class Attender(nn.Module):
    """Causal self-attention over a plain RNN with a learned initial state."""

    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(1, 1, 8))
        self.rnn = nn.RNN(8, 8, nonlinearity="relu", batch_first=True)
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        batch, steps, _ = x.shape
        y, _ = self.rnn(x, self.start.expand(-1, batch, -1).contiguous())
        q, k, v = (t.view(batch, steps, 2, 4).transpose(1, 2) for t in self.project(y).chunk(3, -1))
        later = torch.arange(steps)[None] > torch.arange(steps)[:, None]
        weights = (q @ k.transpose(2, 3) / 2).masked_fill(later, -torch.inf).softmax(-1)
        mixed = F.gelu((weights @ v).transpose(1, 2).reshape(batch, steps, -1))
        return mixed[:, -1], mixed.flip(1).max(1).values

    sample = staticmethod(Recogniser.sample)


def check(network, path, **options):
    samples = network.sample(2, 16), network.sample(3, 27)
    torch.onnx.export(network, tensors(samples[0]), path, verbose=False, **options)
    module = assert_all_forms_agree(path, *samples, compile=options["opset_version"] >= 17)
    assert_agrees(path, module, network.sample(1, 9))

    if options["opset_version"] < 17 and isinstance(network, Tagger | Enhancer):
        assert_agrees(path, back_in_onnx(module, *samples), *samples)

    trainable = onnxrnn.convert(path, trainable=True)
    assert_agrees(path, trainable, *samples)
    sum(y.square().sum() for y in listed(trainable(*tensors(samples[1])))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in trainable.parameters())


def build(kind):
    torch.manual_seed(0)
    return kind().eval()


@needs_torchscript
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("kind", [Tagger, Recogniser, Enhancer, Attender])
@pytest.mark.quick("Attender-17")
def test_torchscript_exporter(kind, opset, tmp_path):
    axes = {"x": {0: "batch", 1: "steps"}} | ({"lengths": {0: "batch"}} if kind is Tagger else {})
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": opset}
    check(build(kind), tmp_path / "model.onnx", dynamo=False, **options)


@pytest.mark.parametrize("kind, opset", [(Recogniser, 18), (Enhancer, 23)])
@pytest.mark.slow
def test_dynamo_exporter(kind, opset, tmp_path):
    network, path = build(kind), tmp_path / "model.onnx"
    # This exporter fixes a recurrent layer's number of steps.
    samples = network.sample(2, 16), network.sample(3, 16)
    batch = ({0: torch.export.Dim.DYNAMIC},)
    options = {"dynamic_shapes": batch, "opset_version": opset, "verbose": False}
    torch.onnx.export(network, tensors(samples[0]), path, dynamo=True, **options)
    assert_all_forms_agree(path, *samples)
