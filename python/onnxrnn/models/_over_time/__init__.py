"""`over_time`. Files written by `torch.save` name its class."""

import contextlib
import inspect
import itertools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._scan import may_run_programs
from ..._torch.capture import is_compiling
from ..._torch.rehearsal import tensors_in
from .. import _runtime
from .._read.signature import source_of
from .._runtime import mapped
from .planning import Plan
from .plans import Form, Plans, StateChanges
from .ports import Ports

_PICKLE_VERSION = 1


def over_time(module: nn.Module, states: Mapping[str, str]) -> nn.Module:
    """Turn a one-frame model into a module over a whole recording.

    The result equals the loop that feeds each state back, and shares the module's parameters.
    Printing it shows what stayed a loop, and why.

    Args:
        module: A module from `convert`, which may be trainable or frozen.
        states: Each state input's ONNX name, with its output's.

    Returns:
        A module whose arguments and results keep their order. States keep their shapes, and all
        the others gain a leading time axis.

    Raises:
        TypeError, ValueError: The module is not from `convert`, a name is wrong, or a state's
            input and output differ in shape. If sizes are free, the first call finds the last.
    """
    if not isinstance(module, _runtime.ConvertedModule) or not source_of(module):
        raise TypeError(f"module must come from onnxrnn.convert, got {type(module).__name__}")
    return OverTime(module, states)


