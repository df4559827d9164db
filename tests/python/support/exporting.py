"""Exports a module to ONNX by each of the three ways, and reads the result."""

import onnx
import pytest
import torch

import onnxrnn

from .marks import needs_torchscript
from .onnx_models import ort_session

EXPORTERS = [
    "to_onnx",
    pytest.param("dynamo", marks=pytest.mark.slow),  # to_onnx writes the same nodes through it
    pytest.param("torchscript", marks=needs_torchscript),
]


def export(exporter, module, inputs, folder, axes=None, **options):
    """The checked model. `axes` has a dict from axis to name for each input, which is a tensor."""
    path, inputs = folder / "exported.onnx", tuple(inputs)
    if exporter == "torchscript":
        names = [f"input{i}" for i in range(len(inputs))]
        options["dynamic_axes"] = axes and dict(zip(names, axes, strict=True))
        torch.onnx.export(module, inputs, path, dynamo=False, input_names=names, **options)
    else:
        dims = {name: torch.export.Dim(name) for each in axes or () for name in each.values()}
        shapes = torch.export.ShapesCollection()
        for tensor, each in zip(inputs, axes or (), strict=False):
            shapes[tensor] = {axis: dims[name] for axis, name in each.items()}
        shapes = shapes.dynamic_shapes(module, inputs) if axes else None
        if exporter == "to_onnx":
            onnxrnn.to_onnx(module, inputs, path, shapes)
        else:
            torch.onnx.export(module, inputs, path, dynamic_shapes=shapes, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def run_exported(model, inputs):
    """ONNX Runtime's outputs, as tensors, for inputs in order."""
    session = ort_session(model)
    pairs = zip(session.get_inputs(), inputs, strict=True)
    outputs = session.run(None, {port.name: tensor.numpy() for port, tensor in pairs})
    return [torch.from_numpy(output) for output in outputs]


def recurrent_nodes(graph):
    found = [node for node in graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    inner = (attribute.g for node in graph.node for attribute in node.attribute)
    return found + [node for each in inner for node in recurrent_nodes(each)]


def attributes_of(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
