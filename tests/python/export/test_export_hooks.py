"""`import onnxrnn` reaches both exporters, in either order of import, and loads neither."""

import pytest
import torch

import onnxrnn
from onnxrnn._export import hooks
from support.exporting import export, recurrent_nodes
from support.processes import run_python

REGISTRY = "torch.onnx._internal.exporter._torchlib._torchlib_registry"
ONNXRNN_FIRST = """
import importlib.util, sys
import onnxrnn
assert not {"torch.onnx", "onnx", "onnxscript"} & set(sys.modules)
assert importlib.util.find_spec("torch.onnx")
import torch.onnx
assert not {"onnx", "onnxscript"} & set(sys.modules)
assert type(torch.onnx.__loader__) is type(torch.onnx.__spec__.loader) is type(torch.__loader__)
"""
TORCH_FIRST = """
import torch
torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), verbose=False)
import onnxrnn
"""
EXPORT = """
import io
arguments = onnxrnn.nn.GRU(3, 4).eval(), (torch.ones(5, 2, 3),)
assert "GRU" in [node.op_type for node in torch.onnx.export(*arguments).model.graph]
if hasattr(torch.jit, "trace"):
    torch.onnx.export(*arguments, io.BytesIO(), dynamo=False)
print("exported")
"""


@pytest.mark.parametrize("start", [ONNXRNN_FIRST, TORCH_FIRST], ids=["onnxrnn", "torch.onnx"])
@pytest.mark.quick("onnxrnn")
def test_either_may_be_imported_first(start):
    assert run_python("-c", start + EXPORT).endswith("exported\n")


def test_a_changed_registry_gives_a_warning_with_the_remedy(monkeypatch):
    monkeypatch.setattr("onnxrnn._torch.onnx._TORCHLIB", "torch.onnx.moved")
    with pytest.warns(UserWarning, match=r"custom_translation_table=onnxrnn\.onnx_translation"):
        hooks._register_with_dynamo_exporter(torch.onnx)


@pytest.mark.slow
def test_the_remedy_needs_no_hook(tmp_path, monkeypatch):
    registry = pytest.importorskip(REGISTRY)
    others = [op for op in registry.get_torchlib_ops() if "onnxrnn" not in str(op.fx_target)]
    monkeypatch.setattr(registry, "_registry", others)
    arguments = ("dynamo", onnxrnn.nn.GRU(3, 4).eval(), [torch.randn(5, 2, 3)], tmp_path)
    with pytest.raises(RuntimeError, match="No ONNX function found"):
        export(*arguments)
    model = export(*arguments, custom_translation_table=onnxrnn.onnx_translation_table())
    assert [node.op_type for node in recurrent_nodes(model.graph)] == ["GRU"]
