"""Writes the graph that runs a block of frames. It maps [*frames, *states, *members] to
[*results, *states]."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, fx, nn

from .._runtime import check_input
from .._runtime.blocks import Blocks
from . import lowering
from .cycles import Cycle, fed_back, write_loop
from .delays import delayed, gathered
from .elements import Elements
from .ports import Ports
from .programs import Programs
from .recording import Call, Frame, Value
from .schedule import Schedule
from .writing import Writer

_BLOCK_BYTES = 2**21  # of a block's largest tensor
_FEWEST_FRAMES, _MOST_FRAMES = 16, 512


@dataclass
class Plan:
    blocks: Blocks
    members: list[str]  # the names of the module's tensors that it takes
    notes: list[str]
    programs: Programs | None = None


def plain_loop(module: nn.Module, ports: Ports, inputs: Sequence[Tensor], reason: str) -> Plan:
    w, body = Writer(inputs[0].device), Writer(inputs[0].device)
    outer, inner = ([each.argument() for _ in inputs] for each in (w, body))
    result = body.call_module(module, *inner)
    count = len(ports.output_names)
    outputs = [body.item(result, i) for i in range(count)] if count > 1 else [result]
    carried = {}
    for i, o in ports.states.items():
        label = f"{ports.input_names[i]!a}, fed back from output {ports.output_names[o]!a},"
        checked = body.call(check_input, outputs[o], label, list(inputs[i].shape))
        carried[inner[i]] = outer[i], checked
    frames = w.call("size", outer[ports.frames[0]], 0)
    scanned = {inner[i]: outer[i] for i in ports.frames}
    made = write_loop(w, body, frames, carried, scanned, {}, [outputs[o] for o in ports.results])
    arguments = [outer[i] for i in (*ports.frames, *ports.states)]
    block = w.finish(arguments, made[len(carried) :] + made[: len(carried)])
    return Plan(Blocks(block, _MOST_FRAMES), [], [f"the whole model stays a loop: {reason}"])


class Planner:
    def __init__(self, frame: Frame, ports: Ports) -> None:
        self._frame, self._ports = frame, ports
        self._states = {frame.inputs[i]: frame.outputs[o] for i, o in ports.states.items()}
        self._elements = Elements(frame, self._states)
        self._w = w = Writer(frame.inputs[0].example.device)
        self._nodes = {frame.inputs[i]: w.argument() for i in ports.frames}
        self._initial = {state: w.argument() for state in self._states}
        self._arguments = [*self._nodes.values(), *self._initial.values()]
        self._count = w.call("size", self._arguments[0], 0)
        self._members: list[str] = []
        self._tally: Counter[str] = Counter()
        self._loops: list[str] = []

    def plan(self) -> Plan:
        w, results = self._w, [self._frame.outputs[o] for o in self._ports.results]
        schedule = Schedule(self._elements, results, list(self._states.values()))
        for calls in schedule.groups:
            self._write(calls, schedule)
        outputs = [*map(self._frames_of, results), *map(self._last, self._states.values())]
        largest = max(x.example.nbytes for x in self._nodes if x.varies)
        size = min(max(_BLOCK_BYTES // max(largest, 1), _FEWEST_FRAMES), _MOST_FRAMES)
        notes = [f"{kind}: {count}" for kind, count in self._tally.items()]
        notes += self._loops or ["nothing stays a loop"]
        block = w.finish(self._arguments, outputs)
        return Plan(Blocks(block, size), self._members, notes, Programs(block, largest))

    def _write(self, calls: list[Call], schedule: Schedule) -> None:
        w, call = self._w, calls[0]
        if call in schedule.cyclic:
            return self._write_loop(calls, schedule, self._why_cyclic(calls))
        if recurrence := schedule.recurrences.get(call):
            frames = self._frames_of(recurrence.inputs[0])
            made = recurrence.write(w, frames, self._at_start)
            self._tally["recurrent nodes that are one call"] += 1
        elif not call.outputs[0].varies:
            made = lowering.write(w, call, lowering.run_once(call), self._node_of)
        elif runs := lowering.run_mapped(call):
            made = lowering.write(w, call, runs, self._node_of, self._count)
            self._tally["calls on all frames at once"] += 1
        else:
            return self._write_loop(calls, schedule, "torch.vmap has no rule for it")
        self._nodes.update(zip(call.outputs, made, strict=True))

    def _write_loop(self, calls: list[Call], schedule: Schedule, reason: str) -> None:
        cycle = Cycle(self._w, self._elements, self._node_of, self._initial.__getitem__)
        self._nodes.update(cycle.write(calls, schedule.used_outside(calls), self._count))
        names = ", ".join(dict.fromkeys(call.name.strip("_") for call in calls))
        self._loops.append(f"a loop over {len(calls)} of the calls ({names}): {reason}")

    def _why_cyclic(self, calls: list[Call]) -> str:
        elements = self._elements
        numbers = np.concatenate([elements.numbers(x).ravel() for x in fed_back(elements, calls)])
        states = elements.by_source(numbers[numbers < elements.count])
        names = (self._ports.input_names[self._frame.inputs.index(x)] for x, _, _ in states)
        return f"they compute {', '.join(map(ascii, names))} from its own past"

    def _node_of(self, value: Value) -> fx.Node:
        """With a time axis if it varies."""
        if value in self._nodes:
            return self._nodes[value]
        if value in self._elements.of_states:
            node = self._read(value, only_last=False)
            self._tally["reads of delay lines"] += 1
        elif value in self._frame.members:
            node = self._w.argument()
            self._arguments.append(node)
            self._members.append(self._frame.members[value])
        else:
            node = self._w.constant(value.example)
        return self._nodes.setdefault(value, node)

    def _frames_of(self, value: Value) -> fx.Node:
        node = self._node_of(value)
        return node if value.varies else self._w.call("expand", node, [self._count, *value.shape])

    def _entering(self, source: Value) -> fx.Node:
        """A state is the source only of elements that never change."""
        if source in self._initial:
            return self._w.call("expand", self._initial[source], [self._count, *source.shape])
        return self._frames_of(source)

    def _read(self, value: Value, only_last: bool) -> fx.Node:
        w, numbers = self._w, self._elements.numbers(value)
        if numbers.size == 0:
            empty = w.constant(value.example)
            return empty if only_last else w.call("expand", empty, [self._count, *value.shape])
        rows = delayed(
            w, self._elements, numbers, self._entering, self._initial.__getitem__, only_last
        )
        return w.reshape(rows, value.shape if only_last else [-1, *value.shape])

    def _last(self, value: Value) -> fx.Node:
        node = self._read(value, only_last=True)
        return self._w.call("clone", node, memory_format=torch.contiguous_format)

    def _at_start(self, value: Value) -> fx.Node:
        if not value.varies:
            return self._node_of(value)
        numbers = self._elements.numbers(value)
        row = gathered(self._w, self._elements, numbers, self._initial.__getitem__)
        return self._w.reshape(row, value.shape)
