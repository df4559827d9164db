"""ONNX's own node tests, for the operators that we do not leave to onnx2fx."""

import warnings

import numpy as np
import onnx
import torch
from forms import listed, tensors
from onnx.backend.test.case.node import collect_testcases

import onnxrnn
from onnxrnn.models._handlers import HANDLERS, WRONG_IN_ONNX2FX

_RANDOM = {"Bernoulli", "Multinomial"}
# This case counts what ceil_mode's last window overhangs as padding. ONNX Runtime does not, nor we.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def is_ours(case):
    nodes, arrays = case.model.graph.node, [array for side in case.data_sets[0] for array in side]
    return (
        len(nodes) == 1
        and case.name != _DISPUTED
        and nodes[0].op_type in {*HANDLERS, *WRONG_IN_ONNX2FX} - _RANDOM
        and all(isinstance(a, np.ndarray | np.generic) for a in arrays)
        and all(a.dtype in (np.float32, np.float64, np.int32, np.int64, bool) for a in arrays)
    )


def test_each_case_is_right_or_raises():
    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(is_ours, collect_testcases(None)))
    right, wrong, raised = [], [], []
    for case in cases:
        inputs, expected = map(tensors, case.data_sets[0])
        # The cases pass axes and shapes as inputs, where real models hold constants.
        named = dict(zip((info.name for info in case.model.graph.input), inputs, strict=True))
        constants = {name: x for name, x in list(named.items())[1:] if x.dim() <= 1}
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for info in model.graph.input:
            for dim in info.type.tensor_type.shape.dim[:-1]:
                dim.Clear()
        try:
            module = onnxrnn.convert(model, constants=constants)
            results = module.forward(*(x for name, x in named.items() if name not in constants))
        except (NotImplementedError, ValueError, RuntimeError, IndexError):
            raised.append(case.name)
            continue
        try:
            tolerances = {"rtol": case.rtol, "atol": 1e-5, "equal_nan": True}
            torch.testing.assert_close(listed(results), list(expected), **tolerances)
            right.append(case.name)
        except AssertionError:
            wrong.append(case.name)
    assert not wrong
    assert len(right) > 0.9 * len(cases), raised
