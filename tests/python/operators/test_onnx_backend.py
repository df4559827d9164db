"""Every node test that the installed onnx has for the three operators."""

import warnings

import pytest
from onnx.backend.test.case.node import collect_testcases

from support.samples import assert_matches
from support.shared_data import to_torch


@pytest.fixture(scope="module")
def node_tests():
    # This builds the cases of every operator, once for a process, so it is kept out of collection.
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU", "RNN"])
def test_backend_node_tests(op_type, node_tests, convert_with_onnx2fx):
    cases = [case for case in node_tests if op_type in {n.op_type for n in case.model.graph.node}]
    assert len(cases) >= 4
    for case in cases:
        module = convert_with_onnx2fx(case.model)
        assert f"torch.ops.onnxrnn.{op_type.lower()}" in module.code
        for inputs, expected in case.data_sets:
            print(case.name)  # names the case if it fails
            assert_matches(module(*map(to_torch, inputs)), expected)
