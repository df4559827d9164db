"""`over_time`. Files written by `torch.save` name its class."""

import inspect
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx, nn

from .. import _runtime
from .._read.signature import source_of
from .plans import Form, Plans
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

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        ports = self._ports
        shapes = zip(ports.frame_shapes(inputs), inputs, strict=True)
        forms = tuple((tuple(s), x.dtype, x.device) for s, x in shapes)
        plan = self._plans.for_frames(forms)
        frames, states = ([inputs[i] for i in kind] for kind in (ports.frames, ports.states))
        members = [operator.attrgetter(name)(self.module) for name in plan.members]
        results = plan.blocks(frames, states, members)
        self._plans.latest = forms
        return ports.in_order(results)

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
