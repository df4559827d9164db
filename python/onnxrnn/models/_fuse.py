"""`fuse`: a whole call of a module as one step program."""

import inspect
import json
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._process.generators import generator_states
from .._process.quiet import ignoring_warnings
from .._program import structure
from .._program.code import ONCE, READS_INPUT, NotHeld, Port
from .._program.format import assemble
from .._program.lowering import Lowering
from .._program.module import Fused
from .._program.recording import Recording, Ref
from .._torch.rehearsal import Rehearsal
from ._freeze import frozen_copy
from ._read.signature import source_of
from ._save.arguments import read_arguments
from ._save.kept_state import disturbed, refuse_kept_state

_MOST_CALLS = 50_000  # of operators, for which lowering takes half a minute


def fuse(module: nn.Module, example_inputs: Any, *, weights: torch.dtype = torch.float32) -> Fused:
    """Make an inference module that runs a whole call of `module` as one operator.

    Args:
        module: A converted, frozen or plain PyTorch module on the CPU. It is not changed. The
            result computes what it does in eval mode.
        example_inputs: A tuple of its arguments. Their sizes, dtypes and nesting are fixed from
            then on, as are the values of those that are not tensors.
        weights: How the weights of recurrent and large linear layers are stored, as in `freeze`.

    Returns:
        A module with the same arguments and results, and a method `save(path)`. `torch.vmap` of it
        serves any number of streams.

    Raises:
        RuntimeError: A program cannot hold the call. The message names the operator and its place.
        TypeError, ValueError: An argument is wrong.
    """
    inputs, _ = read_arguments(module, example_inputs, None)
    with ignoring_warnings(r"onnxrnn\.freeze did not pack .*: (?!it is already packed)"):
        frozen = frozen_copy(module, weights, keeps_packed=weights == torch.float32)
    generators = generator_states()
    program = program_for(frozen, inputs, weights)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        refuse_kept_state(frozen, inputs, buffers_carry=False)
    if generators != generator_states():  # only a warning, as the module may ignore what it drew
        warnings.warn(
            "The module, or another thread, drew from Python's or NumPy's random generator. The "
            "fused module does not draw again: it repeats the choices of one call.",
            stacklevel=2,
        )
    return Fused(program)


def program_for(
    module: nn.Module, inputs: tuple[Any, ...], weights: torch.dtype, most_calls: int = _MOST_CALLS
) -> Tensor:
    """Of a module that has been frozen."""
    examples: dict[str, Tensor] = {}
    named = zip(_names_of(module, len(inputs)), inputs, strict=True)
    arguments = {name: structure.describe(x, name, examples) for name, x in named}
    for name, x in examples.items():
        if not x.is_cpu:
            raise ValueError(f"example_inputs must be on the CPU, got {name} on {x.device}")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            run = _Run(module, arguments, list(examples.values()), most_calls)
            program = _lower(run, examples, weights)
            _refuse_other_runs(run, examples)
        except NotHeld as reason:
            advice = _advice_on_constants(module, examples) if READS_INPUT in str(reason) else ""
            raise RuntimeError(f"onnxrnn.fuse cannot hold {reason}.{advice}") from None
    return program


def _advice_on_constants(module: nn.Module, examples: dict[str, Tensor]) -> str:
    """A converted model's branch is mostly chosen by a flag, such as a sample rate."""
    source = source_of(module)
    named = zip(_onnx_names(source.get("input_names"), examples), examples.values(), strict=True)
    flags = [name for name, x in named if x.numel() == 1]
    if not source or not flags:
        return ""
    return f" To give {flags!a} constant values, use convert's constants=, or --constant."


def _names_of(module: nn.Module, count: int) -> list[str]:
    if isinstance(module, Fused):
        raise TypeError("module must not be fused already")
    parameters = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{i}" for i in range(len(names), count))][:count]


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


