"""The layers under autocast, and an ensemble of them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import onnxrnn
from onnxrnn.nn import _stack

KINDS = ["LSTM", "GRU", "RNN"]


def results_and_gradients(layer, x):
    y, state = layer(x)
    weights = torch.linspace(-1, 1, y.size(-1), dtype=torch.float64)
    gradients = torch.autograd.grad((y * weights).sum(), [x, *layer.parameters()])
    return tree_leaves((y, state, gradients))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_amx", [False, True])
def test_bfloat16_is_near_the_exact_layer(kind, has_amx, monkeypatch):
    """At these sizes a processor's bfloat16 products are used, or with AMX torch's layer."""
    torch.manual_seed(0)
    monkeypatch.setattr(_stack, "_HAS_AMX", has_amx)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # which may lack bfloat16
    stock, x = getattr(nn, kind)(19, 257, bidirectional=True), torch.randn(3, 33, 19)
    ours = onnxrnn.accelerate(copy.deepcopy(stock))
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
        found = results_and_gradients(ours, x.requires_grad_())
    assert any(event.name.startswith("onnxrnn::") for event in profile.events()) != has_amx
    assert found[0].dtype == found[1].dtype == torch.bfloat16
    for a, b in zip(found, results_and_gradients(stock.double(), x.double()), strict=True):
        assert (a - b).norm() < 0.02 * b.norm()


@pytest.mark.parametrize("kind", [*KINDS, "LSTMCell", "GRUCell"])
@pytest.mark.parametrize("freezes", [False, True])
def test_a_half_state_goes_on_in_float32(kind, freezes):
    layer = getattr(onnxrnn.nn, kind)(3, 4)
    layer = onnxrnn.freeze(layer) if freezes else layer
    x = torch.randn(2, 3) if "Cell" in kind else torch.randn(5, 2, 3)
    state = tree_map(torch.Tensor.bfloat16, layer(x) if "Cell" in kind else layer(x)[1])
    expected = layer(x, tree_map(torch.Tensor.float, state))
    torch.testing.assert_close(layer(x, state), expected, rtol=0, atol=0)


def test_an_ensemble_runs_on_the_fused_kernels():
    members, x = [nn.LSTM(3, 5) for _ in range(4)], torch.randn(6, 2, 3)
    weights, _ = torch.func.stack_module_state(members)
    layer = onnxrnn.nn.LSTM(3, 5)
    with torch.profiler.profile() as profile:
        ys = torch.vmap(lambda own: torch.func.functional_call(layer, own, x)[0])(weights)
        ys.sum().backward()
    assert "aten::sigmoid" not in {event.name for event in profile.events()}
    expected = torch.stack([member(x)[0] for member in members])
    expected.sum().backward()
    torch.testing.assert_close(ys, expected)
    for name, stacked in weights.items():
        own = [member.get_parameter(name).grad for member in members]
        torch.testing.assert_close(stacked.grad, torch.stack(own))
