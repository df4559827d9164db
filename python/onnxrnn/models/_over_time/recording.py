"""One frame of a module as a flat list of calls, with its branches on sizes decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._torch import pytree
from ..._torch.operators import HigherOrderOperator, writes_to
from ..._torch.rehearsal import Step, tensors_in, watched
from .._graph import dependence
from .._graph.dependence import Depends
from .._graph.moves import name_of

_SHAPE_READERS = frozenset(
    ["__get__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size"]
)
_ON_DATA = "a branch, a loop or a size in it follows from data"


class Unplannable(Exception):
    """Says why the whole model stays a loop."""


@dataclass(eq=False)
class Value:
    example: Tensor
    depends: Depends
    maker: "Call | None" = None

    @property
    def varies(self) -> bool:
        """From frame to frame."""
        return self.depends == Depends.INPUTS

    @property
    def is_fixed(self) -> bool:
        return self.depends == Depends.NOTHING

    @property
    def shape(self) -> list[int]:
        return list(self.example.shape)


@dataclass(eq=False)
class Call:
    function: Any
    arguments: Any  # args and kwargs, with a Value for each tensor
    inputs: list[Value]
    position: int
    outputs: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_of(self.function)

    def run(self, tensors: dict[Value, Tensor]) -> list[Tensor]:
        """On the examples, but for `tensors`."""
        args, kwargs = pytree.tree_map_only(
            Value, lambda x: tensors.get(x, x.example), self.arguments
        )
        return tensors_in(self.function(*args, **kwargs))


class Frame(TorchFunctionMode):
    def __init__(self, module: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.inputs = [Value(x, Depends.INPUTS) for x in inputs]
        self._values = {id(x): value for x, value in zip(inputs, self.inputs, strict=True)}
        self._alive: list[Tensor] = []
        members = [*module.named_parameters(), *module.named_buffers()]
        self.members = {self._value_of(x): name for name, x in members}
        with self:
            results = module(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        if not all(isinstance(x, Tensor) for x in results):
            raise Unplannable("it returns a sequence")
        self.outputs = [self._value_of(x) for x in results]

    def _value_of(self, x: Tensor) -> Value:
        if id(x) not in self._values:
            self._note(x, Depends.WEIGHTS if isinstance(x, nn.Parameter) else Depends.NOTHING, None)
        return self._values[id(x)]

    def _note(self, x: Tensor, depends: Depends, maker: Call | None) -> Value:
        self._alive.append(x)
        self._values[id(x)] = Value(x.detach(), depends, maker)
        return self._values[id(x)]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, HigherOrderOperator):
            raise Unplannable(_ON_DATA)
        if not torch.is_grad_enabled():
            raise Unplannable("a handler has gradients of its own")
        bias = args[2] if function is nn.functional.linear and len(args) == 3 else None
        if bias is not None and self._value_of(bias).varies:
            # A bias that comes from a state must not draw the product into the state's cycle.
            product = self.__torch_function__(function, types, args[:2])
            return self.__torch_function__(torch.add, types, (product, bias))
        given = tensors_in((args, kwargs))
        arguments = pytree.tree_map_only(Tensor, self._value_of, (args, kwargs or {}))
        call = Call(
            function, arguments, [*dict.fromkeys(map(self._value_of, given))], len(self.calls)
        )
        versions = [*map(writes_to, given)]
        result, steps = watched(function, *args, **kwargs or {})
        if versions != [*map(writes_to, given)]:
            raise Unplannable(f"its {call.name} writes in place")

        results = tensors_in(result)
        if call.name.startswith("new_"):  # so that the result does not wait for a state
            call.inputs = []
        depends = dependence.of_call((x.depends for x in call.inputs), steps)
        is_opaque = not results and call.name not in _SHAPE_READERS
        if depends != Depends.NOTHING and (is_opaque or any(map(_reads_data, steps))):
            raise Unplannable(_ON_DATA)
        if any(id(x) not in self._values for x in results):
            call.outputs = [self._note(x, depends, call) for x in results]
            self.calls.append(call)
        return result


def _reads_data(step: Step) -> bool:
    """Whether a number or a size follows from the elements of an argument."""
    if step.op is torch.ops.aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(step.args[1]))
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        step.op.tags
    )