class _Run:
    """A recorded call, on copies of the inputs."""

    def __init__(
        self,
        module: nn.Module,
        arguments: dict[str, Any],
        inputs: list[Tensor],
        most_calls: int = _MOST_CALLS,
    ) -> None:
        self.module, self.arguments = module, arguments
        self.outputs: dict[str, Tensor] = {}
        inputs = [_copy(x) for x in inputs]
        args = structure.build(["tuple", list(arguments.values())], iter(inputs))
        with Rehearsal(), Recording(inputs, most_calls) as self.recording:
            result = module(*args)
        self.results = structure.describe(result, "output", self.outputs)
        self.refs: list[Ref] = [self.recording.ref(x) for x in self.outputs.values()]

    def is_like(self, other: "_Run") -> bool:
        a, b = self.recording, other.recording
        if repr((a.calls, self.refs, self.results)) != repr((b.calls, other.refs, other.results)):
            return False
        pairs = ((n, a.storages[n], b.storages[n]) for n in a.outside if a.storages[n].numel())
        return a.outside == b.outside and all(
            torch.equal(x.nan_to_num(), y.nan_to_num())
            if n in a.literals
            else x.data_ptr() == y.data_ptr()
            for n, x, y in pairs
        )


def _lower(run: _Run, examples: dict[str, Tensor], weights: torch.dtype) -> Tensor:
    lowering = Lowering(run.recording, weights, ONCE)
    source = source_of(run.module)
    names = _onnx_names(source.get("input_names"), examples)
    inputs = [
        lowering.add_input(name, ref.storage, _copy(x), ONCE)
        for name, x, ref in zip(names, examples.values(), run.recording.inputs, strict=True)
    ]
    if source:  # for `verify`, which then makes up inputs of these sizes
        source["input_shapes"] |= {
            x.name: x.shape for x in inputs if x.name in source["input_names"]
        }
    lowering.replay()
    for port, ref in zip(inputs, run.recording.inputs, strict=True):
        if ref.storage in lowering.written and ref not in run.refs:
            raise NotHeld(f"a call that writes to its input {port.name!r} and does not return it")
    results = [lowering.tensor(ref) for ref in run.refs]
    for (name, seen), again in zip(run.outputs.items(), results, strict=True):
        if lowering.seed is None and not torch.allclose(seen, again, 1e-3, 1e-4, equal_nan=True):
            raise NotHeld(f"a call whose {name} does not follow from torch's operators alone")
    names = _onnx_names(source.get("output_names"), run.outputs)
    outputs = [lowering.add_output(name, x) for name, x in zip(names, results, strict=True)]
    notes = {
        "arguments": run.arguments,
        "results": run.results,
        "inputs": [_label(port) for port in inputs],
        "outputs": [_label(port) for port in outputs],
        "is_random": lowering.seed is not None,
        "layers": Counter(label for _, label in lowering.layers.values()),
        "onnx_source": json.dumps(source) if source else "",
    }
    seeds = [lowering.seed] if lowering.seed else []
    return assemble(lowering.builder.code, inputs + seeds, outputs, bool(seeds), notes)


def _onnx_names(given: list[str] | None, own: dict[str, Tensor]) -> list[str]:
    return given if given and len(given) == len(own) else list(own)


def _label(port: Port) -> str:
    return f"{port.name} {port.buffer.dtype}{list(port.shape)}"


def _refuse_other_runs(first: _Run, examples: dict[str, Tensor]) -> None:
    """Another call, on other values, must run the same operators on the same constants."""

    def again() -> _Run:
        try:
            return _Run(first.module, first.arguments, [disturbed(x) for x in examples.values()])
        except Exception:  # other values need not be valid
            return _Run(first.module, first.arguments, list(examples.values()))

    second = again()
    if not first.is_like(second) and not second.is_like(again()):  # the first may fill a cache
        raise NotHeld(
            "a module whose calls differ from one to the next. If it keeps state, take that as an "
            "argument and return the new one"
        )
