"""Makes the loops for one recorded step, forward and backward.

Their inputs are the xs, the states, the tensors from outside and a seed. The backward loop also
takes what the forward one kept, and then a gradient for each y and each state.
"""

from typing import Any

import torch
from torch import Tensor

from onnxrnn import _C

from .._program import loop as stages
from .._program.code import CARRIED, GIVEN, INPUT, ONCE, STATE, Buffer, Code, NotHeld, Port
from .._program.loop import Binding, Loop, Role, Slot
from .._program.lowering import Lowering
from .._program.passes import without_dead_code
from .._program.recording import Recording, Ref, refs_in
from .._program.sums import plan_sums
from .._torch.rehearsal import Rehearsal
from .plain import PlainLoop

_MOST_CALLS = 4_000  # of operators, for which lowering takes a few seconds
WRITES_TO_INPUTS = "a step that writes to its x or its state in place"


class Plan:
    def __init__(
        self, run: Any, loop: PlainLoop, flags: list[bool] | None, packed: list[Tensor]
    ) -> None:
        """`flags` says which xs and states need gradients, if any result has one."""
        self.text, self._stops = run.text, loop.stops
        self.counts = xs, states = len(loop.sequences), len(loop.state)
        self.ys = len(run.outputs) - states
        self.reads_values = any(isinstance(call.op, str) for call in run.recording.calls)
        self._packed = packed  # whose identities are in this plan's key
        outside = run.probe.outside
        recording, forward_calls = run.recording, len(run.recording.calls)
        outputs = [recording.ref(x) for x in run.outputs]
        self.has_gradient = [flags is not None and x.requires_grad for x in run.outputs]
        needs = flags and [*flags, *(x.requires_grad for x in outside)]
        given, found = _record_backward(run, needs) if needs else ([], [])
        _refuse_unseen(recording, outside)

        lowering = Lowering(recording, torch.float32, INPUT, known_level=ONCE)
        ports: list[Port | None] = [
            lowering.add_input("", ref.storage, x.detach().clone(), INPUT if i < xs else STATE)
            for i, (ref, x) in enumerate(zip(recording.inputs, run.inputs, strict=True))
        ]
        for x in outside:
            is_constant = x.numel() == 0 or any(x is each for each in packed)
            ports.append(None if is_constant else lowering.add_port("", x.detach(), ONCE))
        lowering.replay(0, forward_calls)
        if any(ref.storage in lowering.written for ref in recording.inputs):
            raise NotHeld(WRITES_TO_INPUTS)
        results = [lowering.tensor(ref) for ref in outputs]
        _check_results(lowering, run.outputs, results)
        self._bindings: dict[Buffer, Binding] = {}
        self._bind(lowering, ports, results)
        lowering.gather_parts(
            _read_later(recording, forward_calls),
            lambda buffer: buffer.level > ONCE and buffer not in self._bindings,
        )
        forward = lowering.builder.take_code()

        self.backward = None
        if needs:
            self.backward = Backward(lowering, forward, forward_calls, given, found, xs, states)
        self.is_random = lowering.seed is not None
        if lowering.seed:
            self._bindings[lowering.seed.buffer] = Binding(Slot(Role.COUNT, (), len(ports)))
        self.draws = self._loop_of_draws(lowering, forward) if needs and lowering.draws else None
        kept = self.backward.bind(self._bindings, len(ports) + 1) if self.backward else []
        self.forward = self._loop(forward, self._bindings)
        self.results = [self.forward.results[slot] for slot in self._outputs]
        self.kept = [self.forward.results[slot] + (slot.role == Role.STATE) for slot in kept]

    def _bind(self, lowering: Lowering, ports: list[Port | None], results: list[Tensor]) -> None:
        xs, states = self.counts
        roles = [*[Role.SEQUENCE] * xs, *[Role.STATE] * states]
        for i, port in enumerate(ports):
            if port:
                role = roles[i] if i < len(roles) else Role.SHARED
                self._bindings[port.buffer] = Binding(Slot(role, port.shape, i))
        self._outputs: list[Slot] = []
        for i, x in enumerate(results, states - len(results)):
            if i < 0:  # a y is a copy, as the caller may write to it
                role = Role.GOES_ON if self._stops and not self._outputs else Role.SEQUENCE
                slot = Slot(role, tuple(x.shape), is_returned=True)
                buffer = lowering.add_output("", x, INPUT).buffer
            else:
                slot = self._bindings[ports[xs + i].buffer].slot  # type: ignore[union-attr]
                whole = lowering.buffer_of(x)
                is_free = whole and whole.level > ONCE and whole not in self._bindings
                buffer = whole if whole and is_free else lowering.add_output("", x, INPUT).buffer
            self._bindings[buffer] = Binding(slot, is_after=i >= 0)
            self._outputs.append(slot)

    def _loop(self, code: Code, bindings: dict[Buffer, Binding]) -> Loop:
        urgent = [x for x, (slot, after) in bindings.items() if after or slot.role == Role.GOES_ON]
        return Loop(stages.split(code, urgent, STATE, self._stops), bindings)

    def _loop_of_draws(self, lowering: Lowering, forward: Code) -> tuple[Loop, list[int]]:
        """It gives the random operators' results, so that the plain loop can repeat a call."""
        ports = [lowering.output_for(*draw, INPUT) for draw in lowering.draws]
        slots = [Slot(Role.SEQUENCE, port.shape, is_returned=True) for port in ports]
        own = {port.buffer: Binding(slot) for port, slot in zip(ports, slots, strict=True)}
        loop = self._loop(forward + lowering.builder.take_code(), self._bindings | own)
        return loop, [loop.results[slot] for slot in slots]


