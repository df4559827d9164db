"""Rewrites a backward step so that each weight's gradient is summed over time cheaply.

A product of two activations gives a whole matrix at each step. Its sum is one deep product over a
chunk of steps. Whatever is then done to it, if that is linear, is done once, to the sum.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from .code import GIVEN, ONCE, REDUCTIONS, Buffer, Code, Function, Instruction, View, on_buffers
from .passes import without_dead_code


class Sums(NamedTuple):
    adding: Code  # for each chunk
    finishing: Code  # once, at the end
    totals: list[Buffer]  # of the wanted buffers


def plan_sums(
    code: Code,
    wanted: list[Buffer],
    others: Collection[Buffer],
    products: dict[Buffer, Instruction],
) -> Sums:
    """`others` are needed for each step. `products` has the adding form of some buffers' code."""
    code = without_dead_code(code, {*wanted, *others})
    writers: dict[Buffer, Code] = defaultdict(list)
    for each in code:
        for view in each.targets:
            writers[view.buffer].append(each)
    # A buffer is needed step by step if what reads it is so needed, or is not linear.
    stepwise = set(others)
    for each in reversed(code):
        targets = [view.buffer for view in each.targets]
        if not targets or any(
            x in stepwise or not all(map(_is_linear, writers[x])) for x in targets
        ):
            stepwise.update(view.buffer for view in each.sources)

    totals: dict[Buffer, Buffer] = {}
    adding: Code = []
    finishing: Code = []

    def total_of(buffer: Buffer) -> Buffer:
        totals[buffer] = Buffer(buffer.size, buffer.dtype, max(buffer.level, GIVEN))
        return totals[buffer]

    def add_up(buffer: Buffer) -> None:
        if buffer not in totals:
            target = View(total_of(buffer), 0, (1,))
            fields = [buffer.dtype, (buffer.size,), View(buffer, 0, (1,)), target]
            adding.append(Instruction("add", fields, [target]))

    deferred: set[Buffer] = set()  # of which only the sum is ever computed
    for each in code:
        buffer = each.targets[0].buffer if each.targets else None
        if buffer is None or buffer in stepwise or each is not writers[buffer][-1]:
            continue
        sources = [view.buffer for writer in writers[buffer] for view in writer.sources]
        if form := products.get(buffer) or _adding_scatter(each):
            adding.append(on_buffers(form, {buffer: total_of(buffer)}))
        elif deferred.isdisjoint(sources):
            continue
        else:
            for source in filter(_varies, sources):
                add_up(source)
            total_of(buffer)
            finishing += [on_buffers(writer, totals) for writer in writers[buffer]]
        deferred.add(buffer)
    for buffer in wanted:
        add_up(buffer)
    return Sums(adding, finishing, [totals[buffer] for buffer in wanted])


def _adding_scatter(each: Instruction | Function) -> Instruction | None:
    if isinstance(each, Function) or each.name != "scatter":
        return None
    return Instruction("scatter", [*each.fields[:-1], 0], each.targets)


def _varies(buffer: Buffer) -> bool:
    return buffer.level > ONCE


def _is_linear(each: Instruction | Function) -> bool:
    """In all that varies from step to step, taken together."""
    buffers = [view.buffer for view in each.sources]
    if any(x.dtype.kind != "f" for x in (*buffers, *(view.buffer for view in each.targets))):
        return False
    varying = list(map(_varies, buffers))
    terms = [_varies(x) or (x.values is not None and not x.values.any()) for x in buffers]
    match each.name:
        case "copy" | "shuffle" | "add" | "sub":
            return all(terms)
        case "mul" | "product":
            return sum(varying) == 1
        case "fma":
            return sum(varying[:2]) == 1 and terms[2]
        case "div" | "sigmoid_backward" | "tanh_backward":
            return varying == [True, False]
        case "where":
            return not varying[0] and all(terms[1:])
        case "reduce" if isinstance(each, Instruction):
            return varying[0] and REDUCTIONS[each.fields[4]] == "sum"
    return False
