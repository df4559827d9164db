"""Runs a call's first steps for real, and finds or makes the plan for what they did.

So nothing is assumed about a step's Python. If an attribute has changed since the last call, the
operators or their arguments have, and they name another plan.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnxrnn import _C

from .._process.generators import generator_states
from .._program.code import NotHeld
from .._program.recording import Recording
from .._torch.operators import writes_to
from .plain import PlainLoop
from .planning import WRITES_TO_INPUTS, Plan

_MOST_KEPT = 256  # keys, of which a plan has two
_known: OrderedDict[Any, Plan | str | None] = OrderedDict()  # a text says why there is no plan
_lock = threading.Lock()


class DataNotHeld(NotHeld):
    """A plan met values that it cannot take. If they are wrong, the plain loop says how."""


class StateChanges(NotHeld):
    """In shape or dtype."""


class Run(NamedTuple):
    """One step, on copies of its inputs."""

    probe: Any
    text: bytes
    inputs: list[Tensor]  # x and then the state
    outputs: list[Tensor]  # y and then the state
    recording: Recording | None


def watch_step(loop: PlainLoop, gradients: list[bool] | None = None, records: bool = False) -> Run:
    """`gradients` says which states must have one. Raises NotHeld, after the step."""
    x = loop.next_x()
    given = [*x, *loop.state.values()]
    flags = [*[False] * len(x), *(gradients or [False] * len(loop.state))]
    inputs = _copies(given, flags)
    probe, writes = _C.Probe(inputs), {id(own): writes_to(own) for own in inputs}
    recording = Recording(inputs) if records else None
    before, generators = loop.position(), generator_states() if records else None
    try:
        with _recorded(recording) if recording else contextlib.nullcontext(), probe:
            loop.advance(inputs[: len(x)], inputs[len(x) :])
    except Exception as error:
        if not records:
            raise
        loop.go_back(before)  # if the fault is the step's own, the loop raises it again
        raise DataNotHeld(f"a step that fails when it is recorded: {error}") from None
    outputs = [*loop.ys[-1].values(), *loop.state.values()]
    text = probe.forward_text(outputs)
    may_write = b"_." in text  # how an in-place operator's name ends. `.data` counts no writes.
    written = [
        (x, own)
        for x, own in zip(given, inputs, strict=True)
        if writes_to(own) != writes[id(own)] or (may_write and _has_changed(own, x, probe.outside))
    ]
    if written:
        if _has_aliases(written, [*given, *probe.outside], outputs):
            loop.go_back(before)  # a last resort, as the step's other effects will happen twice
        else:
            for original, own in written:
                is_counted = writes_to(own) != writes[id(own)]
                original.copy_(own) if is_counted else original.data.copy_(own.data)
            _put_back(loop, dict(zip(map(id, inputs), given, strict=True)))
        raise NotHeld(WRITES_TO_INPUTS)
    for (name, new), old in zip(loop.state.items(), inputs[len(x) :], strict=True):
        if new.shape != old.shape or new.dtype != old.dtype:
            raise StateChanges(f"a step that changes {name} from {_form(old)} to {_form(new)}")
    if probe.obstacle:
        raise NotHeld(probe.obstacle)
    if records and generators != generator_states():
        raise NotHeld(
            "a step that draws from Python's or NumPy's random generator. Draw beforehand and "
            "pass the numbers in xs, or use torch's"
        )
    if b"aten::as_strided" in text:
        raise NotHeld("as_strided, as a program lays out its values in its own way")
    return Run(probe, text, inputs, outputs, recording)


def _copies(tensors: list[Tensor], gradients: list[bool]) -> list[Tensor]:
    """With storages of their own, which count writes."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return _copies(tensors, gradients)
    return [
        (x.detach().requires_grad_() if wanted and not x.requires_grad else x).clone(
            memory_format=torch.contiguous_format
        )
        for x, wanted in zip(tensors, gradients, strict=True)
    ]


@contextlib.contextmanager
def _recorded(recording: Recording) -> Iterator[None]:
    torch.ops.onnxrnn._force_route("recorded")
    try:
        with recording:
            yield
    finally:
        torch.ops.onnxrnn._force_route("")


