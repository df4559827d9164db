"""A model's inputs and outputs, as `constants` and `input_shapes` leave them."""

import json
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ValueInfoProto

from .tensors import TORCH_DTYPES, dtype_name, from_numpy

Axis = int | str | None  # a fixed size, or a free one with or without a name
Constants = Mapping[str, Any]
InputShapes = Mapping[str, Sequence[Axis]]


@dataclass(frozen=True)
class Port:
    """A graph input or output. The dtype is None unless it is a tensor that PyTorch can hold."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[Axis, ...] | None

    @classmethod
    def read(cls, info: ValueInfoProto) -> "Port":
        declared = info.type.tensor_type
        # Some exporters write a free size as -1 or 0.
        axes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in declared.shape.dim)
        shape = tuple(axes) if declared.HasField("shape") else None
        return cls(info.name, TORCH_DTYPES.get(declared.elem_type), shape)


@dataclass(frozen=True)
class Signature:
    inputs: list[Port]  # the converted module's arguments
    constants: dict[str, torch.Tensor]
    output_names: list[str]

    @classmethod
    def read(
        cls, graph: GraphProto, constants: Constants | None, input_shapes: InputShapes | None
    ) -> "Signature":
        ports = {info.name: Port.read(info) for info in graph.input}
        defaults = {tensor.name for tensor in graph.initializer}
        defaults.update(tensor.values.name for tensor in graph.sparse_initializer)
        required = [name for name in ports if name not in defaults]

        values = {
            name: as_input(ports[name], value, f"constants[{name!r}]")
            for name, value in _by_input("constants", constants, ports, required).items()
        }
        free = [name for name in required if name not in values]
        for name, shape in _by_input("input_shapes", input_shapes, free, free).items():
            ports[name] = _narrow(ports[name], shape)
        return cls([ports[name] for name in free], values, [info.name for info in graph.output])

    def to_json(self, output_shapes: Sequence[Sequence[Axis] | None], **more: Any) -> str:
        """The ports, and the arguments for which `read` gives this signature again."""
        source = {
            "constants": {name: value.tolist() for name, value in self.constants.items()},
            "input_shapes": {p.name: p.shape for p in self.inputs if p.shape is not None},
            "input_names": [port.name for port in self.inputs],
            "input_dtypes": [port.dtype and dtype_name(port.dtype) for port in self.inputs],
            "output_names": self.output_names,
            "output_shapes": dict(zip(self.output_names, output_shapes, strict=True)),
        }
        return json.dumps(source | more, default=str)


def source_of(module: Any) -> dict[str, Any]:
    """What `Signature.to_json` wrote for a converted module; nothing for any other."""
    return json.loads(getattr(module, "onnx_source", "") or "{}")


def as_input(port: Port, value: Any, label: str) -> torch.Tensor:
    """A copy of the value with the input's dtype, after checking that it fits the input."""
    try:
        given = value.detach().cpu() if isinstance(value, torch.Tensor) else from_numpy(value)
    except (TypeError, ValueError):
        raise TypeError(f"{label} must be a number, array or tensor, got {value!r:.60}") from None
    tensor = given.to(port.dtype or given.dtype, copy=True)
    if not tensor.is_floating_point() and not torch.equal(tensor.to(given.dtype), given):
        raise ValueError(f"{label} must hold {dtype_name(tensor.dtype)} values, got {value!r:.60}")
    if port.shape is None:
        return tensor
    if tensor.numel() == 1 and fits((1,) * len(port.shape), port.shape):
        return tensor.reshape((1,) * len(port.shape))
    if not fits(tensor.shape, port.shape):
        raise ValueError(f"{label} must have shape {list(port.shape)}, got {list(tensor.shape)}")
    return tensor


def _by_input(argument: str, given: Any, allowed: Iterable[str], shown: list[str]) -> Mapping:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} must be a dict by input name, got {type(given).__name__}")
    for name in given:
        if name not in allowed:
            raise ValueError(f"{argument} names {name!a}, expected one of the inputs {shown!a}")
    return given


def _narrow(port: Port, shape: Any) -> Port:
    label = f"input_shapes[{port.name!r}]"
    if isinstance(shape, str | bytes) or not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"{label} must be a sequence of sizes and names, got {shape!r}")
    axes: list[Axis] = []
    for axis in shape:
        if axis is None or isinstance(axis, str):
            axes.append(axis)
        elif isinstance(axis, numbers.Integral) and not isinstance(axis, bool) and int(axis) >= 0:
            axes.append(int(axis))
        else:
            raise ValueError(f"{label} must hold sizes of 0 or more, names or None, got {axis!r}")
    if port.shape is None:
        return replace(port, shape=tuple(axes))
    if not fits(axes, port.shape):
        is_batch = len(axes) == len(port.shape) and all(
            a == 1 or fits([a], [b]) for a, b in zip(port.shape, axes, strict=True)
        )
        remedy = ". The model fixes that size at 1; for a batch, call torch.vmap on the module"
        raise ValueError(
            f"{label} must fit the model's shape {list(port.shape)}, got {axes}{remedy * is_batch}"
        )
    pairs = zip(port.shape, axes, strict=True)
    return replace(port, shape=tuple(a if isinstance(a, int) or b is None else b for a, b in pairs))


def fits(shape: Sequence[Axis], declared: Sequence[Axis]) -> bool:
    return len(shape) == len(declared) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(shape, declared, strict=True)
    )
