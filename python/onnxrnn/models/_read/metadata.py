"""What a model says about itself, which loaders read."""

import base64
from typing import Any

from onnx import ModelProto

_FIELDS = ("metadata_props", "doc_string", "domain", "model_version")


def read_metadata(model: ModelProto) -> str:
    """A serialised model with those fields alone, as text."""
    fields: dict[str, Any] = {
        field.name: x.decode(errors="replace") if isinstance(x, bytes) else x  # if not UTF-8
        for field, x in model.ListFields()
        if field.name in _FIELDS
    }
    kept = ModelProto(**fields)
    return base64.b64encode(kept.SerializeToString()).decode()


def as_addendum(metadata: str) -> bytes:
    """Protobuf merges messages that follow one another, so a model file can end with this."""
    return base64.b64decode(metadata)
