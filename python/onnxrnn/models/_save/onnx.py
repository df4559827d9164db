"""`to_onnx`."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._export import onnx_translation_table
from ..._export.graph import NoOnnxNodeError
from .._read.signature import source_of
from .arguments import read_arguments
from .program import export_without_assumptions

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
    inputs = read_arguments(module, example_inputs)
    target = _writable(path)

    # Needs onnxscript, which is slow to import.
    from .onnx_cleanup import clean_up

    # Given the module itself, torch.onnx.export would silently fix any axis that gives trouble.
    with _in_eval_mode(module):
        exported = export_without_assumptions(module, inputs, dynamic_shapes)
    with warnings.catch_warnings():
        # The exporter takes a name that two inputs share for a conflict with itself.
        warnings.filterwarnings("ignore", r"# The axis name: (\w+) will not be used.*: \1\.$")
        program = _translate(exported, dynamic_shapes)
    source = source_of(module)
    clean_up(program.model, source.get("input_names", []), source.get("output_names", []))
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


def _sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """What `convert` makes of TopK, and the exporter lacks. TopK is always stable."""
    from onnxscript import opset18

    axis = dim % len(x.shape)
    count = opset18.Shape(x, start=axis, end=axis + 1)
    return opset18.TopK(x, count, axis=axis, largest=int(descending))


def _translate(exported: Any, dynamic_shapes: Any) -> Any:
    try:
        return torch.onnx.export(
            exported,
            dynamic_shapes=dynamic_shapes,  # for the axes' names
            opset_version=_OPSET,
            custom_translation_table=onnx_translation_table() | {torch.ops.aten.sort.stable: _sort},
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
