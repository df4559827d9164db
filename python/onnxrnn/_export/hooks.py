"""Registers the translations with each of PyTorch's ONNX exporters, once something imports it.

Importing the exporters here would slow every `import onnxrnn`, and load onnx and onnxscript.
"""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]

_TORCHLIB = "torch.onnx._internal.exporter._torchlib"


def install() -> None:
    _when_imported("torch.onnx", _register_with_torchscript_exporter)
    # The exporter loads its own translations when it first runs. Its registry is complete by then,
    # which it is not at the end of its own import, as that is circular.
    _when_imported(f"{_TORCHLIB}.ops", _register_with_dynamo_exporter)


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


def _when_imported(name: str, action: _Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    """An import finder that lets the others find one module, and acts when it has loaded."""

    def __init__(self, name: str, action: _Action) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching or target is not None:  # a target is a reload
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _LoadThenAct(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _LoadThenAct:
    def __init__(self, loader: Any, action: _Action) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # leave no trace
        self._loader.exec_module(module)
        self._action(module)
