"""Runs a recording again, and turns each call whose result can vary into instructions.

Calls on constants are simply run, which folds them. Each storage that varies has an array of places
beside it (see builder.py), of which a tensor's are the same view as the tensor is of its storage.
"""

import linecache
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxrnn._torch.operators import decomposition_of, written_by
from onnxrnn._torch.rehearsal import Interceptor, Rehearsal, is_random, tensors_in

from .builder import Builder
from .code import CONSTANT, DOUBLE, FLOAT, TYPES, Buffer, NotHeld, Port
from .recording import READERS_OF_NUMBERS, Call, Recording, Ref
from .rules import FORMULAS, RULES
from .rules.layers import in_plain_operators
from .rules.pointwise import wrapped
from .values import Value

NUMPY_TYPES = {getattr(torch, each.name): each for each in TYPES}
# Their results do not depend on the values of their arguments.
_BY_SHAPE = {
    *(
        "empty_like",
        "zeros_like",
        "ones_like",
        "full_like",
        "_unsafe_view",
        "_assert_tensor_metadata",
    ),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_same_size"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_", "unsafe_split"),
}


def arithmetic_of(dtype: torch.dtype) -> np.dtype:
    numpy_type(dtype)
    return FLOAT if dtype in (torch.float32, torch.bool) else DOUBLE


