"""`to_torchscript` on modules that do not come from `convert`, and so go through torch.export."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import onnxrnn
from support.forms import floats, parse, tensors
from support.marks import needs_torchscript


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.R = map(nn.Parameter, tensors([floats(1, 8, 3), floats(1, 8, 2)]))
        self.head = nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    def forward(self, x, state):
        y, *state = onnxrnn.lstm(x, self.W, self.R, None, None, *state, clip=2.0)
        steps, batch, _ = x.shape
        position = torch.arange(steps * batch, device=x.device)[:, None] / steps
        return self.head(y.reshape(steps * batch, -1)) + position, tuple(state)


def inputs(steps, batch, state_batch=None):
    x, h, c = tensors([floats(steps, batch, 3), *floats(2, 1, state_batch or batch, 2)])
    return x, (h, c)


@needs_torchscript
def test_takes_the_sizes_that_dynamic_shapes_allows_and_no_others():
    network, batch = Network(), Dim("batch", max=8)
    dims = {0: 2 * Dim("half", min=2), 1: batch}, ({1: batch}, {1: batch})
    script = onnxrnn.to_torchscript(network, inputs(6, 2), dims)
    assert isinstance(script, torch.jit.ScriptModule)
    for sizes in ((6, 2), (10, 5), (4, 1)):
        torch.testing.assert_close(script(*inputs(*sizes)), network(*inputs(*sizes)))
    for sizes in ((7, 2), (2, 2), (6, 9), (6, 2, 3)):
        with pytest.raises(torch.jit.Error, match="does not fit dynamic_shapes"):
            script(*inputs(*sizes))


@needs_torchscript
def test_refuses_other_sizes_when_none_is_dynamic():
    script = onnxrnn.to_torchscript(Network(), inputs(6, 2))
    with pytest.raises(torch.jit.Error, match=r"input x must have shape \[6, 2, 3\]"):
        script(*inputs(7, 2))


@needs_torchscript
@pytest.mark.parametrize("is_special", [lambda n: n == 1, lambda n: n % 3 == 1])
def test_a_branch_on_a_size_is_not_frozen(is_special):
    class Branching(nn.Module):
        def forward(self, x):
            return -x if is_special(x.shape[0]) else x + 1

    script = onnxrnn.to_torchscript(Branching(), (torch.ones(5),), ({0: Dim.DYNAMIC},))
    assert script(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(torch.jit.Error):
        script(torch.ones(1))


@needs_torchscript
def test_invalid_arguments():
    with pytest.raises(TypeError, match=r"module must be a torch\.nn\.Module, got str"):
        onnxrnn.to_torchscript("model.onnx", ())
    with pytest.raises(TypeError, match="example_inputs must hold tensors"):
        onnxrnn.to_torchscript(nn.ReLU(), ([1.0],))


def test_says_when_torch_has_no_torchscript(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(RuntimeError, match=r"has no TorchScript.*torch\.export"):
        onnxrnn.to_torchscript(nn.ReLU(), (torch.ones(1),))


class Unscriptable(nn.Module):
    def __init__(self):
        super().__init__()
        text = """(float[2] x, bool flag) => (y) { y = If(flag) <
            then_branch = a() => (float[2] p) { p = Neg(x) },
            else_branch = b() => (float[2] q) { q = Abs(x) }> }"""
        self.converted = onnxrnn.convert(parse(text))

    def forward(self, x, flag):
        return (lambda y: y + 1)(self.converted(x, flag))


@needs_torchscript
def test_a_failure_shows_its_first_cause():
    module, flag = Unscriptable(), torch.tensor(True)
    with pytest.raises(RuntimeError, match=r"(?s)as it is: Lambda.*fails too: .*cond"):
        onnxrnn.to_torchscript(module, (torch.ones(2), flag))
    with pytest.raises(ValueError, match=r"^input x must have shape \[2\]"):
        onnxrnn.to_torchscript(module.converted, (torch.ones(3), flag))
