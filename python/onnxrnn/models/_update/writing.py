"""Changes a model's tensors, and saves it."""

import uuid
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto, numpy_helper
from onnx.external_data_helper import set_external_data
from torch import Tensor

from ..._process.files import draft_of
from .._read.stored import Place, tensors_in
from .._read.tensors import to_numpy

_ALIGNMENT = 4096  # so that a runtime can map large tensors
_FIRST_FIELD = b"\x08"  # the tag of ir_version, with which every model starts


def put(place: Place, values: Tensor) -> None:
    if isinstance(place, AttributeProto):
        place.floats[:] = values.tolist()
    elif isinstance(place, SparseTensorProto):
        indices = values.flatten().nonzero().flatten()
        put(place.values, values.flatten()[indices])
        put(place.indices, indices)
    else:
        for field in ("float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
            place.ClearField(field)  # type: ignore[arg-type]
        place.dims[:] = values.shape
        place.raw_data = numpy_helper.from_array(to_numpy(values)).raw_data


def save(
    model: ModelProto, external: list[tuple[TensorProto, Path]], target: Path, is_source: bool
) -> None:
    """Whenever it is cut short, `target` and the data that it names belong together."""
    data, sources = target.with_name(f"{target.name}.data"), {path for _, path in external}
    if external:
        replaceable = sources if is_source else _data_of(target) - sources
        while data.exists() and (data.resolve() not in replaceable or _is_shared(data, target)):
            data = data.with_suffix(".new.data")
    contents = [(tensor, tensor.raw_data) for tensor, _ in external]
    if not (contents and data.exists()):
        return _write(model, contents, target, data.name)
    interim = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.data")
    _write(model, contents, target, interim.name)
    _write(model, contents, target, data.name)
    interim.unlink()


def _is_shared(data: Path, target: Path) -> bool:
    """Whether another model in the folder names it, as a backup under any name does."""
    others = (path for path in target.parent.iterdir() if target not in (path, path.resolve()))
    return any(data.resolve() in _data_of(path) for path in others)


def _data_of(path: Path) -> set[Path]:
    """The files that a model names. Any other file names none."""
    try:
        if not path.is_file() or path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            return set()
        with path.open("rb") as file:
            if file.read(1) != _FIRST_FIELD:
                return set()
        model = onnx.load_model_from_string(path.read_bytes())
        entries = (entry for tensor in tensors_in(model) for entry in tensor.external_data)
        return {(path.parent / x.value).resolve() for x in entries if x.key == "location"}
    except (OSError, ValueError, DecodeError):
        return set()


def _write(
    model: ModelProto, contents: list[tuple[TensorProto, bytes]], target: Path, data: str
) -> None:
    with draft_of(target) as draft:
        if contents:
            with draft.with_name(data).open("wb") as file:
                for tensor, content in contents:
                    file.write(bytes(-file.tell() % _ALIGNMENT * (len(content) >= _ALIGNMENT)))
                    tensor.raw_data = b""
                    set_external_data(tensor, data, file.tell(), len(content))
                    tensor.ClearField("raw_data")
                    file.write(content)
        draft.write_bytes(model.SerializeToString())
