"""Few sequences through a layer of up to 40 units take a loop of their own."""

import numpy as np
import pytest
import torch

from support.cases import from_call
from support.gradients import assert_near, expected_gradients, gradients
from support.samples import make_call

CELLS = [("lstm", {}), ("gru", {}), ("gru", {"linear_before_reset": True}), ("rnn", {})]
OPTIONAL = ["B", "sequence_lens", "initial_h", "initial_c"]
each_cell = pytest.mark.parametrize("kind, attributes", CELLS, ids=str)


@each_cell
@pytest.mark.parametrize("H", [1, 3, 8, 9, 12, 16, 17, 20, 24, 25, 32, 33, 39, 40, 41])
def test_every_width(kind, attributes, H):
    options = {"direction": "bidirectional", "layout": H % 2, "optional": OPTIONAL} | attributes
    call = make_call(kind, 52, 4, 1 + H % 19, H, **options)
    call = call.with_inputs(sequence_lens=np.array([49, 0, 52, 7]))
    call.check()
    call.check(torch.bfloat16)
    make_call(kind, 13, 1, H, H, optional=[], **attributes).check()


@each_cell
@pytest.mark.parametrize("H", [5, 20])
def test_gradients(kind, attributes, H):
    case = from_call(
        make_call(kind, 50, 3, 2, H, optional=OPTIONAL, direction="reverse", **attributes)
    )
    assert_near(gradients(case), expected_gradients(case))


@each_cell
def test_nan_stays_in_its_sequence(kind, attributes):
    call = make_call(kind, 20, 2, 3, 5, optional=[], **attributes)
    call.inputs["X"][10, 0, 1] = np.nan
    y = call.run()[0]
    assert y[10:, 0, 0].isnan().all() and not y[:10].isnan().any() and not y[:, 0, 1].isnan().any()