def _record_backward(
    run: Any, needs: list[bool]
) -> tuple[list[tuple[Ref, Tensor] | None], list[Ref | None]]:
    """A made-up gradient for each output, and from those autograd's for each input."""
    recording, sources = run.recording, [*run.inputs, *run.probe.outside]
    outputs = [x for x in run.outputs if x.requires_grad]
    # Zeros do no harm if a backward adds to some `.grad`, as a reentrant checkpoint's does.
    zeros = [x.new_zeros(x.shape) for x in outputs]
    given = iter([(recording.ref(x, is_new=True), x.clone()) for x in zeros])
    wanted = [x for x, is_needed in zip(sources, needs, strict=True) if is_needed]
    try:
        with torch.no_grad(), Rehearsal(), recording:
            results = _C.gradients_between(outputs, zeros, wanted)
    except Exception as error:  # the loop raises it again if a gradient is ever taken
        raise NotHeld(f"a step whose backward pass fails: {error}") from None
    # The backward loop takes zeros where autograd has no gradient, and would skip a node.
    if any(x is not None and x.nan_to_num().any() for x in results):
        raise NotHeld("a step whose backward pass turns a gradient of zero into another")
    gradients = iter(results)
    found = [next(gradients) if is_needed else None for is_needed in needs]
    return (
        [next(given) if x.requires_grad else None for x in run.outputs],
        [None if x is None or x.numel() == 0 else recording.ref(x) for x in found],
    )


def _read_later(recording: Recording, first: int) -> list[Ref]:
    """What the calls from `first` on read of the earlier calls' results."""
    made = {ref.storage for call in recording.calls[:first] for ref in call.results if ref}
    refs = (ref for call in recording.calls[first:] for ref in refs_in((call.args, call.kwargs)))
    return list(dict.fromkeys(ref for ref in refs if ref.storage in made))


def _refuse_unseen(recording: Recording, outside: list[Tensor]) -> None:
    """Any other tensor would become a constant. torch makes some without axes, out of numbers."""
    if len(recording.calls) > _MOST_CALLS:
        raise NotHeld(f"a step of more than {_MOST_CALLS:,} operators")
    seen = {recording.ref(x).storage for x in outside} | recording.literals
    for number in set(recording.outside) - seen:
        if recording.storages[number].dim() and recording.storages[number].numel():
            raise NotHeld("a step that gets a tensor by other means than torch's operators")


def _check_results(lowering: Lowering, seen: list[Tensor], again: list[Tensor]) -> None:
    for a, b in zip(seen, again, strict=True):
        if a.numel() == 0:
            raise NotHeld("a step with an empty y")
        if lowering.seed is None and not torch.allclose(a.detach(), b, 1e-3, 1e-4, equal_nan=True):
            raise NotHeld("a step whose results do not follow from torch's operators alone")


