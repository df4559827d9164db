"""Records the operators that a call runs, in terms of the memory that they read and write.

A tensor is a storage with sizes and strides. So views need no record, and writes through them are
seen by all the others.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxrnn._torch.rehearsal import Interceptor, place_of_users_code, tensors_in

from .code import NotHeld

_aten = torch.ops.aten
_LAZY_VIEWS = ("_neg_view", "_conj")  # which change the values that a storage stands for
# These give a tensor's values to Python. The first give numbers, and no way to write to it.
READERS_OF_NUMBERS = ("item", "tolist", "__bool__", "__int__", "__index__", "__float__")
_READERS = {
    *(getattr(Tensor, name) for name in READERS_OF_NUMBERS),
    *(Tensor.__complex__, Tensor.numpy, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage),
    *(Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__, Tensor.apply_, Tensor.map_),
}
_READERS_OF_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class Ref(NamedTuple):
    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Call(NamedTuple):
    op: Any  # or the name of a function that reads its argument's values into Python
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[Ref | None, ...]


def refs_in(value: Any) -> list[Ref]:
    if isinstance(value, Ref):
        return [value]
    return [ref for each in value for ref in refs_in(each)] if isinstance(value, tuple) else []


class Recording:
    """Within it, this thread's calls are run and recorded."""

    def __init__(self, inputs: Iterable[Tensor], most_calls: float = math.inf) -> None:
        """Each input must have a storage of its own."""
        self.calls: list[Call] = []
        self.sites: list[Any] = []  # of each call in the user's code, for messages
        self.storages: list[Tensor] = []  # a tensor on each, which keeps its address taken
        self.outside: list[int] = []  # those that are neither inputs nor made by a call
        self.literals: set[int] = set()  # those among them that hold what `torch.tensor` was given
        self.obstacle = ""
        self._most_calls = most_calls
        self._numbers: dict[int, int] = {}
        self.inputs = [self.ref(x, is_new=True) for x in inputs]
        self._modes = _ReadingsOfValues(self), Interceptor(self._record)

    def __enter__(self) -> "Recording":
        for mode in self._modes:
            mode.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        for mode in reversed(self._modes):
            mode.__exit__(None, None, None)

    def ref(self, x: Tensor, is_new: bool = False) -> Ref:
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided or not x.is_cpu:
            self.obstacle = f"a {type(x).__name__} on {x.device}: it takes plain, dense CPU tensors"
            return Ref(-1, x.dtype, 0, (), ())
        address = x.untyped_storage().data_ptr() if x.numel() else -len(self.storages) - 1
        if address not in self._numbers:
            self._numbers[address] = len(self.storages)
            if not is_new:
                self.outside.append(len(self.storages))
            self.storages.append(x)
        offset: Any = x.storage_offset()
        return Ref(self._numbers[address], x.dtype, offset, x.shape, x.stride())

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.ref(value)
        return tuple(map(self._described, value)) if isinstance(value, list | tuple) else value

    def note(self, op: Any, args: Any, kwargs: Any = (), results: Any = ()) -> None:
        if len(self.calls) >= self._most_calls:
            self.obstacle = f"a call of more than {self._most_calls:,} operators"
            raise NotHeld(self.obstacle)
        self.calls.append(Call(op, args, kwargs, results))
        self.sites.append(place_of_users_code())

    def forget(self, first: int) -> None:
        del self.calls[first:], self.sites[first:]

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is _aten.lift_fresh.default:  # the call may go on to write to it
            copy = self.ref(args[0].clone())
            self.literals.add(copy.storage)
            result = args[0].clone()
            self.note(_aten.clone.default, (copy,), (), (self.ref(result, is_new=True),))
            return result
        if not hasattr(op, "is_view"):
            self.obstacle = f"{op}, which has no instruction"
            return op(*args, **kwargs)
        if op.is_view and op.overloadpacket.__name__ not in _LAZY_VIEWS:
            self.ref(args[0])
            return op(*args, **kwargs)
        described = self._described(args), self._described(list(kwargs.items()))
        result = op(*args, **kwargs)
        results = result if isinstance(result, list | tuple) else (result,)
        refs = tuple(self.ref(x, is_new=True) if isinstance(x, Tensor) else None for x in results)
        self.note(op, *described, refs)
        return result


class _ReadingsOfValues(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, read = kwargs or {}, []
        if function in _READERS:
            read = [args[0]]
        elif function in _READERS_OF_LISTS:
            read = tensors_in([x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)])
        elif function in (torch.tensor_split, Tensor.tensor_split):
            read = tensors_in([args[1:], {**kwargs, "input": None}])
        recording = self._recording
        for x in read:
            recording.note(function.__name__, (recording.ref(x),))
        count = len(recording.calls)
        result = function(*args, **kwargs)
        if function in _READERS and function.__name__ in READERS_OF_NUMBERS:
            recording.forget(count)
        elif function is torch.nn.functional.one_hot:  # which reads the indices, to check them
            arguments = dict(zip(("input", "num_classes"), args, strict=False)) | kwargs
            if (classes := arguments.get("num_classes", -1)) > 0:
                recording.forget(count)
                indices = recording.ref(arguments["input"])
                recording.note(
                    _aten.one_hot.default, (indices, classes), (), (recording.ref(result),)
                )
        return result
