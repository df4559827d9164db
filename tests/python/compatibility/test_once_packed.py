"""Version 0.2.0 packed layers that `freeze` now leaves. Its state dicts still load."""

import copy

import pytest
import torch

import onnxrnn
from compatibility.saved_modules import SAVED, CellsAndBreaks, Layers
from compatibility.test_saved_files import assert_gives_the_saved_outputs
from support.comparison import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:onnxrnn.freeze did not pack")


class Listing(Layers):
    def forward(self, x, lengths):
        assert all(each.is_cpu for each in self.gru.parameters())
        return super().forward(x, lengths)


def cells_with_a_form():
    module = CellsAndBreaks()
    module.lstm.form = module.gru.form = "own"
    return module


@pytest.mark.parametrize(
    ("case", "build"), [("frozen_layers", Listing), ("frozen_cells", cells_with_a_form)]
)
def test_recurrent_layers(case, build):
    frozen, path = copy.deepcopy(onnxrnn.freeze(build())), SAVED / "0.2.0" / case / "state_dict.pth"
    frozen.load_state_dict(onnxrnn.freeze(build()).state_dict())
    assert "weight_ih" in "".join(frozen.state_dict())
    with pytest.warns(UserWarning, match="holds '(gru|lstm)' packed, .* Compare the results"):
        frozen.load_state_dict(torch.load(path))
    assert_gives_the_saved_outputs(frozen, path)
    frozen.load_state_dict(torch.load(path))


def test_a_linear_layer_keeps_its_own_attribute():
    path, layer = SAVED / "0.2.0" / "int8" / "state_dict.pth", torch.nn.Linear(19, 864)
    state = {key[7:]: x for key, x in torch.load(path).items() if key.startswith("linear.")}
    layer.empty = "own"
    frozen = onnxrnn.freeze(layer, weights=torch.int8)
    with pytest.warns(UserWarning, match="although it has its own empty"):
        frozen.load_state_dict(state)
    (x, _), outputs = torch.load(path.with_name("calls.pth"))[0]
    assert_same(frozen(x.repeat(1, 1, 7)[..., :19])[..., :20], outputs[1])
    assert frozen.empty == "own"
    frozen.load_state_dict(layer.state_dict())
