"""Makes a plan for each shape of a frame, and keeps the latest."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._process.quiet import ignoring_warnings
from ..._torch.modules import has_forward_hooks
from ..._torch.operators import writes_to
from ..._torch.rehearsal import tensors_in, watched
from ..._torch.transforms import is_transformed
from .planning import Plan, Planner, plain_loop
from .ports import Ports
from .recording import Frame, Unplannable
from .streams import stream_axes

_MOST_PLANS = 16

Form = tuple[tuple[int, ...], torch.dtype, torch.device]  # of one frame of an input


class StateChanges(ValueError):
    """In shape or dtype, from a frame's input to its output."""


class Plans:
    def __init__(self, module: Any, ports: Ports) -> None:
        self._module, self._ports = module, ports
        self._made: dict[Any, Any] = {}
        self._real: dict[str, Tensor] = {}  # while it is exported, the module holds fake ones
        self._tables: list[Any] = []
        self._follow_members()
        self.latest: tuple[Form, ...] | None = None

    def for_frames(self, forms: tuple[Form, ...], is_empty: bool = False) -> Plan:
        """`is_empty` is for torch.vmap over no streams."""
        self._follow_members()
        reason = "it has hooks" if has_forward_hooks(self._module) else "no streams" * is_empty
        plan = self._kept(
            (forms, reason), lambda: _in_new_thread(lambda: self._make(forms, reason))
        )
        if isinstance(plan, str):
            raise StateChanges(plan)
        return plan

    def for_one_stream(self, forms: tuple[Form, ...]) -> tuple[tuple[Form, ...], list[int]] | None:
        """If a frame has several streams that stay apart: one's forms, and each port's axis."""
        free = [
            (i, axis, size)
            for i, (declared, (shape, _, _)) in enumerate(
                zip(self._ports.shapes, forms, strict=True)
            )
            for axis, size in enumerate(shape)
            if declared is None or not isinstance(declared[axis], int)
        ]
        count = min((size for i, _, size in free if i in self._ports.states), default=0)
        if count < 2 or has_forward_hooks(self._module):
            return None
        single: Any = tuple(
            (tuple(1 if (i, axis, count) in free else n for axis, n in enumerate(shape)), *rest)
            for i, (shape, *rest) in enumerate(forms)
        )
        self._follow_members()
        axes = self._kept(forms, lambda: self._compare(single, forms, count))
        return (single, axes) if axes else None

    def _compare(self, single: Any, forms: Sequence[Form], count: int) -> list[int]:
        traces = []
        for own in (single, forms):
            inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in own]
            try:
                with torch.inference_mode(False), torch.no_grad(), ignoring_warnings():
                    results, steps = watched(self._module.forward, *inputs)
            except Exception:  # the call will raise it too, unless the values were the cause
                return []
            traces.append((inputs, steps, tensors_in(results)))
        return stream_axes(traces[0], traces[1], count) or []

    def _kept(self, key: Any, make: Callable[[], Any]) -> Any:
        key = key, self._module.code
        value = make() if (known := self._made.get(key)) is None else known
        others = [each for each in self._made.items() if each[0] != key]
        self._made = dict([*others, (key, value)][-_MOST_PLANS:])
        return value

    def _follow_members(self) -> None:
        """A plan may hold what it read from a table of indices or lengths, and any shape."""
        if is_parametrized(self._module):
            raise ValueError(
                "module must not be parametrized, as torch cannot copy such an FX graph: call "
                "torch.nn.utils.parametrize.remove_parametrizations first"
            )
        members = _members_of(self._module)
        if self._real and not all(map(_is_real, members.values())):
            return
        integers = (x for x in members.values() if not x.is_floating_point())
        tables: list[Any] = [(id(x), writes_to(x)) for x in integers]
        tables += [(name, x.shape, x.dtype) for name, x in members.items()]
        if tables != self._tables:
            self._made = {}
        self._real, self._tables = members, tables

    def _make(self, forms: Sequence[Form], reason: str) -> Plan | str:
        """A text says how a state changes."""
        inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in forms]
        if reason:
            return plain_loop(self._module, self._ports, inputs, reason)
        with ignoring_warnings():  # the user made none of these calls
            try:
                frame = self._record(inputs)
                return self._change_of_state(frame) or Planner(frame, self._ports).plan()
            except Unplannable as error:
                return plain_loop(self._module, self._ports, inputs, str(error))

    def _record(self, inputs: list[Tensor]) -> Frame:
        stand_ins = {}
        for name, x in _members_of(self._module).items():
            real = self._real.get(name, x).detach().to(x.device, x.dtype)
            stand_ins[id(x)] = nn.Parameter(real, False) if isinstance(x, nn.Parameter) else real
        try:
            return Frame(copy.deepcopy(self._module, stand_ins), inputs)
        except Unplannable:
            raise
        except Exception as error:  # the loop will raise it too, unless the values were the cause
            raise Unplannable(f"a frame of ones raises {error!a:.200}") from error

    def _change_of_state(self, frame: Frame) -> str:
        for i, o in self._ports.states.items():
            given, made = (
                f"shape {x.shape} and dtype {x.example.dtype}"
                for x in (frame.inputs[i], frame.outputs[o])
            )
            if given != made:
                return str(self._ports.mismatch(i, given, made))
        return ""


def _in_new_thread(make: Callable[[], Any]) -> Any:
    """A new thread is free of the caller's modes, tracers and transforms.

    A pool would refuse the work once the main thread has ended.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(make())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()
    return outcome.result()


def _is_real(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and not is_transformed(x)


def _members_of(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
