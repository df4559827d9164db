"""Everything of this package that a converted module calls when it runs or is loaded.

Files written by `torch.save` refer to these names and attributes, so none may be renamed or
removed, and arguments may only be added with a default. All but `ConvertedModule` and
`ImportedNode` must stay within the subset of Python that TorchScript compiles.
"""

# TorchScript skips a block only if its whole condition is `not torch.jit.is_scripting()`.
# ruff: noqa: SIM102

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from . import captured_control_flow, graph_records


def check_input(value: Tensor, name: str, shape: list[int]) -> Tensor:
    """Refuse an input that lacks the rank and sizes folded into the graph. -1 is any size."""
    if not torch.jit.is_scripting():
        if not isinstance(value, Tensor):
            raise TypeError(f"input {name} must be a tensor, got {type(value).__name__}")
        if torch.jit.is_tracing():
            return value
    sizes = value.shape
    fits = len(sizes) == len(shape)
    if fits:
        for axis in range(len(shape)):
            if shape[axis] >= 0 and sizes[axis] != shape[axis]:
                fits = False
    if not fits:
        raise ValueError(
            f"input {name} must have shape {shape} (-1 is any size), got {list(sizes)}"
        )
    return value


def read_ints(values: Tensor) -> list[int]:
    ints: list[int] = values.long().reshape(-1).tolist()
    if not torch.jit.is_scripting():
        captured_control_flow.refuse_tracing("a size that is computed from data")
    return ints


def comparable(size: int) -> int:
    """A size to compare. torch.export takes a dynamic size never to be 0 or 1, and would drop the
    other outcome without a word; so there the size becomes a tensor, as does the outcome."""
    if not torch.jit.is_scripting():
        if captured_control_flow.is_exporting_dynamic(size):
            return torch.scalar_tensor(size, dtype=torch.int64)  # type: ignore[return-value]
    return size


def read_flag(condition: Tensor) -> bool:
    """The condition as a bool; while PyTorch captures the graph, the tensor itself."""
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return condition  # type: ignore[return-value]
    return bool(condition)


def flag_to_tensor(like: Tensor, flag: bool) -> Tensor:
    if not torch.jit.is_scripting():
        if isinstance(flag, Tensor):
            return flag.to(like)
    return like.new_full([], int(flag))


def choose(flag: bool, if_true: int, if_false: int) -> int:
    if not torch.jit.is_scripting():
        captured_control_flow.refuse_tracing("a choice between two sizes")
    return if_true if flag else if_false


def maximum(a: int, b: int) -> int:
    if not torch.jit.is_scripting():
        if torch.compiler.is_compiling():
            return torch.sym_max(a, b)  # type: ignore[return-value]
        if torch.jit.is_tracing():  # where sizes are tensors
            return torch.maximum(*map(torch.as_tensor, (a, b)))  # type: ignore[return-value]
    return max(a, b)


