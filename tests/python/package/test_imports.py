"""What importing the package loads, and what it leaves alone."""

import pytest

import onnxrnn.importers
from support.processes import run_python

SCRIPT = """
import sys, warnings
import torch

def loaded(*names):
    return [name for name in names if name in sys.modules]

for name in ("script", "trace", "save", "load"):  # as on a torch without TorchScript
    vars(torch.jit).pop(name, None)
with warnings.catch_warnings(action="error"):
    import onnxrnn
assert torch.ops.onnxrnn.lstm and torch.ops.onnxrnn.gru and torch.ops.onnxrnn.rnn
assert loaded("onnx", "onnx2fx", "onnx2torch", "onnxruntime", "torch._dynamo") == []

import onnxrnn.importers
assert loaded("onnx2fx", "onnx2torch", "onnxruntime") == []

assert onnxrnn.importers.onnx2fx.register
assert loaded("onnx2fx", "onnx2torch", "onnxruntime") == ["onnx2fx"]

from onnx2fx.op_registry import get_handler
print(get_handler("LSTM").__module__)
"""


def test_each_import_loads_only_what_it_needs_and_registers_no_handler():
    assert run_python("-c", SCRIPT).startswith("onnx2fx.")


def test_an_unknown_importer_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'onnx2keras'"):
        _ = onnxrnn.importers.onnx2keras
