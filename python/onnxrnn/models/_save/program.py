"""Exported programs: `.pt2` files, and the way to TorchScript and ONNX."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._process.quiet import quietly
from ..._torch import capture, pytree
from .._runtime import ConvertedModule

_PACKING = frozenset({"pack_padded_sequence", "pad_packed_sequence", "_run_packed"})


def export_without_assumptions(
    module: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any, **options: Any
) -> torch.export.ExportedProgram:
    """By default, torch.export takes for granted that no dynamic size is 0 or 1."""
    try:
        with capture.without_assumptions():
            return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes, **options)
    except RuntimeError as error:
        places = (frame.name for frame in traceback.extract_tb(error.__traceback__))
        if not capture.is_branch_on_data(error) or _PACKING.isdisjoint(places):
            raise
        raise RuntimeError(
            "a PackedSequence cannot be exported: give the padded batch to a layer of onnxrnn.nn, "
            "with lengths="
        ) from error


def export_loosely(
    module: nn.Module, inputs: tuple[Any, ...], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    """A named axis of a converted module need not state the sizes that the model cannot take.

    Any other module may branch on a size in Python, which only the strict form would reveal.
    """
    try:
        return export_without_assumptions(module, inputs, dynamic_shapes)
    except RuntimeError as error:
        is_converted = isinstance(module, ConvertedModule)
        if not (is_converted and capture.is_conflict_with_dynamic_shapes(error)):
            raise
        Dim = torch.export.Dim
        unnamed = pytree.tree_map_only(Dim, lambda _: Dim.DYNAMIC, dynamic_shapes)
        try:
            program = export_without_assumptions(module, inputs, unnamed)
        except Exception:
            raise error from None
        names = {x.__name__ for x in pytree.tree_leaves(dynamic_shapes) if isinstance(x, Dim)}
        fed = program.graph.find_nodes(op="placeholder")[-len(pytree.tree_leaves(inputs)) :]
        sizes = {str(n) for node in fed for n in node.meta["val"].shape if not isinstance(n, int)}
        if len(sizes) < len(names):  # it took two of them for equal, where one may be broadcast
            raise
        if sizes_fixed_at_one(program):
            raise
        return program


def export_most_general(
    module: nn.Module,
    inputs: tuple[Any, ...],
    dynamic_shapes: Any,
    trials: Sequence[Sequence[Iterable[Tensor]]],
) -> torch.export.ExportedProgram:
    """Both ways to export rule out some sizes for some models, so the better one is kept.

    `trials` holds groups of inputs that the program should take, the weightiest group first.
    """

    def refusals(program: torch.export.ExportedProgram) -> list[int]:
        run = program.module()
        return [sum(not accepts(run, each) for each in group) for group in trials]

    with quietly():
        program = torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)
    if any(refused := refusals(program)):
        with quietly(), contextlib.suppress(Exception):
            other = export_without_assumptions(module, inputs, dynamic_shapes)
            program = other if refusals(other) < refused else program
    return program


def squeezed_free_sizes(program: torch.export.ExportedProgram) -> list[torch.SymInt]:
    """torch.export keeps such an axis, where a squeeze without axes would drop it at size 1."""
    nodes = program.graph.find_nodes(op="call_function", target=torch.ops.aten.squeeze.default)
    return [n for node in nodes for n in node.meta["val"].shape if not isinstance(n, int)]


def sizes_fixed_at_one(program: torch.export.ExportedProgram) -> set[str]:
    """Without its assumptions, torch.export keeps the symbol of a size that it found must be 1."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    shapes = (x.shape for x in values if isinstance(x, Tensor))
    dimensions: Iterable[object] = (n for shape in shapes for n in shape)
    sizes = {str(n): n for n in dimensions if isinstance(n, torch.SymInt)}
    if not sizes:
        return set()
    conditions = capture.conditions_on([*sizes.values()]) or "True"
    examples = {name: capture.example_of(size) for name, size in sizes.items()}

    def holds(name: str, size: int) -> bool:
        trial = {f"t{i}": n for i, n in enumerate((examples | {name: size}).values())}
        return eval(conditions, {"math": math, "torch": torch}, trial)

    ones = (name for name, example in examples.items() if example == 1)
    return {name for name in ones if not any(holds(name, size) for size in range(2, 10))}


def accepts(module: Callable[..., Any], inputs: Iterable[Tensor]) -> bool:
    try:
        with torch.no_grad(), quietly():
            module(*inputs)
    except Exception:
        return False
    return True
