"""Keeps the free axes of a converted model free in the file that `to_onnx` writes."""

import warnings
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..._process.quiet import quietly
from .._read.signature import source_of
from .program import accepts

Axis = tuple[int, int]  # an input's position, and one of its axes


class FreeAxes:
    def __init__(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._module, self._inputs, self._source = module, inputs, source_of(module)
        ports, shapes = self._source.get("input_names", []), self._source.get("input_shapes", {})
        is_plain = len(ports) == len(inputs) and all(isinstance(x, Tensor) for x in inputs)
        self._names: dict[Axis, str | None] = {
            (i, axis): name
            for i, port in enumerate(ports if is_plain else ())
            for axis, name in enumerate(shapes.get(port, ())[: inputs[i].dim()])
            if not isinstance(name, int)
        }

    def export(self, export: Callable[[Any], Any]) -> Any:
        """`export` makes an ONNX program for `dynamic_shapes`."""

        def attempt(axes: Collection[Axis]) -> Any:
            shapes = [{a: torch.export.Dim.AUTO for i, a in axes if i == n} for n in positions]
            try:
                with quietly():
                    return export(tuple(shapes))
            except Exception:
                return None

        positions = range(len(self._inputs))
        if not self._names:
            return export(None)
        if (program := attempt(self._names)) is None:
            program = export(None)
            free: list[Axis] = []
            # Axes that must be equal can only be free together.
            groups = _grouped(self._names, self._size)
            for group in groups:
                more = [*free, *group]
                if len(more) < len(self._names) and (wider := attempt(more)) is not None:
                    program, free = wider, more
                elif len(parts := _grouped(group, self._kind)) > 1:
                    groups += parts
        self._name_axes(program.model.graph)
        return program

    def _size(self, axis: Axis) -> int:
        return self._inputs[axis[0]].size(axis[1])

    def _kind(self, axis: Axis) -> str | Axis:
        return self._names[axis] or axis

    def _label(self, axis: Axis) -> str:
        name = f" ({self._names[axis]!a})" if self._names[axis] else ""
        return f"axis {axis[1]}{name} of {self._source['input_names'][axis[0]]!a}"

    def _name_axes(self, graph: Any) -> None:
        sharing: dict[str, list[Axis]] = {}
        fixed = []
        for i, a in self._names:
            if (size := str(graph.inputs[i].shape[a])).isdecimal():
                fixed.append(f"{self._label((i, a))} at {size}")
            else:
                sharing.setdefault(size, []).append((i, a))
        if fixed:
            _warn(f"the file fixes {', '.join(fixed)}: the module cannot be exported with it free")
        for axes in sharing.values():
            if self._broadcasts(axes):
                _warn(f"the file needs one size for {' and '.join(map(self._label, axes))}")
                self._names |= dict.fromkeys(axes, self._names[axes[0]] or "size")
        for i, port in enumerate(graph.inputs):
            _rename(port, [self._names.get((i, a)) for a in range(self._inputs[i].dim())])
        names = {symbol: self._names[axes[0]] for symbol, axes in sharing.items()}
        declared = self._source.get("declared_output_shapes", [])
        for i, port in enumerate(graph.outputs):
            sizes = list(port.shape or ())
            given = declared[i] if len(declared) == len(graph.outputs) else None
            given = given if given and len(given) == len(sizes) else [None] * len(sizes)
            pairs = zip(given, sizes, strict=True)
            _rename(port, [x if isinstance(x, str) else names.get(str(n)) for x, n in pairs])

    def _broadcasts(self, axes: list[Axis]) -> bool:
        """torch.export takes sizes for equal where one of them might be 1."""
        kinds = {axis: self._kind(axis) for axis in axes}
        for single in set(kinds.values()) if len(set(kinds.values())) > 1 else ():
            trial = list(self._inputs)
            for (i, a), kind in kinds.items():
                repeats = trial[i].new_zeros(1 if kind == single else 2, dtype=torch.int64)
                trial[i] = trial[i].index_select(a, repeats) if trial[i].size(a) else trial[i]
            if accepts(self._module.forward, trial):
                return True
        return False


def _grouped(axes: Collection[Axis], key: Callable[[Axis], Any]) -> list[list[Axis]]:
    return [[x for x in axes if key(x) == each] for each in dict.fromkeys(map(key, axes))]


def _rename(port: Any, names: list[str | None]) -> None:
    """A size that torch.export found to be fixed may be a name of digits."""
    if port.shape is not None:
        pairs = zip(port.shape, names, strict=True)
        port.shape = ir.Shape([int(str(n)) if str(n).isdecimal() else name for n, name in pairs])


def _warn(message: str) -> None:
    warnings.warn(f"onnxrnn.to_onnx: {message}", stacklevel=5)
