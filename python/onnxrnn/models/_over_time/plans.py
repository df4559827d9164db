"""Makes a plan for each shape of a frame, and keeps the latest."""

import copy
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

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
        self._real = _members_of(module)  # while it is exported, the module holds fake ones
        self.latest: tuple[Form, ...] | None = None

    def for_frames(self, forms: tuple[Form, ...]) -> Plan:
        module = self._module
        has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
        key = forms, has_hooks, module.code
        if (plan := self._made.get(key)) is None:
            # A new thread is free of the caller's modes, tracers and transforms.
            with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
                plan = pool.submit(self._make, forms, has_hooks).result()
        others = [each for each in self._made.items() if each[0] != key]
        self._made = dict([*others, (key, plan)][-_MOST_PLANS:])
        self.latest = forms
        return plan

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


def _members_of(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
