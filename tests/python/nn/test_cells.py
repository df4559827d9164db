"""The drop-in cells."""

import copy
import pickle

import pytest
import torch
from torch import nn

import onnxrnn
from support.comparison import assert_same, float_leaves, gradients_of
from support.forms import back_in_onnx, compiled, floats
from support.marks import HAS_TORCHSCRIPT

each_cell = pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTMCell(5, 19),
        lambda: nn.GRUCell(5, 19),
        lambda: nn.GRUCell(5, 19, bias=False),
        lambda: nn.RNNCell(5, 19, nonlinearity="relu"),
    ],
)


@each_cell
@pytest.mark.parametrize("batch", [(), (1,), (7,), (300,)])
def test_results_and_gradients_are_torchs(make, batch):
    stock, x = make(), torch.randn(3, *batch, 5, requires_grad=True)
    ours = onnxrnn.accelerate(copy.deepcopy(stock))
    assert type(ours) is getattr(onnxrnn.nn, type(stock).__name__)

    def run(cell):
        return float_leaves(cell(x[2], cell(x[1], cell(x[0]))))

    found, expected = (
        [*run(c), *gradients_of(run(c), [x, *c.parameters()])] for c in (ours, stock)
    )
    assert_same(found, expected)
    frozen = onnxrnn.freeze(stock)
    assert list(frozen.state_dict()) == ["packed"]
    with torch.no_grad():
        assert_same(run(pickle.loads(pickle.dumps(frozen))), run(stock))


class TwoSteps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x, self.cell(x))


@each_cell
@pytest.mark.quick("<lambda>0")
def test_every_form_takes_a_free_batch_from_an_example_of_one(make):
    stock, x = TwoSteps(make()), torch.randn(6, 5)
    ours = onnxrnn.accelerate(copy.deepcopy(stock))
    forms = [back_in_onnx(ours, [floats(1, 5)], [floats(2, 5)])]
    for model in (ours, onnxrnn.freeze(ours)):
        with torch.fx.experimental._config.patch(backed_size_oblivious=True):
            shapes = ({0: torch.export.Dim("batch")},)
            forms.append(
                torch.export.export(model, (x[:1].clone(),), dynamic_shapes=shapes).module()
            )
        forms += [compiled(model), *([torch.jit.script(model)] if HAS_TORCHSCRIPT else [])]
    for form in forms:
        assert_same(form(x), stock(x))


@pytest.mark.parametrize(
    ("rows", "trains", "is_ours"), [(1, True, False), (1, False, True), (16, True, True)]
)
def test_a_large_cell_goes_to_torch_only_to_train_on_few_rows(rows, trains, is_ours):
    stock, x = nn.GRUCell(320, 320), torch.randn(rows, 320)
    cell = onnxrnn.accelerate(copy.deepcopy(stock))
    with torch.set_grad_enabled(trains), torch.profiler.profile() as profile:
        h = cell(x)
    assert any(event.name == "onnxrnn::nn_gru_cell" for event in profile.events()) == is_ours
    assert_same(h, stock(x))


def test_refusals():
    cell, x, h = onnxrnn.nn.LSTMCell(5, 4), torch.rand(2, 5), torch.rand(2, 4)
    for arguments, message in [
        ((x[None],), r"input must be \[N, I\] or \[I\]"),
        ((x, h), "hx must be a pair"),
        ((x, (h, h[:1])), r"c_0 must have shape \[N, H\] = \[2, 4\], got \[1, 4\]"),
        ((x[0], (h, h)), "h_0 must have 2 dimensions"),
        ((x.double(),), "dtype"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            cell(*arguments)
