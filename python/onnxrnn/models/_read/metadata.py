"""What a model says about itself, which loaders read."""

import base64

from onnx import ModelProto

_FIELDS = ("metadata_props", "doc_string", "domain", "model_version")


def read_metadata(model: ModelProto) -> str:
    """A serialised model with those fields alone, as text."""
    kept = ModelProto(**{f.name: x for f, x in model.ListFields() if f.name in _FIELDS})
    return base64.b64encode(kept.SerializeToString()).decode()


def as_addendum(metadata: str) -> bytes:
    """Protobuf merges messages that follow one another, so a model file can end with this."""
    return base64.b64decode(metadata)
