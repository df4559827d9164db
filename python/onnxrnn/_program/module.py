"""The module that `fuse` returns. Files written by `torch.save` name its class."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from onnxrnn._operators.shortcuts import run_program
from onnxrnn._packed import Packed
from onnxrnn._process.files import draft_of, writable

from . import structure
from .format import as_tensor, read_notes

SEEDS = 2**62
_CPU = torch.device("cpu")


class Fused(Packed):
    """Runs a whole call of a module as one operator, at the sizes that it was made for."""

    __name__ = "the fused module"  # or torch.vmap prints it in each call

    def __init__(self, program: Tensor) -> None:
        results, _ = torch.ops.onnxrnn._check_program(program)
        super().__init__(program, results)
        notes = read_notes(program)
        self._arguments, self._results = notes["arguments"], notes["results"]
        self._is_random = notes["is_random"]
        self.onnx_source = notes.get("onnx_source", "")
        self._storage_types = {getattr(torch, x.rpartition(" ")[2]) for x in notes["layers"]}
        # The usual call skips the walks through nested arguments and results.
        is_flat = all(each == structure.TENSOR for each in self._arguments.values())
        self._flat_count = len(self._arguments) if is_flat else -1
        self._returns_tuple = structure.is_flat_tuple(self._results)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args
        if kwargs or len(args) != self._flat_count:
            inputs = structure.tensors_of_call(self._arguments, args, kwargs)
        for x in inputs:
            if not isinstance(x, Tensor):
                structure.tensors_of_call(self._arguments, args, kwargs)  # which names it
        if self._is_random:
            inputs = (*inputs, torch.randint(SEEDS, (), device=_CPU))
        results = run_program(self._buffers["packed"], inputs, self.form, 0)
        if self._returns_tuple:
            return tuple(results)
        return structure.build(self._results, iter(results))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file that `onnxrnn.load` and the C runtime read, on any processor."""
        with draft_of(writable(path)) as draft:
            draft.write_bytes(self.packed.numpy().data)

    def extra_repr(self) -> str:
        notes = read_notes(self.packed)
        _, arena = torch.ops.onnxrnn._check_program(self.packed)
        counts = Counter(notes["instructions"])
        kinds = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        return "\n".join(
            [
                f"inputs: {', '.join(notes['inputs'])}",
                f"outputs: {', '.join(notes['outputs'])}",
                f"instructions: {counts.total()} ({kinds})",
                f"weights: {notes['constants']:,} bytes",
                f"scratch: {arena:,} bytes for each stream",
                *(f"  {n} x {layer}" for layer, n in notes["layers"].items()),
            ]
        )

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript needs a `forward` with named and typed arguments."""
        graph = fx.Graph()
        inputs: list[fx.Node] = []
        for name, expected in self._arguments.items():
            argument = graph.placeholder(name, structure.annotation_of(expected))
            inputs += structure.tensors_in_graph(expected, argument, name)
        if self._is_random:
            inputs.append(graph.call_function(torch.randint, (SEEDS, [])))
        arguments = graph.get_attr("packed"), inputs, self.form, 0
        results = fx.Proxy(graph.call_function(torch.ops.onnxrnn._run_program, arguments))
        graph.output(structure.build(self._results, _items_of(results)))
        return fx.GraphModule({"packed": self.packed}, graph, "Fused")

    def __reduce__(self) -> tuple[Any, ...]:
        """All that follows from the program is read from it again."""
        own = vars(Fused(self.packed)).keys() - vars(nn.Module()).keys()
        state = {key: value for key, value in self.__getstate__().items() if key not in own}
        return Fused, (self.packed,), state

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        if (given := state.get(f"{prefix}packed")) is not None:
            other = Fused(given.clone())
            if (theirs := other._ports()) != (own := self._ports()):
                raise RuntimeError(
                    f"{prefix}packed must be a program with {own}, got one with {theirs}"
                )
            for name in ("packed", "_is_random", "_storage_types"):
                setattr(self, name, getattr(other, name))
        nn.Module._load_from_state_dict(self, state, prefix, *others)

    def _ports(self) -> dict[str, Any]:
        notes = read_notes(self.packed)
        return {key: notes[key] for key in ("inputs", "outputs", "arguments", "results")}


def load_fused(path: Path) -> Fused:
    try:
        return Fused(as_tensor(bytearray(path.read_bytes())))
    except RuntimeError as error:
        raise ValueError(f"{path}: {str(error).partition('_check_program: ')[2]}") from None


def _items_of(results: fx.Proxy) -> Iterator[fx.Node]:
    return (results[index].node for index in itertools.count())  # type: ignore[index]
