"""ONNX's own node tests: each case of one node is right, in shape too, or is refused."""

import warnings
from fnmatch import fnmatch

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

import onnxrnn
from onnxrnn.models._read.graphs import RANDOM_OPERATORS
from onnxrnn.models._translate.translator import unsupported_operators
from support.forms import listed, tensors

# This case counts what ceil_mode's last window overhangs as padding. ONNX Runtime does not, nor we.
_DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
_TYPES = ("bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8")
# The cases that must raise, less "test_". No other may.
_REFUSED = """
    maxunpool_* nonmaxsuppression_* optional_* unique_*
    batchnorm_*_training_mode training_dropout* maxpool_with_argmax_*
    resize_tf_crop_and_resize* resize_*_antialias resize_*_not_larger resize_*_not_smaller
    scatter_elements_mean* scatternd_mean* constant_pad_negative_pads
    dequantizelinear_blocked quantizelinear_blocked_asymmetric scan_sum
""".split()  # noqa: SIM905
# These have no kernel_shape, and the test leaves the kernel's size free.
_REFUSED += """
    convtranspose convtranspose_3d convtranspose_output_shape convtranspose_pad convtranspose_pads
    convtranspose_dilations convtranspose_autopad_same convtranspose_group_2*
    causal_conv_with_state_* convinteger_*
""".split()  # noqa: SIM905
_REFUSED += ["not_?d"]  # their data lack the shape that they declare
# Under vmap, these give a size that follows from data, or are onnx2fx's and read or write data.
_NOT_MAPPED = {"BlackmanWindow", "Col2Im", "HannWindow", "MelWeightMatrix", "NonZero", "RoiAlign"}


def is_ours(case):
    nodes, arrays = case.model.graph.node, [array for side in case.data_sets[0] for array in side]
    opsets = {entry.domain: entry.version for entry in case.model.opset_import}
    return (
        len(nodes) == 1
        and case.name != _DISPUTED
        and nodes[0].op_type not in RANDOM_OPERATORS
        and not unsupported_operators(nodes, {"": 1} | opsets)
        and all(isinstance(a, np.ndarray | np.generic) for a in arrays)
        and all(a.dtype.name in _TYPES for a in arrays)
    )


@pytest.mark.slow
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
        # What conversion believes about the result's shape is folded into later nodes.
        model.graph.node.append(
            onnx.helper.make_node("Shape", [model.graph.output[0].name], ["s_"])
        )
        model.graph.output.add(name="s_")
        expected = (*expected, torch.tensor(expected[0].shape, dtype=torch.int64))
        try:
            with warnings.catch_warnings(action="error", category=UserWarning):  # all is heeded
                module = onnxrnn.convert(model, constants=constants)
            arguments = [x for name, x in named.items() if name not in constants]
            results = module.forward(*arguments)
        except (NotImplementedError, ValueError, RuntimeError, IndexError):
            raised.append(case.name)
            continue
        try:
            is_half = any(x.dtype == torch.float16 for x in inputs)
            tolerances = {"rtol": case.rtol, "atol": 2**-10 if is_half else 1e-5, "equal_nan": True}
            torch.testing.assert_close(listed(results), list(expected), **tolerances)
            if arguments and model.graph.node[0].op_type not in _NOT_MAPPED:
                with warnings.catch_warnings(action="ignore"):
                    mapped = torch.vmap(module)(*(torch.stack([x, x]) for x in arguments))
                torch.testing.assert_close([x[1] for x in mapped], list(expected), **tolerances)
            right.append(case.name)
        except AssertionError:
            wrong.append(case.name)
    assert not wrong, " ".join(wrong)
    refused = [c.name for c in cases if any(fnmatch(c.name, f"test_{p}") for p in _REFUSED)]
    assert raised == refused, " ".join(sorted(set(raised) ^ set(refused)))
    assert len(right) > len(refused)
