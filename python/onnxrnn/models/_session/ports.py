"""A model's ports and metadata in the form that ONNX Runtime gives, and the checks of a feed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def read(cls, info: ValueInfoProto, known: list[int | None] | None = None) -> "NodeArg":
        """A size that is `known` takes the place of one that the file leaves free."""
        shape = [_size_of(dim) for dim in info.type.tensor_type.shape.dim]
        if known and not info.type.tensor_type.HasField("shape"):
            shape = list(known)
        elif known and len(known) == len(shape):
            pairs = zip(shape, known, strict=True)
            shape = [own if isinstance(own, int) or size is None else size for own, size in pairs]
        return cls(info.name, _type_name(info.type), shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def read(cls, model: ModelProto) -> "ModelMetadata":
        texts = model.producer_name, model.graph.name, model.domain
        version = model.model_version if model.HasField("model_version") else _NO_VERSION
        pairs = {entry.key: entry.value for entry in model.metadata_props}
        return cls(*texts, model.doc_string, model.graph.doc_string, version, pairs)


def _size_of(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if dim.HasField("dim_param") else None


def _type_name(kind: TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_name(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_name(kind.optional_type.elem_type)})"
    return f"tensor({TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()})"


def checked_feed(feed: Any, ports: dict[str, TypeProto], required: list[str]) -> dict[str, Any]:
    """The values as arrays, or lists of them, of the types that the model declares."""
    if not isinstance(feed, Mapping):
        raise TypeError(f"input_feed must be a dict by input name, got {type(feed).__name__}")
    if unknown := [name for name in feed if name not in ports]:
        raise ValueError(f"input_feed names {unknown[0]!a}, expected only the inputs {required!a}")
    if missing := [name for name in required if name not in feed]:
        raise ValueError(f"input_feed must have the inputs {required!a}, and lacks {missing!a}")
    return {name: _checked(value, ports[name], f"input {name!a}") for name, value in feed.items()}


def _checked(value: Any, kind: TypeProto, label: str) -> Any:
    if kind.HasField("optional_type"):
        return None if value is None else _checked(value, kind.optional_type.elem_type, label)
    if kind.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise TypeError(f"{label} must be a list of arrays, got {type(value).__name__}")
        return [_checked(each, kind.sequence_type.elem_type, f"each of {label}") for each in value]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
    if isinstance(value, list | np.generic):
        try:
            value = np.asarray(value, dtype if isinstance(value, list) else None)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"{label} must be a list that makes an array of {dtype}: {error}"
            ) from None
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{label} must be a NumPy array, got {type(value).__name__}")
    if value.dtype != dtype:
        raise TypeError(f"{label} must have dtype {dtype}, got {value.dtype}")
    is_scalar = kind.tensor_type.HasField("shape") and not kind.tensor_type.shape.dim
    return value.reshape(()) if is_scalar and value.shape == (1,) else value  # as many give `sr`
