"""Drops what nothing reads, joins pointwise functions, and gives each buffer its memory."""

import bisect
from collections import defaultdict
from collections.abc import Collection

from .code import FUNCTIONS, Buffer, Code, Function, Instruction, View
from .strides import merged

_CACHE_LINE = 64
_MOST_INPUTS, _MOST_STEPS = 32, 64  # of a map

Homes = dict[Buffer, tuple[Buffer, int]]  # the buffer that holds another, and the offset there


def without_dead_code(code: Code, outputs: Collection[Buffer]) -> Code:
    needed, kept = set(outputs), []
    for each in reversed(code):
        if not each.targets or any(view.buffer in needed for view in each.targets):
            needed.update(view.buffer for view in each.sources)
            kept.append(each)
    return kept[::-1]


def with_maps(code: Code, outputs: Collection[Buffer]) -> list[Instruction]:
    """A function joins the map of its readers, if they have one and read its result as it lies."""
    readers: dict[Buffer, set[tuple[Instruction | Function, View]]] = defaultdict(set)
    chains: dict[Instruction | Function, list[Function]] = {}  # by last function, from the end
    for each in reversed(code):
        last = each
        if isinstance(each, Function):
            (target,) = each.targets
            uses = readers[target.buffer]
            reader, view = next(iter(uses)) if len(uses) == 1 else (None, None)
            if (
                isinstance(reader, Function)
                and (reader.shape, view) == (each.shape, target)
                and target.buffer not in outputs
                and len(chains[reader]) < _MOST_STEPS
                and sum(len(x.sources) - 1 for x in [each, *chains[reader]]) < _MOST_INPUTS
            ):
                last = reader
            chains.setdefault(last, []).append(each)
        for view in each.sources:
            readers[view.buffer].add((last, view))
    return [
        _as_map(chains[each][::-1]) if isinstance(each, Function) else each
        for each in code
        if each in chains or not isinstance(each, Function)
    ]


def _as_map(chain: list[Function]) -> Instruction:
    results = [each.targets[0] for each in chain]
    inputs = list(dict.fromkeys(x for each in chain for x in each.sources if x not in results))
    numbers = {view: number for number, view in enumerate(inputs + results)}
    views = [results[-1], *inputs]
    shape, strides = merged(chain[0].shape, [view.strides for view in views])
    target, *sources = (x._replace(strides=own) for x, own in zip(views, strides, strict=True))
    fields = [target.buffer.dtype, shape, target, len(sources), *sources, len(chain)]
    for each in chain:
        fields += [FUNCTIONS.index(each.name), *map(numbers.get, each.sources)]
    return Instruction("map", fields, [target])


def without_plain_copies(
    code: list[Instruction], ports: Collection[Buffer]
) -> tuple[list[Instruction], Homes]:
    """A buffer that is copied whole into a stretch of another is written there at once."""
    homes: Homes = {}
    kept = []
    for each in code:
        if each.name == "copy":
            shape, source, target = each.fields
            buffer = source.buffer
            if (
                shape == (1, buffer.size)
                and source.strides[1] == target.strides[1] == 1
                and buffer.dtype == target.buffer.dtype
                and not (buffer in ports or buffer in homes or buffer.values is not None)
            ):
                homes[buffer] = target.buffer, target.offset
                continue
        kept.append(each)
    for buffer, (home, offset) in reversed(homes.items()):
        outer, start = homes.get(home, (home, 0))
        homes[buffer] = outer, start + offset
    return kept, homes


def plan_arena(
    code: list[Instruction], homes: Homes, ports: Collection[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the arena's size, in bytes. A buffer takes the first free gap."""

    def buffers_of(each: Instruction) -> list[Buffer]:
        used = (homes.get(x.buffer, (x.buffer,))[0] for x in (*each.sources, *each.targets))
        return [x for x in used if x.values is None and x not in ports]

    last_use = {buffer: index for index, each in enumerate(code) for buffer in buffers_of(each)}
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, end, and last use
    size = 0
    for index, each in enumerate(code):
        for buffer in buffers_of(each):
            if buffer in offsets:
                continue
            taken = [stretch for stretch in taken if stretch[2] >= index]
            length, start = -(-buffer.size * buffer.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE, 0
            for first, end, _ in taken:
                if first - start >= length:
                    break
                start = end
            bisect.insort(taken, (start, start + length, last_use[buffer]))
            offsets[buffer], size = start, max(size, start + length)
    return offsets, size