def truncating_divide(a: int, b: int) -> int:
    is_negative = maximum(0, -a * b) - maximum(0, -a * b - 1)  # no branch, which tracing freezes
    return (1 - 2 * is_negative) * (maximum(a, -a) // maximum(b, -b))


def size_or(size: int, if_zero: int) -> int:
    """Has no branch, since torch.export cannot take one on a size that was read from data."""
    return size + maximum(0, 1 - size * size) * if_zero


def broadcast(a: int, b: int) -> int:
    """The size that two compatible sizes broadcast to."""
    return maximum(a, b) * (1 - maximum(0, 1 - a * b))


def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    rank = x.dim() + len(axes)
    for axis in sorted([axis + rank if axis < 0 else axis for axis in axes]):
        x = x.unsqueeze(axis)
    return x


def linear_on_free_axes(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch.export rules out a batch of 1 if it must merge it with a computed axis before it."""
    if not torch.jit.is_scripting():
        if captured_control_flow.is_exporting_computed(x.size(0)):
            return nn.functional.linear(x.transpose(0, 1).contiguous(), weight, bias).transpose(
                0, 1
            )
    return nn.functional.linear(x, weight, bias)


def as_sequence(tensors: list[Tensor]) -> list[Tensor]:
    return list(tensors)


def empty_sequence() -> list[Tensor]:
    tensors: list[Tensor] = []
    return tensors


def with_inserted(tensors: list[Tensor], tensor: Tensor, position: int) -> list[Tensor]:
    if not -len(tensors) <= position <= len(tensors):
        raise IndexError(f"position {position} lies outside a sequence of {len(tensors)} tensors")
    return tensors[:position] + [tensor] + tensors[position:]  # noqa: RUF005  TorchScript has no *


def with_erased(tensors: list[Tensor], position: int) -> list[Tensor]:
    result = list(tensors)
    result.pop(position)
    return result


def arange(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def shape_to_tensor(like: Tensor, value: Tensor) -> Tensor:
    """The shape of a value whose rank was not known at conversion."""
    sizes = [like.new_full([1], size) for size in value.shape]
    return torch.cat(sizes) if len(sizes) > 0 else like.new_empty([0])


class If(nn.Module):
    """An ONNX If that was not decided at conversion. Both branches get all the operands."""

    def __init__(self, label: str, then_branch: nn.Module, else_branch: nn.Module, alike: bool):
        super().__init__()
        self.label = label
        self.then_branch = then_branch
        self.else_branch = else_branch
        self.alike = alike  # whether the branches' results are known to have the same ranks

    def forward(self, condition: bool, operands: list[Tensor]) -> list[Tensor]:
        if not torch.jit.is_scripting():
            captured_control_flow.refuse_tracing(self.label)
            if isinstance(condition, Tensor) and (
                self.alike or captured_control_flow.is_exporting()
            ):
                return captured_control_flow.keep_both_branches(self, condition, operands)
        if condition:
            return self.then_branch(operands)
        return self.else_branch(operands)


class Loop(nn.Module):
    """An ONNX Loop or Scan.

    The body maps [step, *carried, *operands] to [condition, *carried, *slices]. The results are the
    last carried values, then each slice joined along its axis, or `empties` if there was no step.
    """

    def __init__(self, label: str, body: nn.Module, reads_condition: bool):
        super().__init__()
        self.label = label
        self.body = body
        self.reads_condition = reads_condition

    def forward(
        self,
        steps: int,
        proceed: bool,
        step: Tensor,
        carried: list[Tensor],
        operands: list[Tensor],
        axes: list[int],
        empties: list[Tensor],
    ) -> list[Tensor]:
        if not torch.jit.is_scripting():
            if captured_control_flow.must_keep_loop(self, steps, proceed):
                return captured_control_flow.keep_loop(
                    self, steps, proceed, step, carried, operands, axes
                )
        slices: list[list[Tensor]] = []
        while proceed and len(slices) < steps:
            results = self.body([step] + carried + operands)  # noqa: RUF005  TorchScript has no *
            slices.append(results[1 + len(carried) :])
            carried = results[1 : 1 + len(carried)]
            step = step + 1
            if self.reads_condition:
                proceed = bool(results[0])
        if len(slices) == 0:
            return carried + empties
        return carried + [torch.cat([row[i] for row in slices], axes[i]) for i in range(len(axes))]


class ImportedNode(nn.Module):
    """One node as onnx2fx converts it. Its closures cannot be pickled, so they are made anew."""

    def __init__(self, model: bytes):
        # A module without such a node loads without these.
        from onnx import load_model_from_string
        from onnx2fx.graph_builder import GraphBuilder

        super().__init__()
        self.model = model
        self.converted = GraphBuilder(load_model_from_string(model)).build()

    def forward(self, *inputs: Any) -> Any:
        return self.converted(*inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ImportedNode, (self.model,)


class ConvertedModule(fx.GraphModule):
    """A `GraphModule` that is saved as its nodes.

    The base class saves its Python source and traces that on loading, which would enter the
    functions above and freeze whatever is computed from buffers alone.
    """

    onnx_source = ""  # what `verify` needs to know about the conversion, as JSON

    def __reduce__(self) -> tuple[Any, ...]:
        members = {**self._parameters, **self._buffers, **self._modules}
        return load_module, (
            graph_records.write(self.graph),
            members,
            self.onnx_source,
            self.training,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConvertedModule":
        result: Any = super().__deepcopy__(memo)
        result.onnx_source = self.onnx_source
        return result

    def __copy__(self) -> "ConvertedModule":
        result = ConvertedModule(self, copy.deepcopy(self.graph))
        result.onnx_source = self.onnx_source
        return result


def load_module(
    records: list[graph_records.Record], members: dict[str, Any], source: str, training: bool
) -> ConvertedModule:
    return assemble(graph_records.read(records), members, source).train(training)


def assemble(graph: fx.Graph, members: dict[str, Any], source: str = "") -> ConvertedModule:
    module = ConvertedModule(members, graph)
    module.onnx_source = source
    return module
