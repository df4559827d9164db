"""Outputs and gradients of `onnxrnn.nn` and `inference_lstm`, against `torch.nn`."""

import pytest
import torch

from nn.layer_pairs import (
    DEEP,
    KINDS,
    OPTION_GRID,
    assert_agree,
    describe,
    ignore_onednn,
    make_inputs,
    make_pair,
    outcome,
    pack,
    row_by_row,
)
from support.cases import route
from support.comparison import assert_same, float_leaves

pytestmark = ignore_onednn
each_kind = pytest.mark.parametrize("kind", KINDS)
whole_grid = pytest.mark.parametrize("options", OPTION_GRID, ids=describe)


def check_every_call(ours, theirs):
    x, hx = make_inputs(ours, requires_grad=True)
    row, row_hx = make_inputs(ours, N=None, requires_grad=True)
    for call, *inputs in [
        (lambda layer: layer(x), x),
        (lambda layer: layer(x, hx), x, hx),
        (lambda layer: layer(row), row),
        (lambda layer: layer(row, row_hx), row, row_hx),
        (lambda layer: layer(pack(layer, x, [4, 2, 2], enforce_sorted=True)), x),
        (lambda layer: layer(pack(layer, x, [1, 4, 3]), hx), x, hx),
    ]:
        assert_agree(ours, theirs, call, *inputs)


def check_lengths(ours, theirs, lengths, T):
    x, hx = make_inputs(ours, T=T, N=len(lengths), requires_grad=True)
    padding = torch.arange(T)[:, None] >= lengths
    poisoned = x.masked_fill((padding.t() if ours.batch_first else padding)[..., None], torch.nan)
    actual = outcome(ours, lambda layer: layer(poisoned, hx, lengths=lengths), x, hx)
    assert_same(actual, outcome(theirs, lambda m: row_by_row(m, x, hx, lengths), x, hx), x.dtype)


@each_kind
@whole_grid
def test_the_option_grid(kind, options):
    ours, theirs = make_pair(kind, **options)
    check_every_call(ours, theirs)
    check_lengths(ours, theirs, torch.tensor([2, 0, 4, 1]), T=5)


@each_kind
@whole_grid
def test_float32_inference(kind, options):
    ours, theirs = make_pair(kind, I=21, H=19, dtype=torch.float32, **options)
    for T, N in [(1, 1), (9, 4)]:
        x, hx = make_inputs(ours, T, N)
        with torch.inference_mode():
            assert_same(ours(x, hx), theirs(x, hx))


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dropout", [0.4, 1.0])
def test_dropout_drops_the_units_that_torch_does(kind, batch_first, dropout):
    options = {"num_layers": 3, "bidirectional": True, "batch_first": batch_first}
    ours, theirs = make_pair(kind, dropout=dropout, **options)
    check_every_call(ours, theirs)
    x, _ = make_inputs(ours)
    trained = ours(x)[0]
    assert_same(ours.eval()(x), theirs.eval()(x), torch.float64)
    assert not torch.allclose(ours(x)[0], trained)


@each_kind
@pytest.mark.parametrize("chosen", ["aten", "portable"])
@pytest.mark.parametrize("options", [{"bias": False}, DEEP | {"batch_first": True}], ids=describe)
def test_the_routes_of_other_devices(kind, chosen, options):
    ours, theirs = make_pair(kind, **options)
    with route(chosen):
        check_every_call(ours, theirs)
        check_lengths(ours, theirs, torch.tensor([2, 0, 4, 1], dtype=torch.int32), T=5)


# Across the drivers' edges: 192 rows a batch, 320 rows a backward chunk, 320 columns a product.
@pytest.mark.parametrize("kind", ["lstm", "projected", "gru", "tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("T", "N", "I", "H", "threads"),
    [(3, 197, 6, 18, 1), (2, 331, 3, 5, 3), (67, 11, 4, 9, 1), (3, 13, 329, 323, 3)],
)
def test_odd_sizes(kind, dtype, T, N, I, H, threads, set_threads):
    projection = {"proj_size": H - 2} if kind == "projected" else {}
    ours, theirs = make_pair(kind, I, H, dtype, bidirectional=True, **projection)
    x, hx = make_inputs(ours, T, N, requires_grad=True)
    lengths = [1 + (n * 7) % T for n in range(N)]
    for call in (lambda layer: layer(x, hx), lambda layer: layer(pack(layer, x, lengths), hx)):
        set_threads(1)
        expected = outcome(theirs, call, x, hx)
        set_threads(threads)
        assert_same(outcome(ours, call, x, hx), expected, dtype)


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_and_autocast(kind, dtype):
    ours, theirs = make_pair(kind, dtype=dtype, bidirectional=True)
    x, _ = make_inputs(ours)
    expected = outcome(theirs.double(), lambda layer: layer(x.double()))
    assert_same(outcome(ours, lambda layer: layer(x)), expected, dtype)

    with torch.autocast("cpu", dtype):
        mixed = outcome(ours.float(), lambda layer: layer(x.float()))
    results = 3 if ours.mode == "LSTM" else 2
    assert_same(mixed[:results], expected[:results], dtype)
    assert {gradient.dtype for gradient in mixed[results:]} == {torch.float32}
    assert_same([gradient.to(dtype) for gradient in mixed[results:]], expected[results:], dtype)


@each_kind
def test_frame_by_frame_is_the_whole_sequence(kind):
    ours, theirs = make_pair(kind, num_layers=2)
    x, hx = make_inputs(ours, N=1)
    expected, outputs = theirs(x, hx), []
    for frame in x.split(1):
        output, hx = ours(frame, hx)
        outputs.append(output)
    assert_same((torch.cat(outputs), hx), expected, torch.float64)


@each_kind
@pytest.mark.parametrize("lengths", [torch.tensor(3), torch.tensor([3])])
def test_the_length_of_an_unbatched_input(kind, lengths):
    ours, theirs = make_pair(kind, **DEEP)
    x, hx = make_inputs(ours, N=None)
    output, final = ours(x, hx, lengths)
    assert_same((output[:3], final), theirs(x[:3], hx), torch.float64)
    assert not output[3:].any()


@each_kind
@pytest.mark.parametrize(("T", "N"), [(0, 3), (4, 0)])
def test_empty_inputs(kind, T, N):
    ours, _ = make_pair(kind, **DEEP)
    x, hx = make_inputs(ours, T, N)
    output, final = ours(x, hx)
    assert output.shape == (T, N, 2 * (ours.proj_size or ours.hidden_size))
    assert_same(final, [torch.zeros_like(state) for state in float_leaves(hx)], torch.float64)


@pytest.mark.parametrize("chosen", ["", "aten", "portable"])
@whole_grid
def test_inference_lstm(options, chosen):
    _, layer = make_pair("lstm", dtype=torch.float32, **options)
    x, hx = make_inputs(layer)
    attributes = layer.num_layers, layer.bias, layer.batch_first, layer.bidirectional
    with route(chosen), torch.no_grad():
        actual = torch.ops.onnxrnn.inference_lstm([x, *hx, *layer.parameters()], *attributes)
    assert_same(actual, layer(x, hx))
