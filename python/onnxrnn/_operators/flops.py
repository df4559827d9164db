"""Tells `torch.utils.flop_counter` what the operators cost."""

from types import ModuleType
from typing import Any

import torch

from onnxrnn._torch.operators import parameters_of


def register_flop_formulas(flop_counter: ModuleType) -> None:
    """Two for each multiply-add of the products, padding and skipped steps included."""
    for name in ("lstm", "gru", "rnn", "extended_lstm", "sru"):
        _register(flop_counter, name)
    for kind in ("lstm", "gru", "rnn"):
        _register(flop_counter, f"nn_{kind}")
        _register(flop_counter, f"nn_{kind}_cell")


def _register(flop_counter: ModuleType, name: str) -> None:
    op = getattr(torch.ops.onnxrnn, name)
    parameters = [each.name for each in parameters_of(op.default)]

    def products(args: Any) -> list[tuple[int, int]]:
        """Each matrix's position and its count."""
        return [
            (position, 2 * args[0].shape[:-1].numel() * x.numel())
            for position, (key, x) in enumerate(zip(parameters, args, strict=False))
            if x is not None and (key in ("W", "R", "projection") or key.startswith("weight_"))
        ]

    def forward(*args: Any, **_: Any) -> int:
        return sum(count for _, count in products(args))

    def backward(_: Any, needed: int, *args: Any, **__: Any) -> int:
        def passes(position: int) -> int:  # for its own gradient, and for its operand's
            is_input = parameters[position] == "W" or "weight_ih" in parameters[position]
            return (needed >> position & 1) + (needed & 1 if is_input else 1)

        return sum(count * passes(position) for position, count in products(args))

    flop_counter.register_flop_formula(op, get_raw=True)(forward)
    backward_op = getattr(torch.ops.onnxrnn, f"_{name}_backward")
    flop_counter.register_flop_formula(backward_op, get_raw=True)(backward)
