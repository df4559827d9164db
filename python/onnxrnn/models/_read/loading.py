"""Reads and checks a model file, with its external data."""

import os
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, external_data_helper

from .functions import inline_functions
from .graphs import read_opsets
from .stored import tensors_in

Model = str | os.PathLike[str] | ModelProto

OLDEST_OPSET = 7
_LFS_POINTER = b"version https://git-lfs"
_LFS_REMEDY = "is a Git LFS pointer; fetch the file itself with `git lfs pull`"


def load_model(model: Model) -> ModelProto:
    """The model, with external data read and functions inlined. The argument is not changed."""
    proto, _ = load_as_stored(model)
    return inline_functions(proto, _label(model)) if proto.functions else proto


def load_as_stored(model: Model) -> tuple[ModelProto, list[tuple[TensorProto, Path]]]:
    """The model with its external data read, and each tensor that had such data, with its file."""
    if isinstance(model, ModelProto):
        proto, folder = model, None
    elif isinstance(model, str | os.PathLike):
        proto, folder = parse(Path(model).read_bytes(), _label(model)), Path(model).parent
    else:
        raise TypeError(f"model must be a path or an onnx.ModelProto, got {type(model).__name__}")

    label = _label(model)
    opset = read_opsets(proto).get("")
    if opset is None or not proto.graph.output:
        raise ValueError(f"{label} is not a complete ONNX model: it lacks outputs or an opset")
    if opset < OLDEST_OPSET:
        raise ValueError(
            f"{label} has opset {opset}, expected {OLDEST_OPSET} or later; "
            "onnx.version_converter can upgrade it"
        )
    external = filter(external_data_helper.uses_external_data, list(tensors_in(proto)))
    return proto, [(tensor, _read_external_data(tensor, folder)) for tensor in external]


def _label(model: Model) -> str:
    return "model" if isinstance(model, ModelProto) else repr(os.fspath(model))


def parse(content: bytes, label: str) -> ModelProto:
    if content.startswith(_LFS_POINTER):
        raise ValueError(f"{label} {_LFS_REMEDY}")
    if content[4:8] == b"ORTM":
        raise ValueError(
            f"{label} is in ONNX Runtime's own ORT format; pass the .onnx file that it was "
            "made from"
        )
    try:
        return onnx.load_model_from_string(content)
    except DecodeError:
        raise ValueError(
            f"{label} cannot be read as an ONNX model: it is truncated, of another format, "
            "or nested too deeply"
        ) from None


def _read_external_data(tensor: TensorProto, folder: Path | None) -> Path:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the external data of tensor {tensor.name!a}, {location!a},"
    if folder is None:
        raise ValueError(f"{subject} is not loaded: pass the model's path instead of a ModelProto")
    path = (folder / location).resolve()
    if not any(map(path.is_relative_to, _own_folders(folder.resolve()))):
        raise ValueError(f"{subject} lies outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"{subject} is missing")
    with path.open("rb") as file:  # ONNX's own reader refuses links
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{subject} {_LFS_REMEDY}")
        size = file.seek(0, os.SEEK_END)
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise ValueError(f"it has {size} bytes, expected {length} from {offset} on")
        except ValueError as error:
            raise ValueError(f"{subject} cannot be read: {error}") from None
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
    return path


def _own_folders(folder: Path) -> list[Path]:
    """A Hugging Face cache links each file of REPOSITORY/snapshots/REVISION to REPOSITORY/blobs."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder, *(each.with_name("blobs") for each in snapshots[:1])]
