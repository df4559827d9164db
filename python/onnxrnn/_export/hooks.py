"""Registers the translations with each of PyTorch's ONNX exporters, once something imports it.

Importing the exporters here would slow every `import onnxrnn`, and load onnx and onnxscript.
"""

import warnings
from types import ModuleType

from .._process.imports import when_imported
from .._torch.onnx import TRANSLATIONS_MODULE, add_translation


def install() -> None:
    when_imported("torch.onnx", _register_with_torchscript_exporter)
    when_imported(TRANSLATIONS_MODULE, _register_with_dynamo_exporter)


def _register_with_torchscript_exporter(torch_onnx: ModuleType) -> None:
    from . import torchscript

    if hasattr(torch_onnx, "register_custom_op_symbolic"):  # it goes when that exporter does
        torchscript.register(torch_onnx.register_custom_op_symbolic)


def _register_with_dynamo_exporter(_: ModuleType) -> None:
    # The registry is private. Whatever has changed in it, other models must still export.
    try:
        from . import dynamo

        for operator, translation in dynamo.translation_table().items():
            add_translation(operator, translation)
    except Exception as error:
        warnings.warn(
            f"onnxrnn could not register its operators with this PyTorch's ONNX exporter "
            f"({error!r}). Pass custom_translation_table=onnxrnn.onnx_translation_table() to "
            "torch.onnx.export, or use onnxrnn.to_onnx.",
            stacklevel=1,
        )
