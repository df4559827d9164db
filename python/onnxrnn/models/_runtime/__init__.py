"""Everything of this package that a converted module calls when it runs or is loaded.

Files written by `torch.save` refer to these names and attributes, so none may be renamed or
removed, and arguments may only be added with a default. All but `ConvertedModule` and
`ImportedNode` must stay within the subset of Python that TorchScript compiles.
"""

# TorchScript skips a block only if its whole condition is `not is_scripting()`.
# ruff: noqa: SIM102

import copy
import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._torch import pytree
from ..._torch.capture import check_symbolic, is_compiling, is_export_at_its_root, is_exporting
from ..._torch.modules import renew_uncounted_integers
from ..._torch.scripting import is_scripting, is_tracing
from . import (
    batched_layers,
    captured_control_flow,
    checkpoints,
    free_sizes,
    graph_records,
    mapped,
    short_convolutions,
)
from .dtypes import wrong_dtype
from .fused_loops import run_ahead

_PICKLE_VERSION = 2


def check_input(value: Tensor, name: str, shape: list[int]) -> Tensor:
    """Refuse an input that lacks the rank and sizes folded into the graph. -1 is any size."""
    if not is_scripting():
        if not isinstance(value, Tensor):
            raise TypeError(f"input {name} must be a tensor, got {type(value).__name__}")
        if is_tracing():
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


def divide_integers(a: Tensor, b: Tensor) -> Tensor:
    """The lowest integer divided by -1 gives itself. In `torch.div` it ends the process."""
    negates = b == -1
    return torch.where(negates, -a, torch.div(a, b.masked_fill(negates, 1), rounding_mode="trunc"))


def read_ints(values: Tensor) -> list[int]:
    if not is_scripting():
        captured_control_flow.refuse_tracing("a size that is computed from data")
        values = mapped.agreed(values, "a size that is computed from data")
    ints: list[int] = values.long().reshape(-1).tolist()
    return ints


def comparable(size: int) -> int:
    """A size to compare. torch.export takes a dynamic size never to be 0 or 1, and would drop the
    other outcome without a word; so there the size becomes a tensor, as does the outcome."""
    if not is_scripting():
        if captured_control_flow.is_exporting_dynamic(size):
            return torch.scalar_tensor(size, dtype=torch.int64)  # type: ignore[return-value]
    return size


def read_flag(condition: Tensor) -> bool:
    """The condition as a bool; while PyTorch captures or maps the graph, the tensor itself."""
    if not is_scripting():
        if is_compiling() or is_tracing() or mapped.is_mapped(condition):
            return condition  # type: ignore[return-value]
    return bool(condition)


def flag_to_tensor(like: Tensor, flag: bool) -> Tensor:
    if not is_scripting():
        if isinstance(flag, Tensor):
            return flag.to(like)
    return like.new_full([], int(flag))


def choose(flag: bool, if_true: int, if_false: int) -> int:
    if not is_scripting():
        captured_control_flow.refuse_tracing("a choice between two sizes")
    return if_true if flag else if_false


def maximum(a: int, b: int) -> int:
    if not is_scripting():
        if is_compiling():
            return torch.sym_max(a, b)  # type: ignore[return-value]
        if is_tracing():  # where sizes are tensors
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
    """Only modules that version 0.1.0 saved call this."""
    return nn.functional.linear(x, weight, bias)


def batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    """With an axis of size 1, torch's backward pass can take channels-last strides for plain ones.
    Tensors of three axes have no such layout."""
    may_go_back = torch.is_grad_enabled()
    if not is_scripting():
        may_go_back = may_go_back or is_tracing()
    if may_go_back and x.dim() > 3:
        y = nn.functional.batch_norm(x.flatten(2), mean, variance, scale, shift, eps=eps)
        return y.view_as(x)
    return nn.functional.batch_norm(x, mean, variance, scale, shift, eps=eps)


