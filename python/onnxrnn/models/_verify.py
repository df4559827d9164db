"""`verify`: compares a module with ONNX Runtime."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor

from ._loading import Model, load_model
from ._names import printable
from ._samples import Inputs, find_samples
from ._signature import Constants, InputShapes, Signature, as_input, source_of
from ._tensors import from_numpy, to_numpy

_TOLERANCE = 1e-4
_HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Some models amplify float32's rounding beyond the tolerance in a few elements, in any runtime.
_NUDGES = 8
_SPREADS = 4
_MOST_ROUNDING = 1e-3


@dataclass(frozen=True)
class Comparison:
    """One output, on one set of inputs."""

    output: str
    input_shapes: dict[str, tuple[int, ...]]
    error: float  # the largest of |ours - theirs| / max(1, |theirs|)
    tolerance: float
    problem: str = ""  # why the values could not be compared
    is_rounding: bool = False  # over the tolerance only where ONNX Runtime is as unsteady itself

    def __bool__(self) -> bool:
        return self.error <= self.tolerance or self.is_rounding


@dataclass(frozen=True, repr=False)
class Report:
    """True if every output agrees. Print it for the details."""

    comparisons: list[Comparison]
    notes: list[str]

    def __bool__(self) -> bool:
        return all(self.comparisons)

    def __repr__(self) -> str:
        lines = [f"The module {'agrees with' if self else 'DIFFERS from'} ONNX Runtime."]
        shapes = None
        for each in self.comparisons:
            if each.input_shapes is not shapes:
                shapes = each.input_shapes
                lines.append("  " + ", ".join(f"{name} {list(s)}" for name, s in shapes.items()))
            verdict = "" if each.error <= each.tolerance else f", over {each.tolerance:g}"
            if each.is_rounding:
                verdict += " only where rounding the inputs moves ONNX Runtime about as much"
            lines.append(f"    {each.output}: {each.problem or f'error {each.error:.1e}{verdict}'}")
        return "\n".join(map(printable, lines + self.notes))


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


class Reference:
    """The model in ONNX Runtime, with the constants filled in."""

    def __init__(self, model: Model, signature: Signature, threads: int = 0) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise ImportError(
                'ONNX Runtime is not installed: pip install "onnxrnn[verify]"'
            ) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        source = model.SerializeToString() if isinstance(model, ModelProto) else os.fspath(model)
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot load the model: {error}") from None
        self._constants = signature.constants

    def feeds(self, inputs: Inputs) -> dict[str, Any]:
        return {name: to_numpy(value) for name, value in (self._constants | inputs).items()}

    def __call__(self, inputs: Inputs) -> dict[str, Any]:
        try:
            results = self.session.run(None, self.feeds(inputs))
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the model: {error}") from None
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, results, strict=True))


def compare(
    reference: Reference, module: Callable[..., Any], samples: list[Inputs], notes: list[str]
) -> Report:
    comparisons = []
    for inputs in samples:
        expected = reference(inputs)
        shapes = {name: tuple(value.shape) for name, value in inputs.items()}
        try:
            results = _run(module, inputs)
            if len(results) != len(expected):
                raise ValueError(f"expected {len(expected)} outputs, got {len(results)}")
        except Exception as error:
            problem = f"the module failed: {type(error).__name__}: {_gist(error)}"
            comparisons += [Comparison(name, shapes, math.inf, 0, problem) for name in expected]
            continue
        for (name, theirs), ours in zip(expected.items(), results, strict=True):
            each = Comparison(name, shapes, *_measure(ours, theirs))
            if each.tolerance < each.error <= _MOST_ROUNDING and isinstance(ours, Tensor):
                allowed = each.tolerance + _SPREADS * _spread(reference, inputs, name, theirs)
                each = replace(each, is_rounding=bool((_errors(ours, theirs) <= allowed).all()))
            comparisons.append(each)
    return Report(comparisons, notes)


def _gist(error: Exception) -> str:
    """TorchScript puts its traceback before the message."""
    return (str(error).strip().splitlines() or [""])[-1]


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


def _run(module: Callable[..., Any], inputs: Inputs) -> list[Any]:
    """Calls the module on its own device, and in its own dtype if it was moved to another."""
    members = list(module.state_dict().values()) if isinstance(module, torch.nn.Module) else []
    floats = {member.dtype for member in members if member.is_floating_point()}
    arguments = [value.to(members[0].device if members else "cpu") for value in inputs.values()]
    if len(floats) == 1 and len({x.dtype for x in arguments if x.is_floating_point()}) == 1:
        moved = [x.to(*floats) if x.is_floating_point() else x for x in arguments]
    else:
        moved = arguments
    with torch.no_grad():
        results = module(*moved)
    return list(results) if isinstance(results, tuple | list) else [results]


def _measure(ours: Any, theirs: Any) -> tuple[float, float, str]:
    """The error, the tolerance, and any problem."""
    if isinstance(theirs, list):  # a sequence
        if not isinstance(ours, list | tuple) or len(ours) != len(theirs):
            return math.inf, 0, f"expected a sequence of {len(theirs)} tensors"
        measures = map(_measure, ours, theirs)
        return max(measures, key=lambda each: each[0] - each[1], default=(0, 0, ""))
    if not isinstance(ours, Tensor):
        return math.inf, 0, f"expected a tensor, got {type(ours).__name__}"
    expected, ours = from_numpy(theirs), ours.cpu()
    if ours.shape != expected.shape:
        return math.inf, 0, f"expected shape {list(expected.shape)}, got {list(ours.shape)}"
    if not (ours.is_floating_point() and expected.is_floating_point()):
        if ours.dtype != expected.dtype:
            return math.inf, 0, f"expected {expected.dtype}, got {ours.dtype}"
        tolerance = 0.0
    else:
        tolerance = max(_HALF_TOLERANCES.get(x.dtype, _TOLERANCE) for x in (ours, expected))
    errors = _errors(ours, theirs)
    return (errors.max().item() if errors.numel() else 0.0), tolerance, ""


def _errors(ours: Tensor, theirs: Any) -> Tensor:
    ours, expected = ours.cpu().double(), from_numpy(theirs).double()
    errors = ((ours - expected).abs() / expected.abs().clamp(min=1)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((ours == expected) | (ours.isnan() & expected.isnan()), 0)


def _spread(reference: Reference, inputs: Inputs, output: str, expected: Any) -> Tensor:
    """How far each element moves in ONNX Runtime when the inputs change in their last bit."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return x * (1 + torch.finfo(x.dtype).eps * torch.randn(x.shape, generator=generator).to(x))

    spread = torch.zeros(expected.shape, dtype=torch.float64)
    for _ in range(_NUDGES):
        moved = from_numpy(reference({name: nudge(x) for name, x in inputs.items()})[output])
        if moved.shape == spread.shape:
            spread = spread.maximum(_errors(moved, expected))
    return spread
