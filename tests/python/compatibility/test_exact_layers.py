"""Quantised layers that once ran in float64 are packed, and their old state dicts still load."""

import pickle

import pytest
import torch

import onnxrnn
from compatibility.exact_layers import CASES, model_and_input
from compatibility.saved_modules import SAVED
from onnxrnn._torch.rehearsal import watched
from support.forms import expected_outputs

FORMS = {"converted": lambda module: module, "frozen": onnxrnn.freeze}


def saved(case, form):
    return torch.load(SAVED / "0.2.0" / "exact_layers" / f"{case}_{form}.pth")


@pytest.mark.parametrize("case", CASES)
def test_they_run_on_packed_layers(case):
    model, x = model_and_input(case, 0)
    module = onnxrnn.convert(model)
    result, steps = watched(module, torch.tensor(x))
    called = [str(step.op) for step in steps]
    assert (
        called.count("onnxrnn._packed_feedforward.default") == {"gru": 3, "integer_bias": 2}[case]
    )
    assert not any("round" in name for name in called)
    assert result.is_contiguous() and onnxrnn.verify(model, module, [x])
    torch.testing.assert_close(result, expected_outputs(model, [x])[0], rtol=0, atol=0.02)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_an_old_state_dict_loads_whole(case, form):
    (model, x), other = model_and_input(case, 0), model_and_input(case, 1)[0]
    module = pickle.loads(pickle.dumps(FORMS[form](onnxrnn.convert(other))))
    wrapper = torch.nn.Sequential(module)
    wrapper.load_state_dict({f"0.{key}": value for key, value in saved(case, form).items()})
    wanted = FORMS[form](onnxrnn.convert(model)).state_dict()
    torch.testing.assert_close(module.state_dict(), wanted, rtol=0, atol=0)
    expected = expected_outputs(model, [x])[0]
    torch.testing.assert_close(module(torch.tensor(x)), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("lacking", ["M1_scale", "bias"])
def test_a_part_of_an_old_state_dict_is_refused(lacking):
    module, state = onnxrnn.convert(model_and_input("gru", 1)[0]), saved("gru", "converted")
    del state[lacking]
    with pytest.raises(RuntimeError, match="none of this module was loaded"):
        module.load_state_dict(state, strict=False)
