"""Builds models from ONNX's text syntax, and checks each converted form against ONNX Runtime."""

import io
import pickle
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import onnxrnn
from support.marks import HAS_TORCHSCRIPT
from support.onnx_models import ort_session
from support.shared_data import to_torch


def parse(text, opset=18, /, **initializers):
    others = ', "com.microsoft": 1' if "com.microsoft." in text else ""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{others}]> model {text}'
    )
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def tensors(arrays):
    return tuple(to_torch(np.array(array, order="C")) for array in arrays)


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def expected_outputs(model, arrays):
    session = ort_session(model)
    names = [value.name for value in session.get_inputs()]
    return tensors(session.run(None, dict(zip(names, arrays, strict=True))))


def assert_agrees(model, module, *samples, tolerance=1e-5):
    for arrays in samples:
        results, expected = listed(module(*tensors(arrays))), list(expected_outputs(model, arrays))
        torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance)


def varying_axes(*samples):
    """`dynamic_shapes` in which the axes that differ between the samples are dynamic."""
    return tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis in range(np.ndim(arrays[0]))
            if len({array.shape[axis] for array in arrays}) > 1
        }
        for arrays in zip(*samples, strict=True)
    )


def exported(module, *samples, dynamic_shapes=None, decompose=False):
    """Exported on the first sample, saved and loaded."""
    dynamic_shapes = dynamic_shapes or varying_axes(*samples)
    program = torch.export.export(module, tensors(samples[0]), dynamic_shapes=dynamic_shapes)
    program = program.run_decompositions({}) if decompose else program
    return _reloaded(program, torch.export).module()


def scripted(module, *samples):
    """Compiled to TorchScript on the first sample, saved and loaded."""
    script = onnxrnn.to_torchscript(module, tensors(samples[0]), varying_axes(*samples))
    return _reloaded(script, torch.jit)


def back_in_onnx(module, *samples):
    """Written by `to_onnx` on the first sample, and run by ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnxrnn.to_onnx(module, tensors(samples[0]), path, varying_axes(*samples))
        model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return lambda *inputs: expected_outputs(model, [x.numpy() for x in inputs])


def compiled(module, **options):
    torch.compiler.reset()
    return torch.compile(module, **({"backend": "eager", "fullgraph": True} | options))


def _reloaded(thing, library):
    file = io.BytesIO()
    library.save(thing, file)
    file.seek(0)
    return library.load(file)


def assert_all_forms_agree(model, *samples, export=True, compile=False, tolerance=1e-5):
    module = onnxrnn.convert(model)
    forms = [module, pickle.loads(pickle.dumps(module))]
    if HAS_TORCHSCRIPT:
        forms.append(scripted(module, *samples))
    if export:
        forms.append(exported(module, *samples))
    if compile:
        forms.append(compiled(module, dynamic=True))
    for form in forms:
        assert_agrees(model, form, *samples, tolerance=tolerance)
    return module


def calls(module, target):
    return [node for node in module.graph.nodes if node.target == target]
