"""Results and gradients of `onnxrnn.nd4j` and its two operators, against the equations."""

import pytest
import torch

import onnxrnn
from nd4j import equations
from nd4j.nd4j_calls import CASES, FULL
from support.cases import route as forced_route
from support.comparison import assert_same, float_leaves, gradients_of, results_and_gradients
from support.samples import DTYPES

ON_NEW_OPS = ["lstm", "lstm-clips-without-projection", "lstm_block", "sru", "sru_bi"]

# Across the drivers' edges: 192 rows a batch, 320 rows a backward chunk, 320 columns a product.
SIZES = {
    "ones": {"T": 1, "N": 1, "I": 1, "H": 1, "Q": 1},
    "one-row": {"T": 11, "N": 1, "I": 33, "H": 47, "Q": 17},
    "two-steps": {"T": 2, "N": 2, "I": 64, "H": 64, "Q": 32},
    "projection-up": {"T": 5, "N": 7, "I": 9, "H": 19, "Q": 83},
    "wide-batch": {"T": 3, "N": 197, "I": 6, "H": 18, "Q": 9},
    "batch-beyond-a-chunk": {"T": 2, "N": 331, "I": 3, "H": 5, "Q": 11},
    "many-chunks": {"T": 67, "N": 11, "I": 4, "H": 9, "Q": 5},
    "deep": {"T": 3, "N": 13, "I": 329, "H": 323, "Q": 331},
}


def test_every_function_has_a_case():
    assert sorted(FULL) == sorted(onnxrnn.nd4j.__all__)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, dtype):
    CASES[name].check(CASES[name].inputs(dtype))


@pytest.mark.parametrize("route", ["portable", "device"])
@pytest.mark.parametrize("name", CASES)
def test_the_routes_of_other_devices(name, route):
    with forced_route(route):
        CASES[name].check(CASES[name].inputs())


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", ON_NEW_OPS)
def test_odd_sizes(name, sizes, threads, set_threads):
    set_threads(threads)
    case = CASES[name]
    case.check(case.inputs(**SIZES[sizes]))
    # A clip's gradient jumps at the bound, which float32 may put on the other side.
    inputs = case.inputs(torch.float32, **SIZES[sizes])
    with torch.no_grad():
        assert_same(case.run(**inputs), case.expect(**{k: v.double() for k, v in inputs.items()}))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", ["lstm-projection-only", "lstm_block-NST", "sru_bi"])
def test_float32_gradients_at_odd_sizes(name, sizes):
    CASES[name].check(CASES[name].inputs(torch.float32, **SIZES[sizes]))


@pytest.mark.parametrize("name", FULL)
def test_each_result_alone_passes_its_gradient(name):
    case = FULL[name]
    inputs = case.inputs()
    for index in range(len(float_leaves(case.run(**inputs)))):
        actual, expected = (
            results_and_gradients(lambda f=f, i=index, **x: float_leaves(f(**x))[i], inputs)
            for f in (case.run, case.expect)
        )
        assert_same(actual, expected, torch.float64)


@pytest.mark.parametrize("name", FULL)
def test_each_input_alone_gets_its_gradient(name):
    case = FULL[name]
    for wanted in case.shapes().keys() - {"lengths"}:
        inputs = case.inputs()
        leaf = inputs[wanted].requires_grad_()
        actual, expected = (
            gradients_of([sum(r.square().sum() for r in float_leaves(f(**inputs)))], [leaf])
            for f in (case.run, case.expect)
        )
        assert_same(actual, expected, torch.float64)


@pytest.mark.parametrize("name", FULL)
def test_any_strides(name):
    inputs = FULL[name].inputs(H=19, I=17, Q=18)
    FULL[name].check({k: torch.stack([v, v], -1)[..., 1] for k, v in inputs.items()})
    FULL[name].check(
        {k: v.transpose(0, -1).contiguous().transpose(0, -1) for k, v in inputs.items()}
    )


@pytest.mark.parametrize("name", FULL)
def test_an_empty_batch(name):
    FULL[name].check(FULL[name].inputs(N=0))


@pytest.mark.parametrize("name", [name for name in FULL if "cell" not in name])
def test_no_steps(name):
    case = FULL[name]
    axis = case.shapes()["x"].index("T")
    results, one_step = (float_leaves(case.run(**case.inputs(T=T))) for T in (0, 1))
    for result, model in zip(results, one_step, strict=True):
        expected = model.narrow(axis, 0, 0) if model.dim() == 3 else torch.zeros_like(model)
        assert torch.equal(result, expected)


