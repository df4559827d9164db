"""What importing the package loads, and what it leaves alone."""

import pickle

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


WITHOUT_TORCHSCRIPT = """
import sys, types, torch, torch.nn.utils.rnn

needed_by_torch_ops = torch.jit._builtins
for name in [name for name in sys.modules if name.startswith(("torch.jit", "torch._jit_internal"))]:
    sys.modules[name] = None  # which makes an import of it fail
torch._jit_internal = types.SimpleNamespace(is_scripting=lambda: False)  # for torch.no_grad
torch.jit = types.SimpleNamespace(_builtins=needed_by_torch_ops)
import onnxrnn

x = torch.ones(2, 1, 3)
for layer in (onnxrnn.nn.LSTM(3, 4), onnxrnn.nn.GRU(3, 4, 2)):
    assert layer(x)[0].shape == (2, 1, 4)
assert onnxrnn.nn.GRUCell(3, 4)(x[0]).shape == (1, 4)
weights = torch.ones(1, 1, 3), torch.ones(1, 1, 1)
assert torch.allclose(onnxrnn.prepack("rnn", *weights)(x)[0], onnxrnn.rnn(x, *weights)[0])
print("ran")
"""


def test_the_shim_runs_on_a_torch_with_no_trace_of_torchscript():
    assert run_python("-c", WITHOUT_TORCHSCRIPT) == "ran\n"


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_functional", "lstm"),
        ("_library", "build_info"),
        ("_load", "load"),
        ("_packed", "prepack"),
    ],
)
def test_a_pickle_finds_a_function_where_an_earlier_version_kept_it(module, name):
    assert pickle.loads(f"connxrnn.{module}\n{name}\n.".encode()) is getattr(onnxrnn, name)


def test_an_unknown_importer_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'onnx2keras'"):
        _ = onnxrnn.importers.onnx2keras
