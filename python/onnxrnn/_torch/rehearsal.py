"""Trial runs of a user's code, seen as the operators that reach the dispatcher.

A dispatch mode is the one way to see them, and to keep a single thread from torch's generator.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from . import pytree
from .operators import by_name, parameters_of

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LIBRARIES = tuple(f"{each}/" for each in (Path(torch.__file__).parent, Path(__file__).parents[1]))


class Step(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    results: list[Tensor]
    shapes: tuple[Any, Any]  # of the first argument and result, which a later step may change


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def place_of_users_code() -> tuple[str, int, str]:
    """The file, line and function of the nearest caller outside torch and us. For messages only."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname


def is_watched_by_a_library() -> bool:
    """Whether a mode of ours, or a dispatch mode of torch's, is on. It must see each operator."""
    return any(
        type(mode).__module__.startswith(packages)
        for modes, packages in (
            (_get_current_dispatch_mode_stack(), ("torch.", "onnxrnn.")),
            (torch.overrides._get_current_function_mode_stack(), "onnxrnn."),
        )
        for mode in modes
    )


def assumed(x: Tensor) -> Any:
    """Its values, read past any recorder, which sees instead a check that it has those values."""
    with torch._C.DisableTorchFunction():
        values = x.tolist()
    torch._is_all_true(x == torch.tensor(values, dtype=x.dtype, device=x.device))
    return values


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    # The base class also sets flags for the whole process, which two threads can leave set.
    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take seconds to import

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.cond, which compiles its branches, would refuse to run


class Interceptor(_Mode):
    """Within it, `handler(op, args, kwargs)` takes each of this thread's operators.

    A composite one comes as its parts. In inference mode, and within another handler, torch would
    give it whole, and then `reshape` or `to` would pass for a view even when it copies.
    """

    def __init__(self, handler: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():  # which is still on if C++ made the call
            if not _is_only_composite(op):
                return self._handler(op, args, kwargs or {})
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs or {})


@functools.cache
def _is_only_composite(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has(_COMPOSITE) and not any(map(has, ("CPU", "CompositeExplicitAutograd")))


class Rehearsal(_Mode):
    """Within it, this thread draws the same random numbers each time, and none of the process's.

    Compiled code, `torch.cond`'s branches and the few operators that take no generator escape it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_random(op):
            return op(*args, **kwargs or {})
        if (seeded := _with_generator(op)) is None:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
                return op(*args, **kwargs or {})
            with self:  # in inference mode, dropout and its like arrive whole
                return op._op_dk(_COMPOSITE, *args, **kwargs or {})
        arguments = by_name(op, args, kwargs or {})
        devices = [arguments.get("device"), *(x.device for x in tensors_in(args)), "cpu"]
        device = torch.device(next(filter(None, devices)))
        if arguments.get("generator") is None and device.type != "meta":
            if device not in self._generators:
                self._generators[device] = torch.Generator(device)
            arguments["generator"] = self._generators[device]
        return seeded(**arguments)


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload that takes the same arguments, and a generator."""

    def described(overload: Any) -> set[tuple[str, str]]:
        return {(x.name, str(x.type)) for x in parameters_of(overload) if x.name != "generator"}

    packet = op.overloadpacket
    for other in (op, *(getattr(packet, name) for name in packet.overloads())):
        takes_one = any(x.name == "generator" for x in parameters_of(other))
        if takes_one and described(other) == described(op):
            return other
    return None


class _Watcher(Rehearsal):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = getattr(args[0], "shape", None) if args else None
        result = super().__torch_dispatch__(op, types, args, kwargs)
        shapes = before, getattr(result, "shape", None)
        self.steps.append(Step(op, args, kwargs or {}, tensors_in(result), shapes))
        return result


def watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, list[Step]]:
    """The result of a rehearsal of the call, and the operators that it ran."""
    with _Watcher() as watcher:
        return function(*args, **kwargs), watcher.steps