def normalise(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, shift: Tensor, eps: float
) -> Tensor:
    """A batch norm whose statistics are computed. torch's own has no gradient for them."""
    wide, by_channel = torch.promote_types(x.dtype, torch.float32), [-1] + [1] * (x.dim() - 2)
    factor = scale * torch.rsqrt(variance.to(wide) + eps)
    centred = x.to(wide) - mean.reshape(by_channel)
    return (centred * factor.reshape(by_channel) + shift.reshape(by_channel)).to(x.dtype)


def pick_pixels(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`index_select`, which leaves the channels last if they are, as packed convolutions want."""
    is_captured = False
    if not is_scripting():
        is_captured = is_compiling() or is_tracing()
    if not is_captured and x.dim() == 4 and axis >= 2 and x.stride(1) == 1:
        return x.permute(0, 2, 3, 1).index_select(axis - 1, indices).permute(0, 3, 1, 2)
    return x.index_select(axis, indices)


def slice_by_data(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None, steps: Tensor | None
) -> Tensor:
    """ONNX's Slice, for axes or steps that were not known at conversion."""
    firsts, lasts = read_ints(starts), read_ints(ends)
    for i in range(len(firsts)):
        axis = i if axes is None else read_ints(axes)[i]
        step = 1 if steps is None else read_ints(steps)[i]
        start, end = firsts[i], lasts[i]
        if step < 0:
            x = x.flip([axis])
            start = -1 - max(start, -x.size(axis))
            end = x.size(axis) if end >= 2147483647 else -1 - end
        x = torch.ops.aten.slice(x, axis, start, end, abs(step))
    return x


def squeeze_by_data(x: Tensor, axes: Tensor) -> Tensor:
    listed = read_ints(axes)
    for axis in listed:
        if x.size(axis) != 1:
            raise ValueError(f"Squeeze's axis {axis} must have size 1, got {x.size(axis)}")
    return x.squeeze(listed) if len(listed) > 0 else x.squeeze()


def check_grid_size(size: Tensor) -> Tensor:
    sizes = read_ints(size)
    if 1 in sizes[2:]:  # PyTorch puts that point in the middle, and ONNX in the corner
        raise ValueError(f"AffineGrid with align_corners needs sizes above 1, got {sizes}")
    return size


def not_empty(x: Tensor, axes: list[int], for_minimum: bool) -> Tensor:
    """For a maximum or minimum, which PyTorch refuses to take of nothing."""
    if not is_scripting():
        if is_compiling() or is_tracing():
            return x
    if x.numel() > 0:
        return x
    sizes = list(x.shape)
    for axis in axes:
        sizes[axis] = 1
    if x.is_floating_point():
        return x.new_full(sizes, math.inf if for_minimum else -math.inf)
    if x.dtype == torch.bool:
        return x.new_full(sizes, int(for_minimum))
    if x.dtype == torch.uint8:
        return x.new_full(sizes, 255 * int(for_minimum))
    lowest = x.new_ones(sizes) << (8 * x.element_size() - 1)
    return ~lowest if for_minimum else lowest


def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """In float64, which every device multiplies quickly and which holds these sums exactly."""
    a, b = a.double(), b.double()
    if a_zero is not None:
        a = a - (a_zero.unsqueeze(1) if a_zero.dim() == 1 and a.dim() > 1 else a_zero)
    return torch.matmul(a, b if b_zero is None else b - b_zero).long().int()


def dequantise(integers: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (integers.to(scale.dtype) - zero) * scale


def copy_each(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def copy_any(value: Tensor) -> Tensor:
    """For a result of unknown type, such as that of a user's handler."""
    if not is_scripting():
        if not isinstance(value, Tensor):
            return pytree.tree_map_only(Tensor, Tensor.clone, value)
    return value.clone()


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


def common_length(first: int, other: int) -> int:
    if not is_scripting():
        if is_compiling():
            check_symbolic(first == other)
            return first
    if first != other:
        raise ValueError(f"a Scan's inputs must have one length, got {first} and {other}")
    return first


class Repeated(nn.Module):
    """Expand or Tile, by sizes whose number was not known at conversion."""

    def __init__(self, tiles: bool):
        super().__init__()
        self.tiles = tiles

    def forward(self, x: Tensor, sizes: Tensor) -> Tensor:
        return self._by(x, read_ints(sizes))

    def _by(self, x: Tensor, sizes: list[int]) -> Tensor:
        if self.tiles:
            return x.repeat(sizes)
        return torch.broadcast_tensors(x, x.new_zeros([]).expand(sizes))[0]


class If(nn.Module):
    """An ONNX If that was not decided at conversion. Both branches get all the operands."""

    def __init__(self, label: str, then_branch: nn.Module, else_branch: nn.Module, alike: bool):
        super().__init__()
        self.label = label
        self.then_branch = then_branch
        self.else_branch = else_branch
        self.alike = alike  # whether the branches' results are known to have the same ranks

    def forward(self, condition: bool, operands: list[Tensor]) -> list[Tensor]:
        if not is_scripting():
            captured_control_flow.refuse_tracing(self.label)
            if mapped.is_mapped(condition):
                return mapped.choose_for_each(self, condition, operands)  # type: ignore[arg-type]
            if isinstance(condition, Tensor) and (self.alike or is_exporting()):
                return captured_control_flow.keep_both_branches(self, condition, operands)
        if condition:
            return self.then_branch(operands)
        return self.else_branch(operands)


class Loop(nn.Module):
    """An ONNX Loop or Scan.

    The body maps [step, *carried, *items, *operands] to [condition, *carried, *slices], where the
    items are that step of each of `scanned`. The results are the last carried values, then each
    slice joined along its axis, or `empties` if there was no step.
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
        scanned: list[Tensor] | None = None,
    ) -> list[Tensor]:
        sequences = empty_sequence() if scanned is None else scanned
        slices: list[list[Tensor]] = []
        is_captured, done = False, 0
        if not is_scripting():
            if captured_control_flow.must_keep_loop(self, steps, proceed):
                return captured_control_flow.keep_loop(
                    self, steps, proceed, step, carried, sequences, operands, axes
                )
            is_captured = is_compiling() or is_tracing()
            proceed = self._goes_on(proceed) if isinstance(proceed, Tensor) else proceed
            if proceed and not is_captured:
                values, counts = (
                    [step, *carried, *sequences, *operands],
                    (len(carried), len(sequences)),
                )
                slices, carried, done, proceed = run_ahead(self, steps, values, counts, axes)
                step = step + done if done else step
        # Unbinding gives a sequence one gradient, not one for each step, but would fix its size.
        is_cut = done < steps and not is_captured
        cuts = [x.unbind(0) if x.requires_grad and is_cut else [x] for x in sequences]
        while proceed and done < steps:
            items = [
                cuts[i][done] if len(cuts[i]) > 1 else sequences[i][done] for i in range(len(cuts))
            ]
            results = self.body([step] + carried + items + operands)  # noqa: RUF005  as above
            slices.append(results[1 + len(carried) :])
            carried = results[1 : 1 + len(carried)]
            step, done = step + 1, done + 1
            if self.reads_condition:
                proceed = self._goes_on(results[0])
        if done == 0:
            return carried + empties
        return carried + [torch.cat([row[i] for row in slices], axes[i]) for i in range(len(axes))]

    def _goes_on(self, condition: Tensor) -> bool:
        if not is_scripting():
            condition = mapped.agreed(condition, f"the condition of {self.label}")
        return bool(condition)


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
        return ImportedNode, (self.model,), self.__getstate__() | {"_modules": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_modules": self._modules})


class ConvertedModule(fx.GraphModule):
    """A `GraphModule` that is saved as its nodes.

    The base class saves its Python source and traces that on loading, which would enter the
    functions above and freeze whatever is computed from buffers alone.
    """

    __name__ = "the converted module"  # or torch.vmap prints all its members in each call
    onnx_source = ""  # what `verify` needs to know about the conversion, as JSON

    _copies: dict[str, str] = {}  # noqa: RUF012  keys of older state dicts, and what holds each now
    _folded: list[str] = []  # noqa: RUF012  the buffers that were computed from weights
    _stand_ins: Any = None  # how to pack the quantised layers of older state dicts
    _recipes: dict[str, Any] = {}  # noqa: RUF012  for packed layers that older state dicts hold otherwise
    _before_loops: Any = None  # the numbers on which rewritten loops rest, and how to undo that
    _for_freezing: Any = None  # how to undo those rewrites that older frozen state dicts lack

    # Trying to compile the graph's class is slow, and swallows a KeyboardInterrupt.
    __jit_ignored_attributes__ = ["_graph", "_copies", "_folded", "_recipes", "_stand_ins"]  # noqa: RUF012
    __jit_ignored_attributes__ += ["_before_loops", "_for_freezing"]

    @property
    def graph(self) -> fx.Graph:
        """torch.export interprets a root's graph, past `_call_impl` and the hooks. So it gets a
        graph of one node, which calls the module."""
        if not is_export_at_its_root() or free_sizes.is_within_call.get():
            return self._graph
        calling = fx.Graph()
        arguments = map(calling.node_copy, self._graph.find_nodes(op="placeholder"))
        calling.output(calling.call_function(self._call_impl, tuple(arguments)))
        return calling

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if is_exporting() and not torch.compiler.is_dynamo_compiling():
            with free_sizes.kept_free():
                return super()._call_impl(*args, **kwargs)
        try:
            if args and mapped.is_mapped(args[0]) and "torch.conv" in self.code:
                with batched_layers.ForManyStreams():
                    return super()._call_impl(*args, **kwargs)
            return super()._call_impl(*args, **kwargs)
        except (RuntimeError, IndexError):
            if not is_compiling() and (problem := wrong_dtype(self, args, kwargs)):
                raise TypeError(problem) from None
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        self.__getstate__()  # with which torch refuses a parametrized module
        return _blank_module, (_PICKLE_VERSION,), self._state()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ConvertedModule":
        result = memo[id(self)] = type(self).__new__(type(self))
        result.__setstate__(copy.deepcopy(self._state(), memo))
        return result

    def __copy__(self) -> "ConvertedModule":
        result, (records, attributes) = type(self).__new__(type(self)), self._state()
        tables = {key: copy.copy(x) for key, x in attributes.items() if isinstance(x, dict | set)}
        result.__setstate__((records, attributes | tables))
        return result

    def _state(self) -> tuple[list[graph_records.Record], dict[str, Any]]:
        """The graph, and all that any module has: members, hooks and the user's attributes."""
        made_anew = vars(fx.GraphModule({}, fx.Graph())).keys() - vars(nn.Module()).keys()
        made_anew = (made_anew | {"_compiled_call_impl"}) - {"meta"}
        attributes = {key: value for key, value in vars(self).items() if key not in made_anew}
        return graph_records.write(self._graph), attributes

    def __setstate__(self, state: Any) -> None:
        records, attributes = state
        fx.GraphModule.__init__(self, {}, fx.Graph())
        nn.Module.__setstate__(self, attributes)
        self.graph = graph_records.read(records)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        short_convolutions.migrate(self._recipes, state, prefix)
        checkpoints.fit(self, state, prefix)
        checkpoints.undo_stale_loops(self, state, prefix)
        renew_uncounted_integers(self)
        super()._load_from_state_dict(state, prefix, *others)


def check_version(version: int, newest: int) -> None:
    if version > newest:
        raise RuntimeError(
            f"the module was saved in format {version}, and this onnxrnn reads up to {newest}: "
            "upgrade it"
        )


def _blank_module(version: int) -> ConvertedModule:
    check_version(version, _PICKLE_VERSION)
    return ConvertedModule.__new__(ConvertedModule)


def load_module(
    records: list[graph_records.Record], members: dict[str, Any], source: str, training: bool
) -> ConvertedModule:
    """Reads the pickles of version 0.1.0, which are format 1."""
    return assemble(graph_records.read(records), members, source).train(training)


def assemble(graph: fx.Graph, members: dict[str, Any], source: str = "") -> ConvertedModule:
    module = ConvertedModule(members, graph)
    module.onnx_source = source
    return module
