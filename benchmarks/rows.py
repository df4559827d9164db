"""The shapes that the benchmarks time, and their random inputs."""

from dataclasses import dataclass, field

import torch

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


@dataclass(frozen=True)
class Row:
    kind: str
    T: int
    N: int
    I: int
    H: int
    bidirectional: bool = False
    ragged: bool = False
    overrides: dict[str, object] = field(default_factory=dict)

    def __str__(self) -> str:
        name = ("bi-" if self.bidirectional else "") + self.kind.upper()
        return f"{name} {self.T},{self.N},{self.I},{self.H}" + (" ragged" if self.ragged else "")

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def attributes(self) -> dict[str, object]:
        attributes: dict[str, object] = {}
        if self.bidirectional:
            attributes["direction"] = "bidirectional"
        if self.kind == "gru":
            attributes["linear_before_reset"] = True
        return attributes | self.overrides

    def lengths(self) -> torch.Tensor | None:
        if not self.ragged:
            return None
        generator = torch.Generator().manual_seed(0)
        return torch.randint(1, self.T + 1, (self.N,), generator=generator, dtype=torch.int32)

    @property
    def real_steps(self) -> int:
        lengths = self.lengths()
        return self.T * self.N if lengths is None else int(lengths.sum())

    def inputs(self) -> dict[str, torch.Tensor | None]:
        """The operator's positional arguments, with weights drawn as torch.nn draws them."""
        torch.manual_seed(0)
        D, rows = self.directions, GATES[self.kind] * self.H

        def weight(*shape: int) -> torch.Tensor:
            return torch.empty(shape).uniform_(-(self.H**-0.5), self.H**-0.5)

        inputs = {
            "X": torch.randn(self.T, self.N, self.I),
            "W": weight(D, rows, self.I),
            "R": weight(D, rows, self.H),
            "B": weight(D, 2 * rows),
            "sequence_lens": self.lengths(),
            "initial_h": torch.randn(D, self.N, self.H) / 2,
        }
        if self.kind == "lstm":
            inputs["initial_c"] = torch.randn(D, self.N, self.H) / 2
        return inputs


STREAMING = [
    Row("lstm", 1, 1, 128, 128),
    Row("gru", 1, 1, 256, 256),
    Row("lstm", 8, 1, 256, 256),
    Row("lstm", 1, 16, 128, 128),
    Row("gru", 33, 1, 8, 4, bidirectional=True),
]
UTTERANCES = [
    Row("lstm", 100, 1, 64, 64),
    *(Row(kind, 100, 1, 256, 256) for kind in GATES),
    Row("lstm", 50, 1, 512, 512),
]
BATCHES = [
    Row("lstm", 80, 6, 288, 48, bidirectional=True),
    Row("lstm", 50, 32, 256, 256, bidirectional=True),
    Row("lstm", 50, 32, 256, 256, bidirectional=True, ragged=True),
    Row("gru", 50, 32, 256, 256),
    Row("rnn", 50, 32, 256, 256),
    Row("lstm", 25, 64, 1024, 1024),
]
ALL = STREAMING + UTTERANCES + BATCHES

# Off the table.
SMALL_BATCHES = [
    Row(kind, T, N, H, H)
    for kind, T, H in (("lstm", 30, 150), ("lstm", 12, 300), ("gru", 30, 200), ("gru", 1, 257))
    for N in (2, 4, 9, 20)
]
TINY = [
    Row(kind, T, N, I, H)
    for kind in ("lstm", "gru")
    for T, N, I, H in (
        (2048, 1, 1, 8),
        (2048, 1, 1, 20),
        (2048, 1, 1, 40),
        (1000, 1, 32, 32),
        (1000, 2, 4, 12),
        (4096, 2, 2, 36),
    )
]
