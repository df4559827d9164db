"""`InferenceSession`: ONNX Runtime's interface, on the fastest form that each call can have."""

import os
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import _C
from ..._packed import check_storage_type
from ..._program import structure
from ..._program.format import read_notes
from ..._program.module import SEEDS
from ..._torch import pytree
from .._convert import convert
from .._freeze import freeze
from .._fuse import program_for
from .._read.loading import load_model, parse
from .._read.signature import source_of
from .._read.tensors import from_numpy, to_numpy
from .plans import History, Plan, Plans
from .ports import ModelMetadata, NodeArg, checked_feed

_PROVIDER = "CPUExecutionProvider"
_MOST_CALLS = 4000  # of operators in a program, so that planning takes a few seconds at most
_MOST_CHOOSING = 8  # elements of an input whose value may be fixed in a program


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. Any number of threads may call `run`.

    It runs the frozen module, and fuses it for the sizes that recur. Printing the session tells
    which form runs, and why.

    Args:
        path_or_bytes: An ONNX model that `convert` takes.
        sess_options: ONNX Runtime's `SessionOptions`. Only `intra_op_num_threads` counts.
        providers, provider_options: As in ONNX Runtime. The model runs on the CPU in any case.
        weights: How the weights are stored, as in `freeze`.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        weights: torch.dtype = torch.float32,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(
                f"path_or_bytes must be a path or bytes, got {type(path_or_bytes).__name__}"
            )
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            raise TypeError(
                f"sess_options must be a SessionOptions, got {type(sess_options).__name__}"
            )
        check_storage_type(weights)
        first = providers if isinstance(providers, str) else next(iter(providers or [_PROVIDER]))
        if (first := first[0] if isinstance(first, tuple) else first) != _PROVIDER:
            warnings.warn(f"onnxrnn has no {first}, so the model runs on the CPU", stacklevel=2)

        is_bytes = isinstance(path_or_bytes, bytes)
        model = load_model(parse(path_or_bytes, "path_or_bytes") if is_bytes else path_or_bytes)  # type: ignore[arg-type]
        graph = model.graph
        stored = {x.name for x in graph.initializer} | {
            x.values.name for x in graph.sparse_initializer
        }
        self._inputs = [NodeArg.read(info) for info in graph.input if info.name not in stored]
        module = convert(model)
        known = source_of(module)["output_shapes"]
        self._outputs = [NodeArg.read(info, known[info.name]) for info in graph.output]
        self._metadata = ModelMetadata.read(model)
        self._names = [each.name for each in self._inputs]
        self._places = {each.name: index for index, each in enumerate(self._outputs)}
        self._types = {
            x.name: type(x.type).FromString(x.type.SerializeToString())
            for x in graph.input
            if x.name not in stored
        }
        self._weights = weights
        self._threads = max(getattr(sess_options, "intra_op_num_threads", 0), 0) or 2**15
        self._module = _frozen(module, weights)

        self._choosing: list[int] = []  # the inputs whose values are part of a plan's key
        self._plans = Plans(all(type(n) is int for each in self._inputs for n in each.shape))
        self._lock, self._planning = threading.Lock(), threading.Lock()
        self._last: Plan | None = None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them, as NumPy arrays. `run_options` has no effect."""
        try:
            arrays = [input_feed[name] for name in self._names]
            plan = (
                self._plans.by_key[self._key_of(arrays)] if len(input_feed) == len(arrays) else None
            )
        except (AttributeError, IndexError, KeyError, TypeError):
            plan = None
        results = self._run_fused(plan, arrays) if plan else None
        if results is None:
            results = self._run_checked(input_feed)
        if not output_names:
            return results
        try:
            return [results[self._places[name]] for name in output_names]
        except (KeyError, TypeError):
            raise ValueError(
                f"output_names must list some of {list(self._places)!a}, got {output_names!a}"
            ) from None

    def __repr__(self) -> str:
        with self._lock:
            lines = [(key, plan.reason) for key, plan in self._plans.by_key.items()]
            waiting = [*self._plans.histories.items()][-4:]
        lines += [
            (key, f"frozen, as {x.calls} calls have not yet paid for a plan") for key, x in waiting
        ]
        last = "none" if self._last is None else "fused" if self._last.program else "frozen"
        described = (f"\n  {self._described(key)}: {reason}" for key, reason in lines)
        return f"onnxrnn.InferenceSession(last call: {last}{''.join(described)})"

    def _described(self, key: tuple[Any, ...]) -> str:
        shapes = [f"{name} {list(shape)}" for name, shape in zip(self._names, key, strict=False)]
        values = zip(self._choosing, key[len(self._names) :], strict=False)
        return ", ".join(shapes + [f"{self._names[i]} = {list(value)}" for i, value in values])

    def _key_of(self, arrays: list[np.ndarray]) -> tuple[Any, ...]:
        key = [x.shape for x in arrays]
        for index in self._choosing:
            x = arrays[index]
            key.append(tuple(x.ravel().tolist()) if x.size <= _MOST_CHOOSING else ())
        return tuple(key)

    def _run_fused(self, plan: Plan, arrays: list[np.ndarray]) -> list[Any] | None:
        """None if the frozen module has to run, if only to say what is wrong."""
        if plan.program is None:
            return None
        if plan.is_random:
            arrays = [*arrays, torch.randint(SEEDS, (), device="cpu").numpy()]
        if (results := plan.program.run(arrays)) is None:
            return None
        plan.calls += 1
        self._last = plan
        return structure.build(plan.results, iter(results)) if plan.results else results

    def _run_checked(self, input_feed: Any) -> list[Any]:
        feed = checked_feed(input_feed, self._types, self._names)
        arrays = [feed[name] for name in self._names]
        key = self._key_of(arrays) if all(isinstance(x, np.ndarray) for x in arrays) else None
        plan = self._plans.by_key.get(key)
        if plan and (results := self._run_fused(plan, arrays)) is not None:
            return results

        start = time.perf_counter()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            inputs = pytree.tree_map_only(np.ndarray, _as_tensor, arrays)
            result = self._module.forward(*inputs)  # calling the module would print each failure
        results = [result] if len(self._outputs) == 1 else list(result)
        results = pytree.tree_map_only(Tensor, lambda x: to_numpy(x.contiguous()), results)
        self._last = plan if plan and not plan.program else Plan("")
        if key is not None and plan is None:
            with self._lock:
                history = self._plans.note_frozen_call(key, time.perf_counter() - start)
            if history and self._planning.acquire(blocking=False):  # the others go on meanwhile
                try:
                    self._add_plan(arrays, history)
                finally:
                    self._planning.release()
        return results

    def _add_plan(self, arrays: list[np.ndarray], history: History) -> None:
        if self._key_of(arrays) in self._plans.by_key:
            return
        start = time.perf_counter()
        small = [
            i for i, x in enumerate(arrays) if x.dtype.kind in "biu" and x.size <= _MOST_CHOOSING
        ]
        choosing = self._choosing
        plan = self._plan(arrays, [i for i in choosing if i in small])
        if plan.program is None and set(small) - set(choosing):
            other = self._plan(arrays, small)
            plan, choosing = (
                (other, sorted({*choosing, *small})) if other.program else (plan, choosing)
            )
        if plan.program and history.fastest * 1.25 < min(
            self._time(plan, arrays) for _ in range(2)
        ):
            plan = Plan("frozen, which was faster than fused")
        with self._lock:
            if choosing != self._choosing:  # which gives every feed another key
                self._plans.by_key, self._choosing = {}, choosing
                self._plans.histories.clear()
            self._plans.add(self._key_of(arrays), plan, time.perf_counter() - start)

    def _plan(self, arrays: list[np.ndarray], fixed: list[int]) -> Plan:
        inputs = tuple(map(_as_tensor, arrays))
        module = _WithValues(self._module, {index: inputs[index].clone() for index in fixed})
        try:
            program = program_for(module, inputs, self._weights, _MOST_CALLS)
        except (RuntimeError, TypeError) as error:
            return Plan(f"frozen, as {str(error).removeprefix('onnxrnn.')}")
        notes = read_notes(program)
        results = [notes["results"]] if len(self._outputs) == 1 else notes["results"][1]
        nested = None if all(each == structure.TENSOR for each in results) else ["list", results]
        runner = _C.ProgramOnArrays(program, self._threads)
        return Plan("fused", runner, nested, notes["is_random"], len(program))

    def _time(self, plan: Plan, arrays: list[np.ndarray]) -> float:
        start = time.perf_counter()
        plan.program.run([*arrays, *[np.zeros((), np.int64)] * plan.is_random])
        return time.perf_counter() - start


class _WithValues(nn.Module):
    """Ignores some of its inputs, in favour of fixed values."""

    def __init__(self, module: nn.Module, values: dict[int, Tensor]) -> None:
        super().__init__()
        self.module, self.values = module, values

    def forward(self, *inputs: Tensor) -> Any:
        return self.module.forward(*(self.values.get(i, x) for i, x in enumerate(inputs)))


def _frozen(module: nn.Module, weights: torch.dtype) -> nn.Module:
    """Only float32 layers can be packed."""
    is_single = all(x.dtype == torch.float32 for x in module.buffers() if x.is_floating_point())
    try:
        return freeze(module, weights=weights)
    except TypeError:
        if is_single or weights != torch.float32:
            raise
        return module


def _as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype.kind == "V":  # a type that NumPy itself lacks, such as bfloat16
        return from_numpy(array)
    return torch.from_numpy(np.require(array, requirements=["C", "A", "W", "E"]))
