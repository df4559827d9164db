"""Reads and checks a model file, with its external data."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper

from .functions import inline_functions
from .graphs import read_opsets, subgraphs, walk

Model = str | os.PathLike[str] | ModelProto

OLDEST_OPSET = 7
_LFS_POINTER = b"version https://git-lfs"
_LFS_REMEDY = "is a Git LFS pointer; fetch the file itself with `git lfs pull`"


def load_model(model: Model) -> ModelProto:
    """The model, with external data read and functions inlined. The argument is not changed."""
    if isinstance(model, ModelProto):
        proto, folder, label = model, None, "model"
    elif isinstance(model, str | os.PathLike):
        proto, folder, label = _parse(Path(model)), Path(model).parent, repr(os.fspath(model))
    else:
        raise TypeError(f"model must be a path or an onnx.ModelProto, got {type(model).__name__}")

    opset = read_opsets(proto).get("")
    if opset is None or not proto.graph.output:
        raise ValueError(f"{label} is not a complete ONNX model: it lacks outputs or an opset")
    if opset < OLDEST_OPSET:
        raise ValueError(
            f"{label} has opset {opset}, expected {OLDEST_OPSET} or later; "
            "onnx.version_converter can upgrade it"
        )
    bodies = [proto.graph.node, *(function.node for function in proto.functions)]
    nodes = [node for body in bodies for node in walk(body)]
    for tensor in _tensors(proto.graph, nodes):
        if external_data_helper.uses_external_data(tensor):
            _read_external_data(tensor, folder)
    return inline_functions(proto, label) if proto.functions else proto


def _parse(path: Path) -> ModelProto:
    content = path.read_bytes()
    if content.startswith(_LFS_POINTER):
        raise ValueError(f"{str(path)!r} {_LFS_REMEDY}")
    if content[4:8] == b"ORTM":
        raise ValueError(
            f"{str(path)!r} is in ONNX Runtime's own ORT format; pass the .onnx file that it was "
            "made from"
        )
    try:
        return onnx.load_model_from_string(content)
    except DecodeError:
        raise ValueError(
            f"{str(path)!r} cannot be read as an ONNX model: it is truncated, of another format, "
            "or nested too deeply"
        ) from None


def _tensors(graph: GraphProto, nodes: list[NodeProto]) -> Iterator[TensorProto]:
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    sparse = [tensor for each in graphs for tensor in each.sparse_initializer]
    for each in graphs:
        yield from each.initializer
    for attribute in attributes:
        yield attribute.t
        yield from attribute.tensors
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def _read_external_data(tensor: TensorProto, folder: Path | None) -> None:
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


def _own_folders(folder: Path) -> list[Path]:
    """A Hugging Face cache links each file of REPOSITORY/snapshots/REVISION to REPOSITORY/blobs."""
    snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
    return [folder, *(each.with_name("blobs") for each in snapshots[:1])]
