"""ONNX's own node tests, for the operators that we do not leave to onnx2fx."""

import warnings
from fnmatch import fnmatch

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases

import onnxrnn
from onnxrnn.models._translate.handlers import HANDLERS, WRONG_IN_ONNX2FX
from support.forms import listed, tensors

_RANDOM = {"Bernoulli", "Multinomial"}
# This case counts what ceil_mode's last window overhangs as padding. ONNX Runtime does not, nor we.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# The cases that must raise, less "test_". No other may.
_REFUSED = """
    maxunpool_* nonmaxsuppression_* optional_* unique_*
    batchnorm_*_training_mode training_dropout* maxpool_with_argmax_*
    resize_tf_crop_and_resize* resize_*_antialias resize_*_not_larger resize_*_not_smaller
    scatter_elements_mean* scatternd_mean* gemm_high_rank_transpose constant_pad_negative_pads
    reduce_max_empty_set reduce_max_empty_set_bool reduce_min_empty_set
""".split()  # noqa: SIM905
# These have no kernel_shape, and the test leaves the kernel's size free.
_REFUSED += """
    convtranspose convtranspose_3d convtranspose_output_shape convtranspose_pad convtranspose_pads
    convtranspose_dilations convtranspose_autopad_same convtranspose_group_2*
""".split()  # noqa: SIM905


def is_ours(case):
    nodes, arrays = case.model.graph.node, [array for side in case.data_sets[0] for array in side]
    return (
        len(nodes) == 1
        and case.name != _DISPUTED
        and nodes[0].op_type in {*HANDLERS, *WRONG_IN_ONNX2FX} - _RANDOM
        and all(isinstance(a, np.ndarray | np.generic) for a in arrays)
        and all(a.dtype in (np.float32, np.float64, np.int32, np.int64, bool) for a in arrays)
    )


def test_each_case_is_right_or_a_listed_refusal():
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
    refused = [c.name for c in cases if any(fnmatch(c.name, f"test_{p}") for p in _REFUSED)]
    assert raised == refused
    assert len(right) > len(refused)
