"""`to_onnx`."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._export import onnx_translation_table
from .._export.graph import NoOnnxNodeError

_OPSET = 18  # the exporter's own, so that nothing is converted


def to_onnx(
    module: nn.Module,
    example_inputs: Sequence[Any],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> None:
    """Export a module, in eval mode, to an ONNX file of opset 18.

    Each call of a recurrent operator, and each layer of `onnxrnn.nn`, becomes one LSTM, GRU or RNN
    node that ONNX Runtime can run.

    Args:
        module: The module. It is not changed.
        example_inputs: A tuple of arguments for the module.
        path: The file to write. If the export fails, it is left as it was. Weights that are too
            large for one file go to a second, whose name has `.data` added.
        dynamic_shapes: As in `torch.export.export`. An axis that is declared dynamic, but that the
            module fixes, is an error.

    Raises:
        NotImplementedError: A layer has no ONNX node, as an LSTM with a projection has none.
        OSError: The file cannot be written.
        RuntimeError: PyTorch cannot export the module.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(example_inputs, Tensor):
        example_inputs = (example_inputs,)
    if not isinstance(example_inputs, tuple | list):
        raise TypeError(f"example_inputs must be a tuple, got {type(example_inputs).__name__}")
    target = _writable(path)

    # Needs onnxscript, which is slow to import.
    from ._onnx_cleanup import clean_up

    exported = _capture(module, tuple(example_inputs), dynamic_shapes)
    with warnings.catch_warnings():
        # The exporter takes a name that two inputs share for a conflict with itself.
        warnings.filterwarnings("ignore", r"# The axis name: (\w+) will not be used.*: \1\.$")
        program = _translate(exported, dynamic_shapes)
    source = json.loads(getattr(module, "onnx_source", "") or "{}")
    clean_up(program.model, list(source.get("input_shapes", ())), source.get("output_names", []))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".onnxrnn-") as folder:
        program.save(Path(folder, target.name), external_data=False)
        for written in sorted(Path(folder).iterdir(), reverse=True):  # the weights come first
            written.replace(target.with_name(written.name))


def _writable(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path must name a file, got the folder {os.fspath(path)!r}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path must lie in an existing folder, got {os.fspath(path)!r}")
    return target


def _capture(module: nn.Module, inputs: tuple, dynamic_shapes: Any) -> Any:
    """Given the module itself, torch.onnx.export would silently fix any axis that gives trouble."""
    from torch.fx.experimental import _config

    # Without this setting, an axis whose example has size 1 cannot be dynamic.
    with _in_eval_mode(module), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    training = [each for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True


def _translate(exported: Any, dynamic_shapes: Any) -> Any:
    try:
        return torch.onnx.export(
            exported,
            dynamic_shapes=dynamic_shapes,  # for the axes' names
            opset_version=_OPSET,
            custom_translation_table=onnx_translation_table(),
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, NoOnnxNodeError):
                raise cause from None
            cause = cause.__cause__
        raise
