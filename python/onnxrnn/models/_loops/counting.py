"""Finds the number of steps of a loop whose condition only compares counters with sizes, and the
sequences that such a loop reads."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .. import _runtime
from .calls import NO_STEP_LIMIT, LoopCall

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, _runtime.maximum)


def count_steps(call: LoopCall) -> bool:
    """Whether the loop now runs for exactly the steps that it is given."""
    steps, proceed = call.node.args[:2]
    if not call.loop.reads_condition and proceed is True:
        return steps != NO_STEP_LIMIT
    limits: dict[Any, tuple[Any, int]] = {}  # the loop takes size + extra steps, and at least one
    for test in _conjuncts(call.results[0]) if call.loop.reads_condition else ():
        if test.target not in (torch.lt, torch.le) or call.counter(test.args[0]) is None:
            return False
        if (size := _size_of(call, test.args[1])) is None:
            return False
        extra = 1 + (test.target is torch.le) - call.counter(test.args[0])  # type: ignore[operator]
        limits[_key(size)] = size, min(extra, limits.get(_key(size), (size, extra))[1])

    # A first condition of 0 < size needs no test if that size also bounds the steps.
    counts = {_key(steps): steps} if steps != NO_STEP_LIMIT else {}
    tested = set()
    for test in _conjuncts(proceed) if proceed is not True else ():
        if getattr(test, "target", None) is not operator.lt or test.args[0] != 0:
            return False
        size = test.args[1]
        tested.add(_key(size.args[0] if size.target is _runtime.comparable else size))
    if not tested <= counts.keys() | {key for key, (_, extra) in limits.items() if extra == 0}:
        return False
    emit = call.node.graph.call_function
    for key, (size, extra) in limits.items():
        if isinstance(size, int):
            counts[key, extra] = max(1, size + extra)
        elif key in tested and extra == 0:
            counts[key] = size
        else:
            counts[key, extra] = emit(_runtime.maximum, (emit(operator.add, (size, extra)), 1))
    if not counts:
        return False
    fixed = [count for count in counts.values() if isinstance(count, int)]
    free = [count for count in counts.values() if count not in fixed]
    least, *others = free + sorted(fixed)[:1]
    for other in others:
        excess = emit(_runtime.maximum, (emit(operator.sub, (least, other)), 0))
        least = emit(operator.sub, (least, excess))
    if isinstance(least, fx.Node) and least.target != "size":
        least = emit(_runtime.maximum, (least, 0))
    call.node.args = least, True, *call.node.args[2:]
    call.loop.reads_condition = False
    return True


def scan_sequences(call: LoopCall) -> bool:
    """Makes the loop cut the sequences that its body indexes by a counter.

    A program for the body then serves every length, and hoists what follows from them.
    """
    body, first = call.body, call.scanned.stop
    (values,), output = body.find_nodes(op="placeholder"), body.output_node()
    items = {x: call.sequence_of(x) for x in body.nodes if isinstance(call.sequence_of(x), fx.Node)}
    if not items:
        return False
    sequences = [call.hoisted(whole) for whole in items.values()]
    for read, place in call.places.items():
        read.update_arg(1, place + len(items) * (place >= first))
    for place, item in enumerate(items, first):
        with body.inserting_before(item):
            read = body.call_function(operator.getitem, (values, place))
            item.replace_all_uses_with(body.call_method("unsqueeze", (read, 0)))
    with body.inserting_before(output):  # nothing reads the condition
        output.args = ([body.call_function(operator.getitem, (values, 0)), *output.args[0][1:]],)
    for node in reversed(body.nodes):  # `freeze` would drop a member that is no longer read
        if node.op.startswith("call_") and not node.users and node not in call.places:
            body.erase_node(node)
    call.node.update_arg(7, [*call.node.args[7], *sequences])
    call.loop.body.recompile()
    return True


def _conjuncts(node: Any) -> Iterator[Any]:
    if getattr(node, "target", None) in (torch.logical_and, operator.and_):
        for each in node.args:
            yield from _conjuncts(each)
    elif getattr(node, "target", None) == "reshape":
        yield from _conjuncts(node.args[0])
    else:
        yield node


def _size_of(call: LoopCall, limit: Any) -> Any:
    """As an int, or a node outside the loop that gives one. None if it follows from data."""
    if (number := call.number(limit)) is not None:
        return int(number) if math.isfinite(number) and number == int(number) else None
    if not call.is_invariant(limit):
        return None
    outer = call.uncast(call.hoisted(call.uncast(limit)))
    return outer.args[2] if outer.target == "new_full" and outer.args[1] == [] else None


def _key(size: Any) -> Any:
    """Equal for two nodes that compute a size alike."""
    if isinstance(size, fx.Node) and (size.target == "size" or size.target in _ARITHMETIC):
        return size.target, *map(_key, size.args)
    return size