def _has_changed(own: Tensor, x: Tensor, outside: list[Tensor]) -> bool:
    """Whether a copy has. If the step can reach the original too, there is no telling."""
    return (
        x.layout == torch.strided
        and not (torch.equal(own, x) or torch.allclose(own, x, 0, 0, equal_nan=True))
        and not any(_share_memory(x, each) for each in outside)
    )


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.untyped_storage() is b.untyped_storage()


def _has_aliases(
    written: list[tuple[Tensor, Tensor]], read: list[Tensor], results: list[Tensor]
) -> bool:
    """Whether other tensors should have seen these writes, or will miss the later ones."""
    return any(
        sum(each.is_set_to(x) for each in read if _share_memory(each, x)) > 1
        or any(y is not own and _share_memory(y, own) for y in results)
        for x, own in written
    )


def _put_back(loop: PlainLoop, originals: dict[int, Tensor]) -> None:
    """Makes it as if the step had had these tensors themselves, and not their copies."""
    for leaves in (loop.ys[-1], loop.state):
        leaves.update({name: originals.get(id(x), x) for name, x in leaves.items()})
    loop.nests["state"] = loop.nested(list(loop.ys[-1].values()), list(loop.state.values()))[1]


def _form(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"


def are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    """Of tensors whose forms are known to be equal."""
    pairs = zip(first, second, strict=True)
    return all(a is b or (a.data_ptr() == b.data_ptr() and not a.requires_grad) for a, b in pairs)


def find_plan(loop: PlainLoop) -> tuple[Plan, list[Tensor]] | None:
    """And the tensors that the step reads from outside. None if the loop ends first."""
    count = len(loop.sequences)
    first = run = watch_step(loop)
    shared = first.probe.outside
    is_training = torch.is_grad_enabled() and any(x.requires_grad for x in first.outputs)
    if is_training and loop.stops:
        raise NotHeld("a loop that stops on its data, and needs gradients")
    flags = [is_training and x.requires_grad for x in first.inputs]
    # A program holds copies of packed weights.
    packed = [x for x in shared if x.dtype == torch.uint8 and b"onnxrnn::_packed" in first.text]
    identities = tuple((id(x), writes_to(x)) for x in packed)
    records = False

    def with_new_gradients() -> list[bool]:
        """A gradient may take several steps to reach a state."""
        pairs = zip(flags[count:], loop.state.values(), strict=True)
        return [*flags[:count], *(old or (is_training and x.requires_grad) for old, x in pairs)]

    while len(loop.ys) < loop.steps and not loop.has_stopped():
        flags = with_new_gradients()
        key = first.text, count, loop.stops, is_training, tuple(flags), identities
        generator = torch.get_rng_state()
        run = watch_step(loop, flags[count:], records or key not in _known)
        if run.text != first.text or not are_same(shared, run.probe.outside):
            raise NotHeld(
                "a step whose runs differ. Keep a counter, and any tensor that passes from one "
                "step to the next, in the state"
            )
        if flags != with_new_gradients():
            _remember(key, None)
            continue
        whole_key = key, _backward_text(run) if is_training else b""
        if (plan := _known.get(whole_key)) is None and run.recording:
            try:
                plan = Plan(run, loop, flags if is_training else None, packed)
            except NotHeld as reason:
                plan = str(reason)
            except Exception as error:  # a fault of ours, which the loop does not have
                plan = f"a step for which planning fails with {error!r}"
        _remember(key, None)
        if records := plan is None:
            continue
        _remember(whole_key, plan)
        if isinstance(plan, str):
            raise NotHeld(plan)
        if plan.is_random and torch.equal(generator, torch.get_rng_state()):
            raise NotHeld("a step that seeds or restores torch's generator")
        return plan, run.probe.outside
    return None


def _backward_text(run: Run) -> bytes:
    try:
        with torch.no_grad(), run.probe:
            text = run.probe.backward_text(run.outputs)
    except Exception as error:  # the loop raises it again if a gradient is ever taken
        raise NotHeld(f"a step whose backward pass fails: {error}") from None
    if run.probe.obstacle:
        raise NotHeld(run.probe.obstacle)
    return text


def _remember(key: Any, plan: Plan | str | None) -> None:
    with _lock:
        _known[key] = plan
        _known.move_to_end(key)
        if len(_known) > _MOST_KEPT:
            _known.popitem(last=False)
