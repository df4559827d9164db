"""The model in ONNX Runtime."""

import os
from typing import Any

from onnx import ModelProto

from .._read.loading import Model
from .._read.signature import Signature
from .._read.tensors import to_numpy
from .samples import Inputs


class Reference:
    """The model in ONNX Runtime, with the constants filled in."""

    def __init__(self, model: Model, signature: Signature, threads: int = 0) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise ImportError(
                'ONNX Runtime is not installed: pip install "onnxrnn[verify]"'
            ) from None
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        source = model.SerializeToString() if isinstance(model, ModelProto) else os.fspath(model)
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot load the model: {error}") from None
        self._constants = signature.constants

    def feeds(self, inputs: Inputs) -> dict[str, Any]:
        return {name: to_numpy(value) for name, value in (self._constants | inputs).items()}

    def __call__(self, inputs: Inputs) -> dict[str, Any]:
        try:
            results = self.session.run(None, self.feeds(inputs))
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the model: {error}") from None
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, results, strict=True))
