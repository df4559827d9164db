"""A converted model's gradients are right, and a weight that can get none is named."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import onnxrnn
from support.forms import assert_all_forms_agree, floats, listed, parse, scripted, tensors
from support.gradients import loss_of
from support.marks import HAS_TORCHSCRIPT
from support.shared_data import model_feeds, shared_path, zoo_entries, zoo_entry

# For each real model, the axis of each input that is a free batch.
BATCH_AXES = {
    **dict.fromkeys(["bsrnn_xxt", "cntk_rnn", "cntk_scan_lstm", "dtln_1", "dtln_aec_1"], ()),
    **dict.fromkeys(["fastenhancer_t", "gtcrn", "plc_nsnetv2", "ulunas", "dfn3_enc"], ()),
    **dict.fromkeys(["beatnet", "nakdimon", "ppocr_en_rec", "rawi_v2_q8"], (0,)),
    **dict.fromkeys(["pyannote_seg3", "pyannote_seg3_q8"], (0,)),
    "silero_vad": (0, 1),
    "unity_hallway": (0, 0, 0, 0),
}


def converted(model, **options):
    """The module, and what `convert` warned of."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        module = onnxrnn.convert(model, **options)
    return module, [str(each.message) for each in caught if each.category is UserWarning]


def assert_slope_is_right(module, inputs, step=1e-8):
    """Along one random direction of all weights and inputs. The module is in float64."""
    inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    leaves = [*module.parameters(), *(x for x in inputs if x.requires_grad)]

    def loss():
        torch.manual_seed(0)
        return loss_of([y for y in listed(module(*inputs)) if y.is_floating_point()])

    gradients = torch.autograd.grad(loss(), leaves, materialize_grads=True)
    with torch.no_grad():
        directions = [torch.randn_like(x) * x.abs() for x in leaves]
        terms = torch.stack([(g * d).sum() for g, d in zip(gradients, directions, strict=True)])
        losses = []
        for move in (step, -2 * step):
            for x, direction in zip(leaves, directions, strict=True):
                x += move * direction
            losses.append(loss())
    slope = (losses[0] - losses[1]) / (2 * step)
    assert_close(terms.sum(), slope, rtol=0, atol=1e-5 * float(terms.norm()))


@pytest.mark.parametrize("name", BATCH_AXES)
@pytest.mark.quick("cntk_rnn", "gtcrn", "silero_vad", "unity_hallway")
def test_real_models_against_finite_differences(name):
    if name in zoo_entries():
        path, runs = zoo_entry(name)
    else:
        path, runs = shared_path("models", f"{name}.onnx"), [model_feeds(name)]
    constants = zoo_entries().get(name, {}).get("constants")
    module, said = converted(path, trainable=True, constants=constants)
    assert len(said) == (name == "unity_hallway"), said  # whose actions are sampled
    inputs = tensors(runs[-1].values())
    for batch in (1, 2) if BATCH_AXES[name] else ():
        pairs = zip(inputs, BATCH_AXES[name], strict=True)
        rows = [x.index_select(axis, torch.arange(batch) % x.size(axis)) for x, axis in pairs]
        assert_slope_is_right(module.double(), rows)
    if not BATCH_AXES[name]:
        assert_slope_is_right(module.double(), inputs)


NORM = {name: floats(4, seed=i) + 2 for i, name in enumerate(["scale", "shift", "mean", "var"])}
NORM_CALL = "BatchNormalization(x, scale, shift, mean, var)"
NORM_IN_A_BRANCH = f"""lowest = ReduceMin<keepdims = 0>(x) same = Equal(lowest, lowest)
    y = If(same) <then_branch = a() => (u) {{ u = {NORM_CALL} }},
                  else_branch = b() => (v) {{ v = Neg(x) }}>"""


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("nodes", [f"y = {NORM_CALL}", NORM_IN_A_BRANCH], ids=["root", "branch"])
def test_batch_norm_with_axes_of_size_1_in_any_layout(nodes, trainable):
    model = parse(f"(float[N, 4, H, W] x) => (y) {{ {nodes} }}", **NORM)
    module = onnxrnn.convert(model, trainable=trainable)
    forms = [module, scripted(module, (floats(1, 4, 2, 5),))] if HAS_TORCHSCRIPT else [module]
    scale, _, _, variance = (x.view(4, 1, 1) for x in tensors(NORM.values()))
    for form, (n, h, w) in itertools.product(forms, [(1, 2, 5), (2, 1, 5), (2, 5, 1)]):
        plain = torch.randn(n, 4, h, w)
        last = plain.flatten().as_strided(plain.shape, (4 * h * w if n > 1 else 4, 1, 4 * w, 4))
        odd = last.as_strided(plain.shape, (last.stride(0), 1, 4 * w if h > 1 else 1, 4))
        for x, slope in itertools.product([plain, last, odd], repeat=2):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(form(x), x, slope)
            assert_close(gradient, slope * scale / (variance + 1e-5).sqrt())


def test_freeze_folds_a_trained_batch_norm():
    text = f"(float[1, 4, 3, 3] a) => (y) {{ x = Conv(a, w) y = {NORM_CALL} }}"
    model = parse(text, w=floats(4, 4, 1, 1), **NORM)
    frozen = onnxrnn.freeze(onnxrnn.convert(model, trainable=True))
    assert list(frozen.state_dict()) == ["_packed_0.packed"]


