"""Registers the translations with each of PyTorch's ONNX exporters, once something imports it.

Importing the exporters here would slow every `import onnxrnn`, and load onnx and onnxscript.
"""

import importlib
import warnings
from types import ModuleType

from .._imports import when_imported

_TORCHLIB = "torch.onnx._internal.exporter._torchlib"


def install() -> None:
    when_imported("torch.onnx", _register_with_torchscript_exporter)
    # The exporter loads its own translations when it first runs. Its registry is complete by then,
    # which it is not at the end of its own import, as that is circular.
    when_imported(f"{_TORCHLIB}.ops", _register_with_dynamo_exporter)


def _register_with_torchscript_exporter(torch_onnx: ModuleType) -> None:
    from . import torchscript

    if hasattr(torch_onnx, "register_custom_op_symbolic"):  # it goes when that exporter does
        torchscript.register(torch_onnx.register_custom_op_symbolic)


def _register_with_dynamo_exporter(_: ModuleType) -> None:
    # The registry is private. Whatever has changed in it, other models must still export.
    try:
        from . import dynamo

        registry = importlib.import_module(f"{_TORCHLIB}._torchlib_registry")
        for operator, translation in dynamo.translation_table().items():
            registry.onnx_impl(operator, no_compile=True)(translation)
    except Exception as error:
        warnings.warn(
            f"onnxrnn could not register its operators with this PyTorch's ONNX exporter "
            f"({error!r}). Pass custom_translation_table=onnxrnn.onnx_translation_table() to "
            "torch.onnx.export, or use onnxrnn.to_onnx.",
            stacklevel=1,
        )