def test_the_cases_reach_both_sides_of_their_clips():
    case = FULL["lstm"]
    for result, clip in zip(case.run(**case.inputs()), ("proj_clip", "cell_clip"), strict=True):
        assert 0 < (result.abs() == case.options[clip]).double().mean() < 1


def test_lstm_block_does_not_read_past_max_length():
    case = FULL["lstm_block"]
    inputs = case.inputs()
    expected = results_and_gradients(case.expect, inputs)
    inputs["x"][case.options["max_length"] :] = torch.nan
    assert_same(results_and_gradients(case.run, inputs), expected, torch.float64)


@pytest.mark.parametrize("name", ["lstm", "lstm_block", "sru", "sru_bi"])
def test_nan_passes_through_the_clips(name):
    inputs = FULL[name].inputs()
    inputs["x"][1, 1, 1] = torch.nan
    torch.testing.assert_close(
        FULL[name].run(**inputs), FULL[name].expect(**inputs), equal_nan=True
    )


@pytest.mark.parametrize("name", FULL)
def test_autocast(name):
    case = FULL[name]
    inputs = case.inputs(torch.bfloat16)
    mixed = {k: v.float() if k.startswith(("W", "b")) else v for k, v in inputs.items()}
    with torch.autocast("cpu"):
        assert_same(case.run(**mixed), case.run(**inputs), torch.bfloat16)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_projected_lstm_is_torchs():
    def with_torch(x, h0, c0, Wx, Wh, b, Wp):
        weights = {"weight_ih": Wx.t(), "weight_hh": Wh.t(), "weight_hr": Wp.t(), "bias_ih": b}
        weights = {f"{k}_l0": v for k, v in (weights | {"bias_hh": torch.zeros_like(b)}).items()}
        layer = torch.nn.LSTM(5, 7, proj_size=4)
        h, (_, c) = torch.func.functional_call(layer, weights, (x, (h0[None], c0[None])))
        return h, c[0]

    def with_ours(**inputs):
        h, c = onnxrnn.nd4j.lstm(**inputs)
        return h, c[-1]

    inputs = CASES["lstm-projection-only"].inputs()
    actual, expected = (results_and_gradients(f, inputs) for f in (with_ours, with_torch))
    assert_same(actual, expected, torch.float64)


def extended_lstm(x, h0, c0, Wx, Wh, b, Wc, Wp=None, lengths=None, **options):
    projection = None if Wp is None else Wp.t()
    return torch.ops.onnxrnn.extended_lstm(
        x, Wx.t(), Wh.t(), b, lengths, h0, c0, Wc, projection, return_gates=True, **options
    )


@pytest.mark.parametrize("route", ["", "portable"])
@pytest.mark.parametrize("order", ["iofc", "ifco", "cofi", "foic"])
def test_extended_lstm_with_any_gate_order_lengths_and_gates(order, route):
    lengths = torch.tensor([2, 0, 4])

    def ours(Wx, Wh, b, Wc, **inputs):
        def arranged(tensor, gates):
            blocks = dict(zip(gates, tensor.chunk(len(gates), -1), strict=True))
            return torch.cat([blocks[gate] for gate in order if gate in gates], -1)

        weights = {k: arranged(v, "ifco") for k, v in {"Wx": Wx, "Wh": Wh, "b": b}.items()}
        return extended_lstm(
            **inputs, **weights, Wc=arranged(Wc, "ifo"), lengths=lengths, gate_order=order
        )

    def model(x, h0, c0, Wx, Wh, b, Wc, Wp):
        h, c = equations.lstm(x, h0, c0, Wx=Wx, Wh=Wh, b=b, Wc=Wc, Wp=Wp)
        old_h, old_c = torch.cat([h0[None], h[:-1]]), torch.cat([c0[None], c[:-1]])
        i, f, z, o = (x @ Wx + old_h @ Wh + b).chunk(4, 2)
        peep_i, peep_f, peep_o = Wc.chunk(3)
        sums = torch.cat([i + peep_i * old_c, o + peep_o * c, f + peep_f * old_c], 2)
        gates = torch.cat([sums.sigmoid(), z.tanh(), c.tanh()], 2)
        return [y * (torch.arange(4)[:, None] < lengths)[..., None] for y in (h, c, gates)]

    inputs = FULL["lstm"].inputs()
    with forced_route(route):
        actual, expected = (results_and_gradients(f, inputs) for f in (ours, model))
    assert_same(actual, expected, torch.float64)