def test_batch_norm_with_computed_statistics():
    """That is how tf2onnx writes Keras's layer norm."""
    text = """(float[1, 4, 6, 1] a) => (y) { x = Mul(a, w)
        kept = ReduceMean<axes = [0, 2, 3]>(x) centred = Sub(x, kept)
        squares = Mul(centred, centred)
        var = ReduceMean<axes = [0, 2, 3], keepdims = 0>(squares)
        mean = Squeeze<axes = [0, 2, 3]>(kept)"""
    stored = {"w": floats(6, 1), "scale": NORM["scale"], "shift": NORM["shift"]}
    model = parse(f"{text} y = {NORM_CALL} }}", 12, **stored)
    assert_all_forms_agree(model, [a := floats(1, 4, 6, 1)])
    module, (a, w, scale, shift) = (
        onnxrnn.convert(model, trainable=True),
        tensors([a, *stored.values()]),
    )
    expected = F.instance_norm(a * w.requires_grad_(), weight=scale, bias=shift)
    loss_of([module(a)]).backward()
    assert_close(
        module.w.grad, torch.autograd.grad(loss_of([expected]), w)[0], rtol=1e-4, atol=1e-4
    )
    assert_slope_is_right(module.double(), [a])


def in_loop(body):
    """The second carried value reaches the output only in the step after it was computed."""
    return f"""r, unused = Loop(three, , x, x) <body = body(i, go, p, q) => (on, p2, q2) {{
        on = Identity(go) p2 = Add(p, q) {body} }}>"""


def in_branch(body):
    return f"""top = ReduceMax<keepdims = 0>(x) same = Equal(top, top)
        r = If(same) <then_branch = a() => (u) {{ {body} }},
                      else_branch = b() => (v) {{ v = Neg(x) }}>"""


def in_scan(body):
    return f"last, r = Scan<num_scan_inputs = 1, body = body(s, e) => (t, o) {{ {body} }}>(x, h)"


IDLE = {
    **{
        name: f"r = {name}(h)" for name in ("Round", "Floor", "Sign", "Hardmax", "RandomNormalLike")
    },
    "quantised": "q = QuantizeLinear(h, step) r = DequantizeLinear(q, step)",
    "argmax": "n = ArgMax(h) r = Cast<to = 1>(n)",
    "compared": "c = Less(h, x) n = Neg(x) r = Where(c, x, n)",
    "cast": "n = Cast<to = 7>(h) r = Cast<to = 1>(n)",
    "indices": "best, n = TopK(h, one) r = Gather(x, n)",
    "loop": in_loop("m = Mul(q, w) q2 = Round(m)"),
    "branch": in_branch("u = Round(h)"),
    "scan": in_scan("t = Add(s, e) o = Round(s)"),
}
REACHED = {
    "straight_through": "n = Round(h) d = Sub(n, h) r = Mul(h, d)",
    "values": "r, n = TopK(h, one)",
    "sequence": "s = SequenceConstruct(h, x) r = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    "loop": in_loop("q2 = Mul(q, w)"),
    "branch": in_branch("u = Tanh(h)"),
    "scan": in_scan("t = Add(s, e) o = Tanh(s)"),
}


@pytest.mark.parametrize(
    ("nodes", "is_idle"),
    [pytest.param(nodes, True, id=f"idle-{name}") for name, nodes in IDLE.items()]
    + [pytest.param(nodes, False, id=name) for name, nodes in REACHED.items()],
)
def test_a_weight_without_a_gradient_is_named(nodes, is_idle):
    stored = {"w": floats(3), "head": floats(3, seed=1), "step": np.float32(0.1)}
    text = f"(float[3] x) => (y) {{ h = Mul(x, w) {nodes} y = Mul(r, head) }}"
    module, said = converted(parse(text, one=[1], three=3, **stored), trainable=True)
    assert ["the weights ['w'] get no gradient" in each for each in said] == [True] * is_idle
    loss_of([module(torch.tensor([0.5, 1, 2]))]).backward()
    assert (module.w.grad is None or not module.w.grad.any()) == is_idle


ROOT_OR_MINUS = """(float x, float w) => (y) <float zero = {0}> { above = Greater(x, zero)
    y = If(above) <then_branch = a() => (u) { p = Mul(x, w) u = Sqrt(p) },
                   else_branch = b() => (v) { v = Neg(x) }> }"""


@pytest.mark.parametrize("inner", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("outer", [(0, 0), (1, 0), (1, 1)])
def test_nested_vmap_gives_no_gradient_from_an_untaken_branch(inner, outer):
    def plain(x, w):
        return torch.where(x > 0, (x.abs() * w).sqrt(), -x)

    x, w = torch.tensor([[-4.0, -1], [-9, 1]]), torch.tensor([[1.0, 2], [3, 4]])
    pairs = list(zip((x, w), inner, outer, strict=True))
    inputs = [(t if i == 0 else t[1]).requires_grad_() for t, i, _ in pairs]
    outer = tuple(o if i == 0 else 0 for _, i, o in pairs)
    ours, expected = (
        torch.autograd.grad(loss_of([torch.vmap(torch.vmap(f, inner), outer)(*inputs)]), inputs)
        for f in (onnxrnn.convert(parse(ROOT_OR_MINUS)), plain)
    )
    assert_close(ours, expected)


def test_each_streams_own_gradient_through_an_if():
    slopes = torch.vmap(torch.func.grad(onnxrnn.convert(parse(ROOT_OR_MINUS))))
    assert_close(slopes(torch.tensor([-1.0, 4]), torch.ones(2)), torch.tensor([-1, 0.25]))
