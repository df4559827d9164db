"""Writes a program's bytes, as docs/reference/formats.md describes them."""

import json
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import passes
from .code import INSTRUCTIONS, TYPES, Buffer, Code, Port, View

MAGIC = b"ONNXRNNS"
_VERSION = 1
_HEADER = struct.Struct("<8sq3q80xQ")
_CONSTANTS, _ARENA, _FIRST_PORT = range(3)  # the regions' numbers


def assemble(
    code: Code,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    is_random: bool = False,
    notes: dict[str, Any] | None = None,
) -> Tensor:
    """With `is_random`, the last input is the seed."""
    results = {port.buffer for port in outputs}
    ports = {port.buffer: n for n, port in enumerate([*inputs, *outputs], _FIRST_PORT)}
    joined = passes.with_maps(passes.without_dead_code(code, results), results)
    instructions, homes = passes.without_plain_copies(joined, ports)
    offsets, arena = passes.plan_arena(instructions, homes, ports)

    writer = _Writer(ports, homes, offsets)
    writer.write(arena)
    for side in (inputs, outputs):
        writer.write(len(side))
        for name, buffer, shape in side:
            writer.write(name, buffer.dtype, shape)
    writer.write(int(is_random), len(instructions))
    for each in instructions:
        writer.write(INSTRUCTIONS.index(each.name), *each.fields)
    counts = {"instructions": Counter(each.name for each in instructions)}
    text = json.dumps((notes or {}) | counts).encode()
    parts = writer.constants, np.array(writer.words, "<i8").tobytes(), _padded(text, 8, b" ")
    content = bytearray().join([_HEADER.pack(MAGIC, _VERSION, *map(len, parts), 0), *parts])
    seal(content)
    return as_tensor(content)


def seal(content: bytearray) -> None:
    """Writes the checksum: Fletcher's two sums, over all words but its own."""
    start, words = _HEADER.size - 8, np.frombuffer(content, "<u4")
    sums = np.delete(words, [start // 4, start // 4 + 1]).cumsum(dtype=np.uint64)
    total, second = int(sums[-1]), int(sums.sum())
    struct.pack_into("<Q", content, start, total ^ (second << 32 | second >> 32) % 2**64)


def as_tensor(content: bytearray) -> Tensor:
    """In torch's memory, which starts on a cache line."""
    with torch.inference_mode(False):  # it may be loaded into later
        return torch.frombuffer(content, dtype=torch.uint8).clone()


def read_notes(program: Tensor) -> dict[str, Any]:
    """Of a verified program, with the size of its constants."""
    content = program.numpy()
    _, _, constants, _, notes, _ = _HEADER.unpack_from(content.data)
    return json.loads(content[len(content) - notes :].tobytes()) | {"constants": constants}


def _padded(content: bytes, multiple: int, filling: bytes = b"\0") -> bytes:
    return content + filling * (-len(content) % multiple)


class _Writer:
    def __init__(self, ports: dict[Buffer, int], homes: passes.Homes, offsets: dict[Buffer, int]):
        self.words: list[int] = []
        self.constants = bytearray()
        self._ports, self._homes, self._offsets = ports, homes, offsets
        self._by_content: dict[bytes, int] = {}
        self._by_identity: dict[int, int] = {}

    def write(self, *fields: Any) -> None:
        for field in fields:
            if isinstance(field, View):
                self._write_view(field)
            elif isinstance(field, tuple):
                self.words += [len(field), *field]
            elif isinstance(field, np.ndarray):
                self.words += [self._offset_of(field), field.nbytes]
            elif isinstance(field, str):
                text = field.encode(errors="replace")
                self.words += [len(text), *np.frombuffer(_padded(text, 8), "<i8").tolist()]
            elif isinstance(field, float):
                self.words += struct.unpack("<q", struct.pack("<d", field))
            else:
                self.words.append(TYPES.index(field) if isinstance(field, np.dtype) else field)

    def _write_view(self, view: View) -> None:
        buffer, offset = self._homes.get(view.buffer, (view.buffer, 0))
        if buffer.values is not None:
            region, start = _CONSTANTS, self._offset_of(buffer.values)
        else:
            region, start = self._ports.get(buffer, _ARENA), self._offsets.get(buffer, 0)
        offset += view.offset + start // buffer.dtype.itemsize
        self.words += [region, TYPES.index(buffer.dtype), offset, *view.strides]

    def _offset_of(self, values: np.ndarray) -> int:
        if id(values) not in self._by_identity:
            if (content := values.tobytes()) not in self._by_content:
                self._by_content[content] = len(self.constants)
                self.constants += _padded(content, 64)
            self._by_identity[id(values)] = self._by_content[content]
        return self._by_identity[id(values)]
