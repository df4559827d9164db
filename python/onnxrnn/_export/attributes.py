"""Writes an operator's keyword arguments as node attributes that leave a runtime no choice."""

from typing import Any

import numpy as np

# The defaults of the parameters that each activation takes: alpha, then beta.
_DEFAULTS: dict[str, tuple[float | None, ...]] = {
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Relu": (),
    "ScaledTanh": (None, None),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": (1.0,),
}
_SPELLINGS = {name.lower(): name for name in _DEFAULTS}
_FLAGS = ("input_forget", "linear_before_reset")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def node_attributes(op_type: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """All but `hidden_size` and `layout`. The operator has already accepted the keywords."""
    attributes = {"direction": keywords["direction"]}
    attributes |= {flag: 1 for flag in _FLAGS if keywords.get(flag)}
    clip = keywords.get("clip")
    if clip is not None and clip <= _LARGEST_FLOAT:
        attributes["clip"] = float(clip)

    spelled = keywords.get("activations") or ("Tanh,Tanh" if op_type == "RNN" else "")
    if not spelled:
        return attributes
    names = [_SPELLINGS[name.strip().lower()] for name in spelled.split(",")]
    if op_type == "RNN":
        names = names[: 2 if keywords["direction"] == "bidirectional" else 1]
    attributes["activations"] = names
    for position, key in enumerate(("activation_alpha", "activation_beta")):
        values = _parameters(op_type, names, position, keywords.get(key) or [])
        if position == 0 and "clip" in attributes:
            values = {i: _off_the_clip(names[i], value, clip) for i, value in values.items()}
        if values:
            attributes[key] = _as_list(op_type, len(names), values)
    return attributes


def _parameters(
    op_type: str, names: list[str], position: int, given: list[float]
) -> dict[int, float]:
    """The alpha or beta that the operator uses, for each index of a name that takes one."""
    takers = [i for i, name in enumerate(names) if len(_DEFAULTS[name]) > position]
    one_for_each_direction = op_type == "RNN" and len(given) == len(names)
    values: dict[int, Any] = {i: _DEFAULTS[names[i]][position] for i in takers}
    if one_for_each_direction:
        values |= {i: given[i] for i in takers}
    else:
        values |= zip(takers, given, strict=False)
    return {i: float(value) for i, value in values.items()}


def _off_the_clip(name: str, alpha: float, clip: Any) -> float:
    """ONNX Runtime's ThresholdedRelu drops x == alpha, which is every x that is clipped to it."""
    if name != "ThresholdedRelu" or np.float32(abs(alpha)) != np.float32(clip):
        return alpha
    return float(np.nextafter(np.float32(alpha), np.float32(-np.inf)))


def _as_list(op_type: str, count: int, values: dict[int, float]) -> list[float]:
    in_order = list(values.values())
    # Some runtimes index an RNN's list by direction, and some consume it in order. If only one
    # direction takes a value, repeating it serves both.
    return in_order * count if op_type == "RNN" and len(in_order) == 1 else in_order
