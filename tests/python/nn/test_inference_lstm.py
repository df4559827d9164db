"""`inference_lstm`'s checks, capture and lack of a gradient. test_nn_values.py has its values."""

import pytest
import torch
from torch import Tensor

from nn.layer_pairs import DEEP, make_inputs, make_pair
from support.comparison import assert_same
from support.marks import needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
_, LAYER = make_pair("lstm", dtype=torch.float32, **DEEP)


class Stacked(torch.nn.Module):
    def forward(self, inputs: list[Tensor]):
        return torch.ops.onnxrnn.inference_lstm(inputs, 2, True, False, True)


def input_list(T=4, N=3):
    x, hx = make_inputs(LAYER, T, N)
    return [x, *hx, *(parameter.detach() for parameter in LAYER.parameters())]


def exported():
    T, N = torch.export.Dim("T"), torch.export.Dim("N")
    dynamic = [{0: T, 1: N}, {1: N}, {1: N}, *[None] * 16]
    return torch.export.export(Stacked(), (input_list(),), dynamic_shapes=(dynamic,)).module()


@pytest.mark.parametrize(
    "capture",
    [
        exported,
        lambda: torch.compile(Stacked(), fullgraph=True, backend="aot_eager"),
        pytest.param(lambda: torch.jit.script(Stacked()), marks=needs_torchscript),
        pytest.param(lambda: torch.jit.trace(Stacked(), (input_list(),)), marks=needs_torchscript),
    ],
    ids=["export", "compile", "script", "trace"],
)
def test_capture_at_other_sizes(capture):
    assert_same(capture()(input_list(9, 2)), LAYER(*make_inputs(LAYER, 9, 2)))


@pytest.mark.parametrize("count", [0, 2, 3, 11, 18, 20, 27])
def test_a_list_of_the_wrong_length(count):
    with pytest.raises(RuntimeError, match=f"input_list must hold .*got {count} tensors"):
        Stacked()((input_list() * 2)[:count])


@pytest.mark.parametrize("num_layers", [0, -1, 2**62])
def test_a_wrong_number_of_layers(num_layers):
    with pytest.raises(RuntimeError, match="num_layers"):
        torch.ops.onnxrnn.inference_lstm(input_list(), num_layers, True, False, True)


@pytest.mark.parametrize("index", range(1, 19))
@pytest.mark.parametrize(
    "change",
    [lambda t: t[1:], lambda t: t[..., 1:], lambda t: t[None], Tensor.double],
    ids=["rows", "columns", "rank", "dtype"],
)
def test_every_tensor_is_checked(index, change):
    inputs = input_list()
    inputs[index] = change(inputs[index])
    with pytest.raises(RuntimeError, match=rf"input_list\[{index}\] "):
        Stacked()(inputs)


@pytest.mark.parametrize("index", [0, 2, 18])
def test_asking_for_a_gradient_is_an_error(index):
    inputs = input_list()
    inputs[index].requires_grad_()
    for result in Stacked()(inputs):
        with pytest.raises(RuntimeError, match="inference_lstm"):
            result.sum().backward()


def test_asking_for_a_tangent_is_an_error():
    x, *rest = input_list()
    with pytest.raises(RuntimeError, match="inference_lstm"):
        torch.func.jvp(lambda x: Stacked()([x, *rest]), (x,), (x,))
