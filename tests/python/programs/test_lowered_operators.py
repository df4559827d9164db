"""Each operator that a program holds gives what eager PyTorch gives."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxrnn
from programs.fusing import assert_like_eager, fuse

SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2,
    -2,
    2.5,
    3,
    -3,
    1e-8,
    -1e-8,
    1e-30,
    20,
    -20,
    85,
    -85,
]
SPECIAL += [88.5, 100, -100, 5999, -7000, 1e10, -1e10, 1e30, math.inf, -math.inf, math.nan]
UNARY = """abs neg sign sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sigmoid
    tanh sin cos tan asin acos atan sinh cosh asinh acosh atanh erf floor ceil round trunc
    frac square relu isnan isinf isfinite signbit nan_to_num logical_not"""
ACTIVATIONS = "relu6 leaky_relu elu selu celu softplus softsign hardsigmoid hardtanh logsigmoid"
BINARY = """add sub mul div pow atan2 minimum maximum copysign logaddexp eq ne lt le gt ge
    logical_and logical_or logical_xor fmod"""


def assert_to_the_last_digits(function, *inputs):
    """Against float64, so that torch's own rounding does not count."""
    dtype, actual = inputs[0].dtype, fuse(function, *map(torch.ones_like, inputs))(*inputs)
    expected = function(*(x.double() for x in inputs)).to(function(*inputs).dtype)
    if function is torch.nan_to_num:
        expected = function(*inputs)
    limits = torch.finfo(dtype)
    is_power = function in (torch.pow, torch.exp2)  # whose error grows with the result's logarithm
    rtol = limits.eps * (100 if is_power else 8)
    atol = 4 * limits.eps if function is torch.logaddexp else 1e3 * limits.tiny
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_one_argument(dtype, subtests):
    x = torch.cat([torch.tensor(SPECIAL), torch.randn(600) * torch.logspace(-3, 1.5, 600)]).to(
        dtype
    )
    functions = [getattr(torch, name) for name in UNARY.split()]
    for function in functions + [getattr(F, name) for name in ACTIVATIONS.split()]:
        with subtests.test(function.__name__):
            assert_to_the_last_digits(function, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_of_two_arguments(dtype, subtests):
    pairs = torch.tensor(list(itertools.product(SPECIAL, SPECIAL)))
    a, b = torch.cat([pairs, 3 * torch.randn(500, 2)]).to(dtype).t().contiguous()
    for name in BINARY.split():
        with subtests.test(name):
            assert_to_the_last_digits(getattr(torch, name), a, b)


def written_in_place(x, y):
    out = torch.zeros(4, 5, 7)
    out[1:, :, :6] = x
    view = out[2]
    view.mul_(y[0, 0, 0]).add_(1).relu_()
    out[0, 0] = 3
    out[:, 1].fill_(y[1, 1, 1])
    out[out > 1] = -2
    kept = view.clone()
    view.zero_()
    torch.add(kept, 1, out=out[3])
    return out, kept.t_()


def constant_written_between(x, y):
    weight = torch.tensor([[1.0] * 6] * 2)
    first = x @ weight.t()
    weight[0] = 2
    return first, x @ weight.t(), y * weight[0]


def indices(x, size):
    return (x.abs() * 100).long() % size


TABLE, KERNEL = torch.randn(9, 20), torch.randn(4, 5, 2)
FUNCTIONS = {
    "scalars": lambda x, y: (
        2 - x,
        1 / y,
        2**x,
        x**2,
        x**3,
        y**-2,
        x.abs() ** 0.3,
        x.add(y, alpha=2),
    ),
    "activations": lambda x, y: (
        F.silu(x),
        F.mish(x),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.hardswish(x),
        F.glu(y),
        F.prelu(x, TABLE[0, :5]),
        F.softplus(x, 2, 1),
        F.threshold(x, 0.1, 2),
        F.softshrink(x),
        F.tanhshrink(x),
        F.hardshrink(x),
        x.sigmoid().logit(),
    ),
    "choices": lambda x, y: (
        torch.where(x > y, x, 2),
        x.clamp(-0.5, 0.2),
        x.clamp(max=y),
        x.masked_fill((y > 0) & ~(x > 0), 7),
        x.lerp(y, 0.7),
        x.lerp(y, y),
        x.addcmul(x, y, value=2),
        x.hypot(y),
        torch.max(x, y),
    ),
    "divisions": lambda x, y: (
        x % 0.3,
        x % y,
        x // y,
        x.div(y, rounding_mode="trunc"),
        x.round(decimals=1),
    ),
    "broadcasts": lambda x, y: (
        x[:, :1] * y[0],
        x[..., :1] + y,
        x.permute(2, 0, 1) - y[0, 0, :, None, None],
        x.sum() * y,
        x[:1].expand(2, -1, -1).exp(),
    ),
    "casts": lambda x, y: (
        (x * 9).long(),
        (x * 9).int().float() / 2,
        x.bool(),
        (x > 0) + y,
        (x > 0) + (y > 0),
        x.double() * 1e-3 + y,
        (x.double() / 3).float(),
        (x * 999).long().to(torch.uint8),
        (x > 0).sum(1),
    ),
    "integers": lambda x, y: [
        f((x * 50).long(), (y * 5).long() * 2 + 1)
        for f in (
            torch.floor_divide,
            torch.remainder,
            torch.fmod,
            torch.mul,
            torch.maximum,
            torch.div,
            lambda a, b: a.to(torch.int8) * b.to(torch.int8) * 7,
            lambda a, b: a**2 > b,
            lambda a, b: a[0] @ b[0].t(),
        )
    ],
    "sums": lambda x, y: (
        x.sum(),
        x.sum(0),
        x.sum((0, 2), keepdim=True),
        x.mean(1),
        x.transpose(0, 2).mean((0, 1)),
        x[:, ::2, ::2].sum(-1),
        x.prod(2),
        x.prod(),
        x.cumsum(1),
        x.cumprod(-1),
        x.logsumexp(1),
    ),
    "extremes": lambda x, y: (
        x.amax(),
        x.amin((0, 1)),
        *x.max(1),
        *x.round().min(-1, keepdim=True),
        x.max(),
        x.argmax(),
        x.log().argmin(2),
        (x > 1).any(1),
        (x > -1).all(),
        x.any(-1),
    ),
    "spreads": lambda x, y: (
        x.var(),
        x.std(1),
        *torch.var_mean(x, (0, 2), correction=0),
        x.norm(dim=-1),
        x.norm(1, 1),
        x.norm(math.inf),
        x.norm(3, 0),
        F.normalize(x),
        F.cosine_similarity(x, y),
    ),
    "softmax": lambda x, y: (
        x.softmax(0),
        (50 * x).softmax(-1),
        x.log_softmax(1),
        x.masked_fill(y > 1, -math.inf).softmax(1),
    ),
    "norms": lambda x, y: (
        F.layer_norm(x, [6]),
        F.layer_norm(x, [5, 6], y[0], y[1]),
        F.group_norm(x.mT, 2, y[0, 0], y[1, 0]),
        F.instance_norm(x),
        F.rms_norm(x, [6], y[0, 0]),
        F.batch_norm(x, TABLE[0, :5], TABLE[1, :5].abs(), TABLE[2, :5]),
        F.batch_norm(x, y[0, :, 0], y[1, :, 0].exp()),
    ),
    "pools": lambda x, y: (
        F.max_pool1d(x, 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.avg_pool1d(x, 5, 1, 2),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.avg_pool3d(x[None], 2),
        F.adaptive_avg_pool1d(x, 4),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_max_pool1d(x, 1),
    ),
    "pads": lambda x, y: [
        F.pad(x, (2, -1, 1, 0), value=3),
        *(F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")),
    ],
    "moves": lambda x, y: (
        torch.cat([x, y[:1].double(), torch.ones(0, 5, 6)]),
        torch.stack([x, y], -1).flatten(2),
        x.flip(0, 2),
        x.roll(2, 1),
        x.repeat(2, 1, 2),
        x.tril(),
        x.unfold(2, 3, 2),
        x[:, [4, 0, 0, 2]],
        x.flatten()[torch.arange(90) ** 3 % 89],
        x.repeat_interleave(2, 1),
        F.unfold(x, 2, padding=1),
        F.pixel_shuffle(x.view(1, 9, 5, 2), 3),
        x.diagonal(1, 1, 2),
        x,
        x[:0],
        torch.ones(2),
    ),
    "resizes": lambda x, y: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, 9, mode="linear"),
        F.interpolate(x[None], (7, 4), mode="bilinear"),
    ),
    "in place": written_in_place,
    "a constant that changes": constant_written_between,
    "gathers": lambda x, y: (
        F.embedding(indices(x, 9), TABLE),
        x[indices(y[0], 6) - 3],
        x[:, indices(y[0, 0], 5), indices(y[1, 0], 6)],
        x[indices(y[0], 3), :, 2],
        x[indices(y[0], 3), :, indices(y[1], 6)],
        x.gather(1, indices(y[:2, :4], 5)),
        x.index_select(2, indices(y[0, 0], 6)),
        indices(x, 99).gather(0, indices(y, 3)),
    ),
    "scatters": lambda x, y: (
        F.one_hot(indices(x, 4), 4),
        x.scatter(1, indices(y[:2, :1], 5), y),
        x.scatter_add(2, indices(y, 6), y),
        x.index_put([indices(y[0, 0, :1], 3)], y[1]),
        x.index_put([indices(y[0, 0, :2], 3)], y[1:], True),
        x.index_copy(1, indices(y[0, 0, :1], 5), y[:, :1]),
        x.scatter(0, torch.zeros(1, 2, 2).long(), 5.0),
    ),
    "products": lambda x, y: (
        x @ y.mT,
        x.mT @ y,
        x[0] @ y[0, 0],
        x[0, 0] @ y[1, 0],
        x[:, :1] @ y.mT,
        x[0, 0].outer(y[0, 1]),
        torch.einsum("abc,dbc->adb", x, y),
        torch.baddbmm(x[..., :5], x, y.mT, beta=2, alpha=3),
        x.double() @ y.double().mT,
        torch.addmm(x[0, 0], x[1, :, :5], y[0]),
    ),
    "products with constants": lambda x, y: (
        x @ TABLE[:6],
        TABLE[:, :5] @ x,
        TABLE[:, :5] @ x[0],
        F.linear(x, TABLE[:, :6], TABLE[:, 7]),
        x @ TABLE.view(3, 6, 10),
        x.flatten(1) @ TABLE.view(30, 6)[:, 0],
    ),
    "attention": lambda x, y: (
        F.scaled_dot_product_attention(x[None], y[None], y[None]),
        F.scaled_dot_product_attention(x, y, x, is_causal=True),
    ),
    "convolutions": lambda x, y: (
        F.conv1d(x, KERNEL, padding=1, dilation=2),
        F.conv1d(x[0], KERNEL, KERNEL[:, 0, 0], 2),
        F.conv_transpose1d(x[:, :4], KERNEL, None, 3, 1, 2),
        F.conv1d(x, y[..., :3], y[:, 0, 0], 2, 1),
        F.conv2d(x, y[:, None, :2, :2], groups=3),
        F.conv3d(x[None], TABLE[:2, :8].reshape(2, 1, 2, 2, 2)),
        F.conv_transpose1d(x, y.view(5, 6, 3), None, 2, 3, 1),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators(name):
    assert_like_eager(FUNCTIONS[name], lambda: (torch.randn(3, 5, 6), torch.randn(3, 5, 6)))


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 1), (2, 700), (70, 33), (9, 2, 130)])
def test_sizes_around_a_vector_and_a_tile(shape):
    def function(x):
        reversed_axes = x.permute(list(range(x.dim()))[::-1])
        return (x * x + 1).sqrt() - x.mean(), reversed_axes, x.amax(0), x.square().mean(-1)

    assert_like_eager(function, lambda: (torch.randn(shape),), streams=50)


