"""A tensor from inference mode counts no writes, but plans must still notice a loaded state."""

import copy

import numpy as np
import pytest
import torch

import onnxrnn
from support.forms import assert_agrees, floats, parse

STEP = "Y, new = GRU<hidden_size = 4>(x, W, R, , , s) y = Gather<axis = 2>(new, order)"
FRAME = f"(float[1, 2, 4] x, float[1, 2, 4] s) => (y, new) {{ {STEP} }}"
SCAN = f"""(float[6, 1, 2, 4] xs, float[1, 2, 4] first) => (ys, last) {{
    last, ys = Scan<num_scan_inputs = 1, body = f(float[1, 2, 4] s, float[1, 2, 4] x)
        => (float[1, 2, 4] new, float[1, 2, 4] y) {{ {STEP} }}>(first, xs) }}"""


def model(text, seed):
    W, R = floats(1, 12, 4, seed=seed), floats(1, 12, 4, seed=2 + seed)
    return parse(text, W=W, R=R, order=np.roll([0, 2, 1, 3], seed))


@pytest.mark.parametrize("text", [FRAME, SCAN], ids=["over_time", "Scan"])
@torch.inference_mode()
def test_a_frozen_model(text):
    first, second = (onnxrnn.freeze(onnxrnn.convert(model(text, seed))) for seed in (0, 1))
    module, arrays = copy.deepcopy(first), [floats(6, 1, 2, 4), floats(1, 2, 4)]
    whole = onnxrnn.over_time(module, {"s": "new"}) if text is FRAME else module
    assert_agrees(model(SCAN, 0), whole, arrays)
    module.load_state_dict(second.state_dict())
    assert_agrees(model(SCAN, 1), whole, arrays)


@torch.inference_mode()
def test_a_frozen_cell_in_scan():
    cells, xs = [torch.nn.GRUCell(4, 4) for _ in range(2)], torch.randn(6, 2, 4)
    frozen = copy.deepcopy(onnxrnn.freeze(cells[0]))
    for cell in cells:
        frozen.load_state_dict(onnxrnn.freeze(cell).state_dict())
        expected = torch.zeros(2, 4)
        _, found = onnxrnn.scan(lambda x, h: (x, frozen(x, h)), xs, expected, strict=True)
        for x in xs:
            expected = cell(x, expected)
        torch.testing.assert_close(found, expected)
