"""An eager call that takes the shortcut to the dispatcher is still seen by all that watch."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import onnxrnn

each_layer = pytest.mark.parametrize(
    "prepare, name", [(onnxrnn.accelerate, "nn_gru"), (onnxrnn.freeze, "_packed_rnn")]
)


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


@each_layer
@pytest.mark.parametrize("kind", [Functions, Dispatches])
def test_modes_see_the_operator(prepare, name, kind):
    layer, mode = prepare(torch.nn.GRU(3, 4)), kind()
    mode.seen = []
    with torch.no_grad(), mode:
        layer(torch.ones(2, 1, 3))
    assert f"onnxrnn.{name}.default" in mode.seen


@each_layer
def test_a_subclass_is_kept_and_the_profiler_sees_the_call(prepare, name):
    class Marked(torch.Tensor):
        pass

    layer, x = prepare(torch.nn.GRU(3, 4)), torch.ones(2, 1, 3)
    assert type(layer(x.as_subclass(Marked))[0]) is Marked
    with torch.autograd.profiler.profile() as profile:
        layer(x)
    assert f"onnxrnn::{name}" in [event.name for event in profile.function_events]


def test_errors_are_the_operators():
    layer = onnxrnn.prepack("rnn", torch.ones(1, 2, 3), torch.ones(1, 2, 2))
    with pytest.raises(RuntimeError, match=r"(?s)'X'.*list"):
        layer([1.0])
    with pytest.raises(RuntimeError, match=r"^onnxrnn::_packed_rnn: X must have shape.*weights\)$"):
        layer(torch.ones(1, 1, 4))