class Backward:
    """It has a loop for each choice of the results that get a gradient."""

    def __init__(
        self,
        lowering: Lowering,
        forward: Code,
        first_call: int,
        given: list[tuple[Ref, Tensor] | None],
        found: list[Ref | None],
        xs: int,
        states: int,
    ) -> None:
        self._ys, self._xs, self._states = len(given) - states, xs, states
        self._given = [
            each and lowering.add_input("", each[0].storage, each[1], self._level_of_given(i))
            for i, each in enumerate(given)
        ]
        draws = len(lowering.draws)
        lowering.replay(first_call)
        if len(lowering.draws) > draws:  # it may have restored the generator, to repeat a mask
            raise NotHeld("a step whose backward pass draws random numbers")
        self._is_zero = [ref is None for ref in found]
        self._found: list[Port | None] = []
        for i, ref in enumerate(found):
            is_state = xs <= i < xs + states
            last = given[self._ys + i - xs] if is_state else None
            x = lowering.tensor(ref) if ref else last and torch.zeros_like(last[1])
            level = CARRIED if is_state else GIVEN
            self._found.append(None if x is None else lowering.add_output("", x, level))

        code = [each for each in forward if stages.level_of(each) <= ONCE and each.targets]
        code += lowering.builder.take_code()
        stepwise = [port.buffer for port in self._found[: xs + states] if port]
        weights = {i: x for i, x in enumerate(self._found) if x and i >= xs + states}
        wanted = [port.buffer for port in weights.values()]
        sums = plan_sums(code, wanted, stepwise, lowering.builder.products)
        for (i, port), total in zip(weights.items(), sums.totals, strict=True):
            self._found[i] = port._replace(buffer=total)
        self._code = without_dead_code(code + sums.adding + sums.finishing, stepwise + sums.totals)
        self._last = dict.fromkeys(sums.adding, stages.SUMS)
        self._last |= dict.fromkeys(sums.finishing, stages.FINISH)
        self._kept = {view.buffer for each in forward for view in each.targets}
        self._loops: dict[tuple[bool, ...], tuple[Loop | None, list[int | None]]] = {}

    def _level_of_given(self, output: int) -> int:
        return GIVEN if output < self._ys else CARRIED

    def bind(self, forward: dict[Buffer, Binding], first_kept: int) -> list[Slot]:
        """Makes the forward loop return the values that this one reads, and gives their slots."""
        self._bindings: dict[Buffer, Binding] = {}
        kept: dict[Slot, Slot] = {}
        for buffer in dict.fromkeys(x.buffer for each in self._code for x in each.sources):
            if buffer in self._kept and buffer.level > ONCE:
                forward.setdefault(buffer, Binding(Slot(Role.SEQUENCE, (buffer.size,))))
            if buffer not in forward:
                continue
            slot, is_after = forward[buffer]
            if slot.role == Role.STATE or slot.given < 0:
                slot.is_returned = True
                role = Role.HISTORY if slot.role == Role.STATE else Role.SEQUENCE
                slot = kept.setdefault(slot, Slot(role, slot.shape, first_kept + len(kept)))
            self._bindings[buffer] = Binding(slot, not is_after)  # time runs the other way
        self._first_given = first_kept + len(kept)
        return list(kept)

    def loop_for(self, has_gradient: tuple[bool, ...]) -> tuple[Loop | None, list[int | None]]:
        """Also where each input's gradient is among its results, if it has one."""
        if has_gradient not in self._loops:
            self._loops[has_gradient] = self._make_loop(list(has_gradient))
        return self._loops[has_gradient]

    def _absent(self, has_gradient: list[bool]) -> set[Buffer]:
        """What autograd would leave undefined. Zeros would not do: they can give NaNs."""
        present = {x.buffer for x, has in zip(self._given, has_gradient, strict=True) if x and has}
        dependent = {x.buffer for x in self._given if x}
        for each in self._code:
            for known in (present, dependent):
                if any(view.buffer in known for view in each.sources):
                    known.update(view.buffer for view in each.targets)
        zeros = (
            x.buffer for x, is_zero in zip(self._found, self._is_zero, strict=True) if x and is_zero
        )
        return (dependent - present) | set(zeros)

    def _make_loop(self, has_gradient: list[bool]) -> tuple[Loop | None, list[int | None]]:
        xs, ys = self._xs, self._ys
        new_states = self._found[xs : xs + self._states]
        for _ in range(len(new_states) + 1):  # a gradient may pass from one state to the next
            absent = self._absent(has_gradient)
            for i, port in enumerate(new_states, ys):
                has_gradient[i] |= port is not None and port.buffer not in absent

        bindings = dict(self._bindings)
        for i, port in enumerate(self._given[:ys]):
            if port and has_gradient[i]:
                bindings[port.buffer] = Binding(
                    Slot(Role.SEQUENCE, port.shape, self._first_given + i)
                )
        slots: list[Slot | None] = []
        carried = []
        for i, port in enumerate(self._found):
            is_state, output = xs <= i < xs + len(new_states), ys + i - xs
            slot = None
            if port and is_state and has_gradient[output]:
                slot = Slot(Role.STATE, port.shape, self._first_given + output)
                carried.append(port.buffer)
                if old := self._given[output]:
                    bindings[old.buffer] = Binding(slot)
            elif port and port.buffer not in absent:
                slot = Slot(Role.SEQUENCE if i < xs else Role.SUM, port.shape, is_returned=True)
            if port and slot:
                bindings[port.buffer] = Binding(slot, is_after=is_state)
            slots.append(slot if port and port.buffer not in absent else None)
        if not any(slots):
            return None, [None] * len(slots)

        dropped = absent.difference(carried)
        code = [
            x for x in self._code if dropped.isdisjoint(v.buffer for v in x.targets or x.sources)
        ]
        parts = stages.split([each for each in code if each not in self._last], carried, CARRIED)
        for each in filter(self._last.__contains__, code):
            parts[self._last[each]].append(each)
        loop = Loop(parts, bindings)
        return loop, [loop.results[slot] if slot else None for slot in slots]
