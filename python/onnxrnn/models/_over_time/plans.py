"""Makes a plan for each shape of a frame, and keeps the latest."""

import copy
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..._heap import keep_freed_memory
from .operators import Unplannable
from .planning import Plan, Planner, plain_loop
from .ports import Ports
from .recording import Frame

_MOST_PLANS = 16

Form = tuple[tuple[int, ...], torch.dtype, torch.device]  # of one frame of an input


class Plans:
    def __init__(self, module: Any, ports: Ports) -> None:
        self._module, self._ports = module, ports
        self._made: dict[Any, Plan] = {}
        self._real: dict[str, Tensor] = {}  # while it is exported, the module holds fake ones
        self._tables: list[tuple[int, int]] = []
        self._follow_members()
        self.latest: tuple[Form, ...] | None = None

    def for_frames(self, forms: tuple[Form, ...]) -> Plan:
        module = self._module
        self._follow_members()
        has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
        key = forms, has_hooks, module.code
        if (plan := self._made.get(key)) is None:
            # A new thread is free of the caller's modes, tracers and transforms.
            with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
                plan = pool.submit(self._make, forms, has_hooks).result()
        others = [each for each in self._made.items() if each[0] != key]
        self._made = dict([*others, (key, plan)][-_MOST_PLANS:])
        return plan

    def _follow_members(self) -> None:
        """A plan may hold what it read from a table of indices or lengths."""
        if is_parametrized(self._module):
            raise ValueError(
                "module must not be parametrized, as torch cannot copy such an FX graph: call "
                "torch.nn.utils.parametrize.remove_parametrizations first"
            )
        members = _members_of(self._module)
        if self._real and not all(map(_is_real, members.values())):
            return
        integers = (x for x in members.values() if not x.is_floating_point())
        tables = [(id(x), 0 if x.is_inference() else x._version) for x in integers]
        if tables != self._tables:
            self._made = {}
        self._real, self._tables = members, tables

    def _make(self, forms: Sequence[Form], has_hooks: bool) -> Plan:
        keep_freed_memory()
        inputs = [torch.ones(shape, dtype=dtype, device=device) for shape, dtype, device in forms]
        if has_hooks:
            return plain_loop(self._module, self._ports, inputs, "it has hooks")
        with torch.random.fork_rng(devices=[]):
            try:
                frame = self._record(inputs)
                self._check_states(frame)
                return Planner(frame, self._ports).plan()
            except Unplannable as reason:
                return plain_loop(self._module, self._ports, inputs, str(reason))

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

    def _check_states(self, frame: Frame) -> None:
        for i, o in self._ports.states.items():
            given, made = (
                f"shape {x.shape} and dtype {x.example.dtype}"
                for x in (frame.inputs[i], frame.outputs[o])
            )
            if given != made:
                raise self._ports.mismatch(i, given, made)


def _is_real(x: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return type(x) in (Tensor, nn.Parameter) and not is_wrapped


def _members_of(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
