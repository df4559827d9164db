"""Reads a call of a recurrent operator, from an FX graph or from a recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnxrnn._torch.operators import by_name, parameters_of

WEIGHTS = ("W", "R", "B", "P")
STATES = ("initial_h", "initial_c")
INPUTS = ("X", "sequence_lens", *STATES, "resets", "mask")  # in the order of a packed layer's

_ops = torch.ops.onnxrnn
ONNX_OPERATORS = (_ops.lstm, _ops.gru, _ops.rnn)
_PACKETS = {
    target: packet
    for packet in (*ONNX_OPERATORS, _ops._packed_lstm, _ops._packed_rnn)
    for target in (packet, packet.default)
}


@dataclass(frozen=True)
class RecurrentCall:
    op: Any
    given: dict[str, Any]  # the arguments that are not None, by their names in the schema

    @classmethod
    def read(
        cls, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "RecurrentCall | None":
        """None for a call of anything else."""
        if (op := _PACKETS.get(target)) is None:
            return None
        arguments = by_name(op.default, args, kwargs)
        return cls(op, {name: value for name, value in arguments.items() if value is not None})

    @classmethod
    def of(cls, node: torch.fx.Node) -> "RecurrentCall | None":
        return cls.read(node.target, node.args, node.kwargs)

    @property
    def name(self) -> str:
        return self.op.__name__

    @property
    def is_packed(self) -> bool:
        return self.op not in ONNX_OPERATORS

    @property
    def weights(self) -> dict[str, Any]:
        return {name: self.given[name] for name in WEIGHTS if name in self.given}

    @property
    def inputs(self) -> tuple[Any, ...]:
        """All of INPUTS, with None for an absent one."""
        return tuple(map(self.given.get, INPUTS))

    @property
    def attributes(self) -> dict[str, Any]:
        return {key: x for key, x in self.given.items() if key not in (*WEIGHTS, *INPUTS)}

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """By position where the schema allows it, as an importer writes the call."""
        names = [each.name for each in parameters_of(self.op.default) if not each.kwarg_only]
        keywords = {key: value for key, value in self.given.items() if key not in names}
        return [*map(self.given.get, names)], keywords

    def run(self) -> Any:
        args, kwargs = self.arguments()
        return self.op(*args, **kwargs)
