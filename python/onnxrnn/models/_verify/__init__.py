"""`verify`: compares a module with ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..._torch import pytree
from .._modes import in_eval_mode
from .._read.graphs import walk
from .._read.loading import Model, load_model
from .._read.outputs import with_outputs
from .._read.signature import Constants, InputShapes, Signature, as_input, source_of
from .comparison import compare
from .reference import Reference
from .report import Report
from .samples import Inputs, find_samples
from .traits import Traits


def verify(
    model: Model,
    module: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    constants: Constants | None = None,
    input_shapes: InputShapes | None = None,
    outputs: Sequence[str] | None = None,
) -> Report:
    """Run a module and ONNX Runtime on the same inputs, and compare each output.

    Args:
        model: The ONNX model, as a path or a `ModelProto`.
        module: What was made from it: a module, a `ScriptModule` or an exported program.
        inputs: The module's arguments, in order or by name. By default they are random, with two
            sizes of each free axis.
        constants, input_shapes, outputs: What was passed to `convert`. Modules from `convert` and
            `to_torchscript` remember these.

    Returns:
        A printable report, which is true if each element is within 1e-4 of ONNX Runtime's:
        absolute up to 1, and relative above. An element that ONNX Runtime itself cannot hold
        steady under a change of the inputs' last bit may differ by more, up to 1e-3. The report
        says where an output is too random or chaotic to judge.

    Raises:
        ImportError: ONNX Runtime is not installed.
        ValueError: ONNX Runtime cannot run the model on these inputs.
    """
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not callable(module):
        raise TypeError(f"module must be callable, got {type(module).__name__}")
    proto = load_model(model)
    # A file that `to_onnx` wrote from the module lacks the inputs that were fixed.
    names, remembered = {info.name for info in proto.graph.input}, source_of(module)
    if constants is None:
        constants = {k: v for k, v in remembered.get("constants", {}).items() if k in names}
    if input_shapes is None:
        shapes = remembered.get("input_shapes", {})
        input_shapes = {k: v for k, v in shapes.items() if k in names and k not in constants}
    if outputs is None and (chosen := remembered.get("outputs")):
        # Such a file has the chosen outputs already, perhaps by other names.
        values = {name for node in walk(proto.graph.node) for name in node.output}
        outputs = None if values.isdisjoint(chosen) else chosen
    if outputs is not None:
        model = proto = with_outputs(proto, outputs, for_runtime=True)
    signature = Signature.read(proto.graph, constants, input_shapes)
    reference, notes = Reference(model, signature, Traits.read(proto.graph)), []
    if inputs is None:
        found = find_samples(proto.graph, signature.inputs, reference)
        samples, notes = found.inputs, found.notes()
    elif _is_nested(inputs, signature):
        leaves, structure = pytree.tree_flatten(inputs)
        samples, module = [_by_name(signature, leaves)], _Unflattening(module, structure)
    else:
        samples = [_by_name(signature, inputs)]
    with in_eval_mode(module):
        return Report(compare(reference, module, samples), notes)


def _is_nested(inputs: Any, signature: Signature) -> bool:
    """As (x, (h, c)) is, for a file in which `to_onnx` gave each tensor an input."""
    leaves = pytree.tree_leaves(inputs)
    return (
        isinstance(inputs, tuple | list)
        and any(isinstance(each, tuple | list | dict) for each in inputs)
        and len(leaves) == len(signature.inputs)
        and all(isinstance(leaf, torch.Tensor) for leaf in leaves)
    )


class _Unflattening(torch.nn.Module):
    def __init__(self, module: Callable[..., Any], structure: pytree.TreeSpec) -> None:
        super().__init__()
        self.module, self.structure = module, structure

    def forward(self, *leaves: torch.Tensor) -> Any:
        return self.module(*pytree.tree_unflatten(leaves, self.structure))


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