def test_a_long_sum_stays_accurate():
    x = torch.full((2, 2**20), 0.1)
    torch.testing.assert_close(
        fuse(lambda x: x.sum(1), x)(x), x.double().sum(1).float(), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "float64"])
def test_ports_of_each_type(dtype):
    def draw():
        return (torch.randint(-100, 100, (7,)).to(getattr(torch, dtype)),)

    assert_like_eager(lambda x: (x, x.flip(0), x * x, x.float(), x.amax(), x == 3), draw)


LAYERS = {
    "lstm": lambda: nn.LSTM(6, 9, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(6, 9, proj_size=4, batch_first=True),
    "gru": lambda: nn.GRU(6, 20, batch_first=True),
    "rnn": lambda: onnxrnn.nn.RNN(6, 3, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers(name, is_frozen, batch):
    layer = LAYERS[name]()
    shape = (batch, 5, 6) if layer.batch_first else (5, batch, 6)
    # `freeze` cannot see a layer that a closure holds.
    assert_like_eager(layer if is_frozen else lambda x: layer(x), lambda: (torch.randn(shape),))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, onnxrnn.nn.LSTMCell])
def test_cells(cell):
    layer = cell(6, 9)
    for function in (layer, lambda x: layer(x)):
        assert_like_eager(function, lambda: (torch.randn(2, 6),))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("layout", [0, 1])
def test_operators_with_lengths_resets_and_a_mask(layout, batch):
    W, R, shape = (
        torch.randn(2, 12, 6) / 3,
        torch.randn(2, 12, 3),
        (batch, 5) if layout else (5, batch),
    )
    options = {"direction": "bidirectional", "layout": layout}

    def function(x, lengths, resets, mask, gain):
        return (
            onnxrnn.lstm(x, W, R, resets=resets, mask=mask, **options),
            onnxrnn.gru(x, W[:, :9], R[:, :9], None, lengths, **options),
            onnxrnn.rnn(x, W[:, :3] * gain, R[:, :3], **options),
        )

    def draw():
        flags = torch.rand(2, *shape) < 0.5
        return torch.randn(*shape, 6), torch.randint(6, (batch,)).int(), *flags, torch.rand([])

    assert_like_eager(function, draw)


def test_attention_and_transformer_modules():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert_like_eager(layer, lambda: (torch.randn(1, 5, 8),))


CHANCES = torch.tensor([0.1, 0.0, 0.6, 0.3])
DRAWS = {
    "rand": (lambda x: torch.rand_like(x), torch.distributions.Uniform(0.0, 1.0)),
    "uniform": (lambda x: x.clone().uniform_(-1, 3), torch.distributions.Uniform(-1.0, 3.0)),
    "randn": (lambda x: torch.randn(len(x)), torch.distributions.Normal(0.0, 1.0)),
    "normal": (lambda x: torch.normal(x + 1, 2.0), torch.distributions.Normal(1.0, 2.0)),
    "normal_": (lambda x: torch.empty_like(x).normal_(3), torch.distributions.Normal(3.0, 1.0)),
    "exponential": (lambda x: x.clone().exponential_(2), torch.distributions.Exponential(2.0)),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), [0.8, 0.2]),
    "dropout": (lambda x: F.dropout(x + 0.75, 0.25).round(), [0.25, 0.75]),
    "randint": (lambda x: torch.randint(1, 4, x.shape), [0, 1 / 3, 1 / 3, 1 / 3]),
    "multinomial": (lambda x: (x[:, None] + CHANCES).multinomial(1)[:, 0], CHANCES),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_operators_have_their_distributions(name):
    (function, distribution), x = DRAWS[name], torch.zeros(20_000)
    fused = fuse(lambda x: (function(x), function(x)), x)
    torch.manual_seed(1)
    (first, second), (later, _) = fused(x), fused(x)
    torch.manual_seed(1)
    assert torch.equal(fused(x)[0], first)
    assert torch.corrcoef(torch.stack([first, second, later]).double()).triu(1).abs().max() < 0.03
    if isinstance(distribution, torch.distributions.Distribution):
        shares, expected = distribution.cdf(first.sort().values), torch.linspace(0, 1, len(x))
    else:
        shares, expected = first.long().bincount() / len(x), torch.as_tensor(distribution)
    assert (shares - expected).abs().max() < 0.015
