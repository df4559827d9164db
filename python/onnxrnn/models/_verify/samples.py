"""Makes up inputs for a model. It does not say which free sizes are valid, so they are tried."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from onnx import GraphProto

from .._read.graphs import walk
from .._read.signature import Port
from .._read.tensors import from_proto

Inputs = dict[str, torch.Tensor]
_Sizes = dict[str, int]  # by the name of the free axis

_USUAL_SIZE = 16
_LONG_SIZES = (16, 64, 256, 512, 1024, 4096, 16000)
_MOST_ELEMENTS = 2**26


@dataclass(frozen=True)
class Samples:
    inputs: list[Inputs]
    unvaried: list[str]  # the free axes for which only one size was found
    singles: dict[str, Inputs]  # for each free axis that can have size 1, inputs with it

    def notes(self) -> list[str]:
        return [f"Found only one size that runs for axis {axis}." for axis in self.unvaried]

    def for_export(self) -> tuple[tuple[torch.Tensor, ...], tuple[dict[int, Any], ...]]:
        """An example and `dynamic_shapes`, in which each axis that took two sizes is dynamic."""
        by_input = list(zip(*(each.values() for each in self.inputs), strict=True))
        varied = [
            [axis for axis in range(xs[0].dim()) if len({x.shape[axis] for x in xs}) > 1]
            for xs in by_input
        ]

        def ones(example: Inputs) -> int:  # export takes a size of 1 for fixed
            pairs = zip(example.values(), varied, strict=True)
            return sum(x.shape[axis] == 1 for x, axes in pairs for axis in axes)

        example = tuple(min(self.inputs, key=ones).values())
        return example, tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varied)


def find_samples(graph: GraphProto, ports: list[Port], run: Callable[[Inputs], object]) -> Samples:
    """Inputs that `run` takes without raising, with two sizes of each free axis where possible."""
    for port in ports:
        if port.shape is None or port.dtype is None:
            raise ValueError(
                f"cannot make up input {port.name!a}, which is not a tensor of known rank; "
                "give its shape, or pass inputs"
            )
    axes = list(dict.fromkeys(a for port in ports for a in _axes(port) if isinstance(a, str)))
    errors: list[Exception] = []

    specials = [{name: value} for name, value in _special_values(graph, ports)]
    usual: Inputs = {}  # a special value, if the model runs only with one

    def attempt(sizes: _Sizes, seed: int, fixed: Inputs | None = None) -> Inputs | None:
        try:
            run(inputs := _make(ports, sizes, seed) | usual | (fixed or {}))
        except Exception as error:  # any refusal means that these sizes do not fit
            errors.append(error)
            return None
        return inputs

    for usual in [{}, *specials]:  # noqa: B007  attempt reads it
        tried = ((sizes, attempt(sizes, seed=0)) for sizes in _first_sizes(axes))
        base, first = next((pair for pair in tried if pair[1] is not None), ({}, None))
        if first is not None:
            break
    if first is None:
        raise ValueError(
            "found no inputs that the model accepts; give their shapes, give a flag its value with "
            "constants= or --constant, or pass inputs. "
            f"The first try gave: {str(errors[0]).strip().splitlines()[0]}"
        ) from errors[0]

    # Near its smallest size a model may normalise over one frame, which only amplifies rounding.
    for axis in axes:
        if base[axis] >= _USUAL_SIZE and attempt(base | {axis: base[axis] // 2}, 0) is None:
            for factor in (8, 2):
                if (longer := attempt(base | {axis: factor * base[axis]}, 0)) is not None:
                    base, first = base | {axis: factor * base[axis]}, longer
                    break

    found, unvaried, singles = [first], list(axes), {}
    for together in _groups(axes, unvaried):
        for change in (lambda n: n + 3, lambda n: 2 * n, lambda n: n // 2 or 2):
            sizes = base | {axis: change(base[axis]) for axis in together}
            if (inputs := attempt(sizes, seed=len(found))) is not None:
                found.append(inputs)
                unvaried[:] = (axis for axis in unvaried if axis not in together)
                if (single := attempt(base | dict.fromkeys(together, 1), len(found))) is not None:
                    singles[together[0]] = single
                break
    for fixed in specials:
        special = (attempt(sizes, len(found), fixed) for sizes in _first_sizes(axes))
        found += itertools.islice(filter(None, special), 1)
    return Samples(found, unvaried, singles)


def _special_values(graph: GraphProto, ports: list[Port]) -> Iterator[tuple[str, torch.Tensor]]:
    """Values of one-element inputs that may choose a branch, which chance would hardly hit."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored.update((n.output[0], n.attribute[0].t) for n in graph.node if n.op_type == "Constant")
    for port in ports:
        shape: Any = port.shape
        if any(size != 1 for size in shape):
            continue
        values: list[float] = [False, True] if port.dtype == torch.bool else []
        for node in walk(graph.node):
            if node.op_type == "Equal" and port.name in node.input:
                others = (stored[name] for name in node.input if name in stored)
                values += [
                    x.item()
                    for x in (from_proto(t) for t in others if t.data_type)
                    if x.numel() == 1
                ]
        for value in dict.fromkeys(values):
            yield port.name, torch.full(shape, value, dtype=port.dtype)


def _axes(port: Port) -> list[int | str]:
    shape = port.shape or ()
    return [f"{port.name}[{i}]" if axis is None else axis for i, axis in enumerate(shape)]


def _first_sizes(axes: list[str]) -> Iterator[_Sizes]:
    yield dict.fromkeys(axes, _USUAL_SIZE)
    for others, size, axis in itertools.product((2, 1), _LONG_SIZES, reversed(axes)):
        yield dict.fromkeys(axes, others) | {axis: size}
    yield dict.fromkeys(axes, 1)


def _groups(axes: list[str], unvaried: list[str]) -> Iterator[tuple[str, ...]]:
    """Axes to change at once: some must stay equal although the model names them differently."""
    yield from itertools.combinations(axes, 1)
    if len(unvaried) > 2:
        yield tuple(unvaried)
    for count in (2, 3):
        for group in itertools.islice(itertools.combinations(list(unvaried), count), 50):
            if all(axis in unvaried for axis in group):
                yield group


def _make(ports: list[Port], sizes: _Sizes, seed: int) -> Inputs:
    generator = torch.Generator().manual_seed(seed)
    inputs = {}
    for port in ports:
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in _axes(port)]
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError(f"input {port.name!a} of shape {shape} is too large to make up")
        values = torch.rand(shape, generator=generator, dtype=torch.float32)
        if port.dtype == torch.bool:
            values = values < 0.5
        elif port.dtype is not None and not port.dtype.is_floating_point:
            values = 1 + (values < 0.5)  # valid as a length and as a token
        inputs[port.name] = values.to(port.dtype)
    return inputs