class OverTime(nn.Module):
    __name__ = "over_time"  # or torch.vmap prints it in each call
    module: Any

    def __init__(self, module: nn.Module, states: Mapping[str, str]) -> None:
        super().__init__()
        self.module, self.training = module, module.training
        self._ports = Ports(source_of(module), states)
        self.states = dict(states)
        self.forget_plans()

    def forget_plans(self) -> None:
        self._plans = Plans(self.module, self._ports)
        self._signature = inspect.signature(self.module.forward)

    @property
    def onnx_source(self) -> str:
        """For the names and the free axes that `to_onnx` keeps."""
        ports = self._ports
        source = {"input_names": ports.input_names, "output_names": ports.output_names}
        shapes = {
            name: ["frames"] * (i in ports.frames) + list(ports.shapes[i] or ())
            for i, name in enumerate(ports.input_names)
        }
        return json.dumps(source | {"input_shapes": shapes})

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """With the module's own signature, by which torch.export reads `dynamic_shapes`."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._run(self._signature.bind(*args, **kwargs).args)

        forward.__signature__ = self._signature  # type: ignore[attr-defined]
        return forward

    def _run(self, inputs: Sequence[Any], is_first: bool = True) -> Any:
        ports = self._ports
        shapes = zip(ports.frame_shapes(inputs), inputs, strict=True)
        forms = tuple((tuple(s), x.dtype, x.device) for s, x in shapes)
        frames, states = ([inputs[i] for i in kind] for kind in (ports.frames, ports.states))
        may_use_programs = self._may_use_programs(inputs)
        results = self._run_streams(forms, inputs) if may_use_programs else None
        if results is None:
            try:
                plan = self._plans.for_frames(forms, any(map(mapped.has_no_streams, inputs)))
            except StateChanges as error:
                if not is_first:
                    raise
                if not is_compiling() and len(frames[0]) > 0:
                    with contextlib.suppress(StateChanges):  # again
                        return self._from_second_frame(inputs)
                raise ValueError(str(error)) from None
            members = self._members_for(plan)
            if may_use_programs and plan.programs:
                results = plan.programs.run(frames, states, members, 0)
            results = results or plan.blocks(frames, states, members)
        self._plans.latest = forms
        return ports.in_order(results)

    def _members_for(self, plan: Plan) -> list[Tensor]:
        return [operator.attrgetter(name)(self.module) for name in plan.members]

    def _may_use_programs(self, inputs: Sequence[Tensor]) -> bool:
        if is_compiling() or not may_run_programs(inputs):
            return False
        tensors = itertools.chain(inputs, self.module.parameters(), self.module.buffers())
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return not needs_gradients and len({len(inputs[i]) for i in self._ports.frames}) == 1

    def _run_streams(
        self, forms: tuple[Form, ...], inputs: Sequence[Tensor]
    ) -> list[Tensor] | None:
        """On the programs for one stream, if the model keeps a batch's streams apart."""
        if (found := self._plans.for_one_stream(forms)) is None:
            return None
        ports, (single, axes) = self._ports, found
        try:
            plan = self._plans.for_frames(single)
        except StateChanges:
            return None
        made = [
            (axes[len(inputs) + o], o in ports.results)
            for o in (*ports.results, *ports.states.values())
        ]
        frames, states = (
            [inputs[i].unsqueeze(0).transpose(0, 1 + axes[i] + has_time) for i in kind]
            for kind, has_time in ((ports.frames, 1), (ports.states, 0))
        )
        if not (
            results := plan.programs
            and plan.programs.run(frames, states, self._members_for(plan), 1)
        ):
            return None
        pairs = zip(results, made, strict=True)
        return [
            x.transpose(0, 1 + axis + has_time)[0].contiguous() for x, (axis, has_time) in pairs
        ]

    def _from_second_frame(self, inputs: Sequence[Tensor]) -> Any:
        """A model may broadcast its first state."""
        ports = self._ports
        first = tensors_in(
            self.module(*(x[0] if i in ports.frames else x for i, x in enumerate(inputs)))
        )
        later = [
            first[ports.states[i]] if i in ports.states else x[1:] for i, x in enumerate(inputs)
        ]
        rest = tensors_in(self._run(later, is_first=False))
        results = [torch.cat([first[o].unsqueeze(0), rest[o]]) for o in ports.results]
        return ports.in_order(results + [rest[o] for o in ports.states.values()])

    def _known_forms(self) -> tuple[Form, ...] | None:
        """Those of the latest call, or else the model's own if it fixes them."""
        shapes, dtypes = self._ports.shapes, source_of(self.module).get("input_dtypes")
        is_fixed = all(s is not None and all(isinstance(n, int) for n in s) for s in shapes)
        if self._plans.latest or not (is_fixed and dtypes):
            return self._plans.latest
        device = next(iter(self.module.state_dict().values()), torch.empty(0)).device
        pairs = zip(shapes, dtypes, strict=True)
        return tuple((tuple(shape), getattr(torch, dtype), device) for shape, dtype in pairs)

    def extra_repr(self) -> str:
        forms = self._known_forms()
        notes = self._plans.for_frames(forms).notes if forms else ["planned at the first call"]
        return "\n".join([f"states={self.states!a}", *notes])

    def __prepare_scriptable__(self) -> fx.GraphModule:
        if (forms := self._known_forms()) is None:
            raise RuntimeError(
                "a module from over_time is compiled for one size of frame: call it once, fix the "
                "sizes with input_shapes, or use onnxrnn.to_torchscript"
            )
        plan, ports, graph = self._plans.for_frames(forms), self._ports, fx.Graph()
        inputs = list(map(graph.node_copy, self.module.graph.find_nodes(op="placeholder")))
        for i, (shape, _, _) in enumerate(forms):
            pattern = [-1] * (i in ports.frames) + list(shape)
            inputs[i] = graph.call_function(
                _runtime.check_input, (inputs[i], ports.label(i), pattern)
            )
        members = {
            f"module.{name}": operator.attrgetter(name)(self.module) for name in plan.members
        }
        lists = [[inputs[i] for i in kind] for kind in (ports.frames, ports.states)]
        made = graph.call_module(
            "blocks", (*lists, [graph.create_node("get_attr", n) for n in members])
        )
        count = len(ports.results) + len(ports.states)
        outputs = [graph.call_function(operator.getitem, (made, i)) for i in range(count)]
        graph.output(ports.in_order(outputs))
        return _runtime.assemble(graph, members | {"blocks": plan.blocks})

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.forget_plans()
        return self

    def __getstate__(self) -> dict[str, Any]:
        kept = super().__getstate__() | {"version": _PICKLE_VERSION}
        return {k: x for k, x in kept.items() if k not in ("_ports", "_plans", "_signature")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _runtime.check_version(state.pop("version"), _PICKLE_VERSION)
        super().__setstate__(state)
        self._ports = Ports(source_of(self.module), self.states)
        self.forget_plans()