def numpy_type(dtype: torch.dtype) -> np.dtype:
    if dtype not in NUMPY_TYPES:
        raise NotHeld(f"a program has no values of {dtype}")
    return NUMPY_TYPES[dtype]


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Lowering:
    def __init__(
        self,
        recording: Recording,
        weights: torch.dtype,
        seed_level: int,
        known_level: int = CONSTANT,
    ) -> None:
        """Python may read values up to `known_level`: the caller notices when those change."""
        if recording.obstacle:
            raise NotHeld(recording.obstacle)
        self.builder = Builder()
        self.weights = weights  # how large layers are to be stored
        self.layers: dict[Any, Any] = {}  # the packed layers that instructions hold
        self.packed: dict[Any, Any] = {}  # layers that rules have packed, by their weights
        self.seed: Port | None = None
        self.written: set[int] = set()  # the numbers of the inputs that calls write to
        self.draws: list[tuple[np.ndarray, torch.dtype]] = []  # the random calls' results
        self._recording, self._seed_level, self._known_level = recording, seed_level, known_level
        self._tensors = {
            number: recording.storages[number].detach() for number in recording.outside
        }
        self._places: dict[int, tuple[Tensor, np.ndarray | None]] = {}  # by a storage's address
        self._decomposing: list[Any] = []
        self._seed_place: Any = None

    def tensor(self, ref: Ref) -> Tensor:
        storage = self._tensors[ref.storage].untyped_storage()
        empty = torch.empty(0, dtype=ref.dtype, device="cpu")
        return empty.set_(storage, ref.offset, ref.shape, ref.strides)

    def add_input(self, name: str, number: int, example: Tensor, level: int) -> Port:
        """`example` is the whole of the recording's storage of that number."""
        self._tensors[number] = example
        return self.add_port(name, example, level)

    def add_port(self, name: str, example: Tensor, level: int) -> Port:
        places = self.builder.new(tuple(example.shape), numpy_type(example.dtype), level)
        self.assign(example, places)
        return Port(name, self.builder.buffers[-1], tuple(example.shape))

    def add_output(self, name: str, x: Tensor, least_level: int = CONSTANT) -> Port:
        return self.output_for(self.places(x), x.dtype, least_level)._replace(name=name)

    def output_for(self, places: np.ndarray, dtype: torch.dtype, least_level: int) -> Port:
        level = max(self.builder.level_of(places) if places.size else CONSTANT, least_level)
        self.builder.new(places.shape, numpy_type(dtype), level)
        port = Port("", self.builder.buffers[-1], places.shape)
        self.builder.write(places, port.buffer)
        return port

    def buffer_of(self, x: Tensor) -> Buffer | None:
        """The buffer that holds exactly this tensor, in C's order, if there is one."""
        view = self.builder.as_it_lies(self.places(x).reshape(-1))
        if view is None or (view.buffer.size, view.buffer.dtype) != (
            x.numel(),
            numpy_type(x.dtype),
        ):
            return None
        return view.buffer if view.strides == (int(x.numel() > 1),) else None

    def gather_parts(self, refs: Collection[Ref], is_wanted: Callable[[Buffer], bool]) -> None:
        """Where these tensors take only a part of a buffer, from now on they have a copy of it."""
        b = self.builder
        tensors = [x for x in map(self.tensor, refs) if self.varies(x) and self._has_places(x)]
        all_places = list(map(self.places, tensors))
        readers: dict[int, list[np.ndarray]] = defaultdict(list)
        for places in all_places:
            for number in b.buffers_of(places):
                readers[number].append(places)
        for number, own in readers.items():
            if is_wanted(b.buffers[number]):
                b.gather_part(number, own)
        for x, places in zip(tensors, all_places, strict=True):
            self.assign(x, places)

    def _has_places(self, x: Tensor) -> bool:
        return self._places[_address(x)][1] is not None

    def varies(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.numel() > 0 and _address(x) in self._places

    def places(self, x: Tensor) -> np.ndarray:
        if not self.varies(x):
            numpy_type(x.dtype)
            return self.builder.constant(x.numpy())
        return self._view(x).copy()  # which a later write leaves as it is

    def _view(self, x: Tensor) -> np.ndarray:
        first, places = self._places[_address(x)]
        if places is None:
            raise NotHeld(
                "it reads a result that programs do not compute, such as a pool's indices"
            )
        if first.dtype != x.dtype:
            raise NotHeld(f"it reads {first.dtype} as {x.dtype}")
        strides = [8 * stride for stride in x.stride()]
        return np.ndarray(tuple(x.shape), np.int64, places, 8 * x.storage_offset(), strides)

    def assign(self, x: Tensor, places: np.ndarray | None) -> None:
        if x.numel() == 0:
            return
        if not self.varies(x):
            numpy_type(x.dtype)
            size = x.untyped_storage().nbytes() // x.element_size()
            # Zeros are the place of a zero, and their pages cost nothing until they are written.
            self._places[_address(x)] = x, None if places is None else np.zeros(size, np.int64)
        if places is not None:
            self._view(x)[...] = places

    def value(self, x: Tensor, dtype: torch.dtype | None = None) -> Value:
        """To compute with in `dtype`. Unlike `cast`, it is not rounded to an integer or a truth."""
        dtype = dtype or x.dtype
        is_integer = not dtype.is_floating_point and dtype != torch.bool
        return Value(self.builder, self.places(x), arithmetic_of(dtype), is_integer)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Value:
        if not self.varies(x) or x.dtype == dtype:
            return self.value(x.to(dtype))
        result = self.value(x, dtype)
        if dtype == torch.bool:
            return result.at(self.value(x).call("ne", 0).places)
        if result.is_integer and x.dtype.is_floating_point:
            return wrapped(result.trunc().exact(), dtype)
        if dtype == torch.float32 and x.dtype != torch.bool:  # this rounds, so it must happen now
            return result.call("mul", 1)
        return wrapped(result, dtype)

    def uniform(self, like: Tensor, dtype: torch.dtype) -> Value:
        """Random numbers in [0, 1)."""
        b = self.builder
        if self.seed is None:
            self._seed_place = b.new((), np.dtype("int64"), self._seed_level)
            self.seed = Port("seed", b.buffers[-1], ())
        seed = b.view(self._seed_place, self.seed.buffer.dtype)
        places, target = b.result((like.numel(),), arithmetic_of(dtype), [seed])
        b.add("random", [target.buffer.dtype, places.shape, target, seed, len(b.buffers)], target)
        return Value(b, places.reshape(like.shape), target.buffer.dtype)

    def replay(self, first: int = 0, end: int | None = None) -> None:
        """Lowers some of the recording's calls."""
        calls = zip(self._recording.calls, self._recording.sites, strict=True)
        with _plain_modes():
            for call, site in list(calls)[first:end]:
                try:
                    self._replay(call)
                except NotHeld as reason:
                    raise NotHeld(f"{call.op}, {_described(site)}: {reason}") from None

    def _replay(self, call: Call) -> None:
        def real(value: Any) -> Any:
            if isinstance(value, Ref):
                return self.tensor(value)
            return [real(each) for each in value] if isinstance(value, tuple) else value

        args, kwargs = real(call.args), {name: real(value) for name, value in call.kwargs}
        if isinstance(call.op, str):
            return self._check_reading(call.op, args[0])
        for ref in written_by(call.op, call.args, dict(call.kwargs)):
            if call.op.overloadpacket.__name__ in _BY_SHAPE or 0 in ref.shape:
                continue
            if ref.storage in self._recording.outside:
                raise NotHeld(
                    "it writes to a tensor that outlasts the call. Take that state as an argument, "
                    "and return the new one"
                )
            self.written.add(ref.storage)
        result = self.call(call.op, args, kwargs)
        results = result if isinstance(result, list | tuple) else (result,)
        for ref, x in zip(call.results, results, strict=True):
            if ref and ref.storage not in self._tensors:
                if x.numel() and (x.shape, x.stride(), x.storage_offset()) != (
                    ref.shape,
                    ref.strides,
                    ref.offset,
                ):
                    raise NotHeld("its result is not laid out as it was when it was recorded")
                self._tensors[ref.storage] = x
        if is_random(call.op) and results[0].numel():
            self.draws.append((self.places(results[0]), results[0].dtype))

    def _check_reading(self, function: str, x: Tensor) -> None:
        if not self.varies(x):
            return
        if function not in READERS_OF_NUMBERS:
            raise NotHeld("it reads values that depend on an input into Python")
        if self.builder.level_of(self.places(x)) > self._known_level:
            RULES["_local_scalar_dense"](self)

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        varies = is_random(op) or any(map(self.varies, tensors_in([args, kwargs])))
        if not varies or name in _BY_SHAPE or (op.is_view and name[0] != "_"):
            result = op(*args, **kwargs)
            return result.zero_() if "empty" in name else result
        if kwargs.get("generator") is not None:
            raise NotHeld("it draws from a generator of its own")
        written = written_by(op, args, kwargs)
        prefix = "" if op.namespace == "aten" else f"{op.namespace}::"
        if (rule := RULES.get(prefix + (name.removesuffix("_") if written else name))) is None:
            return self.decompose(op, args, kwargs)
        for x in written:
            if x.numel() and not self.varies(x):  # from now on, a part of this storage will
                whole = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
                self.assign(whole, self.places(whole))
        result = op(*args, **kwargs)
        results = tensors_in(result)
        may_grow = torch.Tag.dynamic_output_shape in op.tags  # for other inputs than the examples
        if any(x.numel() for x in results) or not results or may_grow:
            settings = {k: x for k, x in kwargs.items() if prefix or k not in _SEEN_IN_RESULT}
            settings = {k: x for k, x in settings.items() if all(x is not y for y in written)}
            lowered = rule(self, results[0] if len(results) == 1 else results, *args, **settings)
            if lowered is NotImplemented:
                return self.decompose(op, args, kwargs)
            for x, value in zip(
                results, lowered if isinstance(lowered, list) else [lowered], strict=False
            ):
                self.assign(x, value.places if isinstance(value, Value) else value)
        return result

    def decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """By torch's own formula for the operator, in others."""
        formula = FORMULAS.get(op.name()) or in_plain_operators(op) or decomposition_of(op)
        if formula is None or op in self._decomposing:
            needed = f"it needs {op}, which" if self._decomposing else "it"
            raise NotHeld(f"{needed} has no instruction")
        is_in_place = bool(written_by(op, args, kwargs))
        result = None if is_in_place else op(*args, **kwargs)
        self._decomposing.append(op)
        try:
            with Interceptor(self.call):
                parts = formula(*args, **kwargs)
        except (IndexError, RuntimeError):  # a formula may take less than its operator does
            parts = NotImplemented
        finally:
            self._decomposing.pop()
        if parts is NotImplemented:
            raise NotHeld("it has no instruction for these arguments")
        if is_in_place:
            return parts
        for x, part in zip(tensors_in(result), tensors_in(parts), strict=False):
            if self.varies(part) and x.shape == part.shape:
                self.assign(x, self.cast(part, x.dtype).places if self._has_places(part) else None)
            elif x.shape != part.shape:
                self.assign(x, None)
        return result


_SEEN_IN_RESULT = {
    *(
        "out",
        "dtype",
        "layout",
        "device",
        "pin_memory",
        "memory_format",
        "non_blocking",
        "generator",
    )
}


@contextmanager
def _plain_modes() -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        Rehearsal(),
    ):
        yield


def _described(site: tuple[str, int, str]) -> str:
    file, line, function = site
    text = linecache.getline(file, line).partition(";")[0].strip()
    return f"in {function} at {file}:{line}" + (f" (`{text[:120]}`)" if text else "")
