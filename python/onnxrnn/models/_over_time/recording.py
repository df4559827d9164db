"""One frame of a module as a flat list of calls, with its branches on sizes decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .operators import Unplannable, reads_data, tensors_in, watched

_SHAPE_READERS = frozenset(
    ["__get__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size"]
)
_ON_DATA = "a branch, a loop or a size in it follows from data"


@dataclass(eq=False)
class Value:
    example: Tensor
    varies: bool  # from frame to frame
    is_fixed: bool  # it follows from no input and no parameter
    maker: "Call | None" = None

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
        return str(getattr(self.function, "__name__", self.function)).removesuffix(".default")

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
        self.inputs = [Value(x, varies=True, is_fixed=False) for x in inputs]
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
            self._note(x, False, not isinstance(x, nn.Parameter), None)
        return self._values[id(x)]

    def _note(self, x: Tensor, varies: bool, is_fixed: bool, maker: Call | None) -> Value:
        self._alive.append(x)
        self._values[id(x)] = Value(x.detach(), varies, is_fixed, maker)
        return self._values[id(x)]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise Unplannable(_ON_DATA)
        if not torch.is_grad_enabled():
            raise Unplannable("a handler has gradients of its own")
        given = tensors_in((args, kwargs))
        arguments = pytree.tree_map_only(Tensor, self._value_of, (args, kwargs or {}))
        call = Call(
            function, arguments, [*dict.fromkeys(map(self._value_of, given))], len(self.calls)
        )
        versions = [x._version for x in given]
        result, steps = watched(function, *args, **kwargs or {})
        if versions != [x._version for x in given]:
            raise Unplannable(f"its {call.name} writes in place")

        results = tensors_in(result)
        is_random = any(torch.Tag.nondeterministic_seeded in step.op.tags for step in steps)
        ignores_inputs = call.name.startswith("new_")
        varies = is_random or (not ignores_inputs and any(x.varies for x in call.inputs))
        is_fixed = not is_random and (ignores_inputs or all(x.is_fixed for x in call.inputs))
        is_opaque = not results and call.name not in _SHAPE_READERS
        if not is_fixed and (is_opaque or any(map(reads_data, steps))):
            raise Unplannable(_ON_DATA)
        if ignores_inputs:  # so that the result does not wait for a state
            call.inputs = []
        if any(id(x) not in self._values for x in results):
            call.outputs = [self._note(x, varies, is_fixed, call) for x in results]
            self.calls.append(call)
        return result
