"""Writes an operator's keyword arguments as node attributes that leave a runtime no choice."""

from typing import Any

import numpy as np

from .. import _C

_FLAGS = ("input_forget", "linear_before_reset")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def node_attributes(
    op_type: str, keywords: dict[str, Any], only: int | None = None
) -> dict[str, Any]:
    """All but `hidden_size` and `layout`. The operator has already accepted the keywords.

    With `only`, they are for a forward node with that direction's activations.
    """
    attributes = {"direction": keywords["direction"] if only is None else "forward"}
    attributes |= {flag: 1 for flag in _FLAGS if keywords.get(flag)}
    clip = keywords.get("clip")
    if clip is not None and clip <= _LARGEST_FLOAT:
        attributes["clip"] = float(clip)

    names = keywords.get("activations") or ""
    if not names and op_type != "RNN":  # ONNX's default for RNN lists two, whatever the direction
        return attributes
    keys = ("activation_alpha", "activation_beta")
    alphas, betas = (keywords.get(key) or [] for key in keys)
    used = _C.resolve_activations(op_type, keywords["direction"], names, alphas, betas)
    if only is not None and keywords["direction"] == "bidirectional":
        used = used[only * len(used) // 2 : (only + 1) * len(used) // 2]
    attributes["activations"] = [name for name, _ in used]
    for position, key in enumerate(keys):
        takers = [(name, values[position]) for name, values in used if len(values) > position]
        if position == 0 and "clip" in attributes:
            takers = [(name, _off_the_clip(name, alpha, clip)) for name, alpha in takers]
        if takers:
            attributes[key] = _as_list(op_type, len(used), [value for _, value in takers])
    return attributes


def _off_the_clip(name: str, alpha: float, clip: Any) -> float:
    """ONNX Runtime's ThresholdedRelu drops x == alpha, which is every x that is clipped to it."""
    if name != "ThresholdedRelu" or np.float32(abs(alpha)) != np.float32(clip):
        return alpha
    return float(np.nextafter(np.float32(alpha), np.float32(-np.inf)))


def _as_list(op_type: str, count: int, in_order: list[float]) -> list[float]:
    # Some runtimes index an RNN's list by direction, and some consume it in order. If only one
    # direction takes a value, repeating it serves both.
    return in_order * count if op_type == "RNN" and len(in_order) == 1 else in_order
