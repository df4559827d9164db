"""`verify`: compares a module with ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._read.loading import Model, load_model
from .._read.signature import Constants, InputShapes, Signature, as_input, source_of
from .comparison import compare
from .reference import Reference
from .report import Report
from .samples import Inputs, find_samples


def verify(
    model: Model,
    module: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    constants: Constants | None = None,
    input_shapes: InputShapes | None = None,
) -> Report:
    """Run a module and ONNX Runtime on the same inputs, and compare each output.

    Args:
        model: The ONNX model, as a path or a `ModelProto`.
        module: What was made from it: a module, a `ScriptModule` or an exported program.
        inputs: The module's arguments, in order or by name. By default they are random, with two
            sizes of each free axis.
        constants, input_shapes: What was passed to `convert`. Modules from `convert` and
            `to_torchscript` remember these.

    Returns:
        A printable report, which is true if each element is within 1e-4 of ONNX Runtime's:
        absolute up to 1, and relative above. An element that ONNX Runtime itself cannot hold
        steady under a change of the inputs' last bit may differ by more, up to 1e-3.

    Raises:
        ImportError: ONNX Runtime is not installed.
        ValueError: ONNX Runtime cannot run the model on these inputs.
    """
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not callable(module):
        raise TypeError(f"module must be callable, got {type(module).__name__}")
    proto = load_model(model)
    remembered = source_of(module)
    signature = Signature.read(
        proto.graph,
        remembered.get("constants") if constants is None else constants,
        remembered.get("input_shapes") if input_shapes is None else input_shapes,
    )
    reference = Reference(model, signature)
    if inputs is not None:
        return compare(reference, module, [_by_name(signature, inputs)], [])
    samples = find_samples(proto.graph, signature.inputs, reference)
    return compare(reference, module, samples.inputs, samples.notes())


def _by_name(signature: Signature, inputs: Any) -> Inputs:
    names = [port.name for port in signature.inputs]
    if isinstance(inputs, Mapping):
        inputs = dict(inputs)
        for name in signature.constants.keys() & inputs.keys():
            if torch.as_tensor(inputs.pop(name)).ne(signature.constants[name]).any():
                raise ValueError(f"inputs[{name!r}] differs from the constant of that name")
        if inputs.keys() != set(names):
            raise ValueError(f"inputs must have the keys {names!a}, got {list(inputs)!a}")
    else:
        values = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(values) != len(names):
            raise ValueError(
                f"inputs must have one value for each of {names!a}, got {len(values)}; "
                "pass constants= if some of these were fixed"
            )
        inputs = dict(zip(names, values, strict=True))
    return {p.name: as_input(p, inputs[p.name], f"inputs[{p.name!r}]") for p in signature.inputs}
