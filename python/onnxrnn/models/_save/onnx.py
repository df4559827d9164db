"""`to_onnx`."""

import copy
import operator
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from ..._export import onnx_translation_table
from ..._export.graph import NoOnnxNodeError
from ..._process.files import draft_of, writable
from ..._process.quiet import ignoring_warnings
from ...nn._accelerate import accelerate
from ...nn._tools import Replacement
from .._copying import memo_for
from .._modes import in_eval_mode
from .._read.metadata import as_addendum
from .._read.outputs import read_names
from .._read.signature import source_of
from .arguments import read_arguments
from .kept_state import refuse_kept_state, run_a_copy
from .program import export_loosely, sizes_fixed_at_one, squeezed_free_sizes

_OPSET = 18  # the exporter's own, so that nothing is converted


def to_onnx(
    module: nn.Module,
    example_inputs: Sequence[Any],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Export a module, in eval mode, to an ONNX file of opset 18.

    Each call of a recurrent operator, and each layer of `onnxrnn.nn`, becomes one LSTM, GRU or RNN
    node that ONNX Runtime can run. The metadata of a converted model is kept, also in a wrapper.

    Args:
        module: The module. It is not changed.
        example_inputs: A tuple of arguments for the module.
        path: The file to write. If the export fails, it is left as it was. Weights that are too
            large for one file go to a second, whose name has `.data` added.
        dynamic_shapes: As in `torch.export.export`. An axis that is declared dynamic, but that the
            module fixes, is an error. By default, the free axes of a converted module stay free,
            with a warning for any that cannot, and all other sizes are the example's.
        input_names, output_names: A name for each tensor. A converted module keeps its own.

    Raises:
        NotImplementedError: A layer has no ONNX node, as `sru` has none.
        OSError: The file cannot be written.
        RuntimeError: PyTorch cannot export the module, or it keeps state between calls.
    """
    inputs, dynamic_shapes = read_arguments(module, example_inputs, dynamic_shapes)
    target, source = writable(path), source_of(module)
    given = [
        None if names is None else read_names(argument, names)
        for argument, names in (("input_names", input_names), ("output_names", output_names))
    ]

    # These need onnxscript, which is slow to import.
    from .onnx_axes import FreeAxes
    from .onnx_cleanup import clean_up, fix_at_one, name_ports

    def export(shapes: Any) -> Any:
        # Given the module itself, torch.onnx.export would silently fix any axis that gives trouble.
        example, _ = read_arguments(module, inputs, None)  # a failed export leaves marks on it
        exported = export_loosely(exportable, example, shapes)
        _refuse_torchs_projection(exported.graph)
        if dynamic_shapes is None and squeezed_free_sizes(exported):
            raise RuntimeError("a value's rank follows from a free size")
        ones = sizes_fixed_at_one(exported)
        # The exporter takes a name that two inputs share for a conflict with itself.
        with ignoring_warnings(r"# The axis name: (\w+) will not be used.*: \1\.$"):
            program = _translate(exported, dynamic_shapes)
        clean_up(program.model)
        fix_at_one(program.model, ones)
        return program

    with in_eval_mode(module):
        refuse_kept_state(module, inputs, buffers_carry=False)
        exportable = _with_own_layers(module, dynamic_shapes is not None)
        try:
            if dynamic_shapes is None:
                program = FreeAxes(module, inputs).export(export)
            else:
                program = export(dynamic_shapes)
        except Exception:
            run_a_copy(module, inputs)  # if the examples are at fault, the module says so best
            raise
    name_ports(program.model, given, [source.get("input_names"), source.get("output_names")])
    with draft_of(target) as draft:
        program.save(draft, external_data=False)
        with draft.open("ab") as file:
            file.write(_metadata_in(module))


def _with_own_layers(module: nn.Module, has_free_sizes: bool) -> nn.Module:
    """torch's layers fix the length of their results, and its exporter lacks their projection."""

    def torchs_layers(root: nn.Module) -> list[nn.Module]:
        layers = (x for x in root.modules() if isinstance(x, nn.RNNBase))
        wanted = (x for x in layers if has_free_sizes or x.proj_size)
        return [x for x in wanted if not isinstance(x, Replacement)]

    if not torchs_layers(module):
        return module
    try:
        result = copy.deepcopy(module, memo_for(module) | {id(x): x for x in module.parameters()})
    except Exception:  # torch's own layers may still do
        return module
    with ignoring_warnings(r"onnxrnn\.accelerate"):  # which the user did not call
        for layer in torchs_layers(result):
            accelerate(layer)
    return result


def _refuse_torchs_projection(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lstm.input):
        _, h, c = node.meta["val"]
        if h.size(-1) != c.size(-1):  # torch 2.11 gives both an axis too many
            raise NotImplementedError(
                "module calls torch's own LSTM with a proj_size, for which torch writes an invalid "
                "node: use onnxrnn.nn.LSTM, or a layer that onnxrnn.accelerate takes"
            )


def _metadata_in(module: nn.Module) -> bytes:
    found = {source_of(each).get("metadata", "") for each in module.modules()} - {""}
    if len(found) > 1:
        warnings.warn(
            "onnxrnn.to_onnx: the module holds models whose metadata differ, so the file has none",
            stacklevel=3,
        )
    return as_addendum(found.pop()) if len(found) == 1 else b""


def _sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """What `convert` makes of TopK, and the exporter lacks. TopK is always stable."""
    from onnxscript import opset18

    axis = dim % len(x.shape)
    count = opset18.Shape(x, start=axis, end=axis + 1)
    return opset18.TopK(x, count, axis=axis, largest=int(descending))


def _floor_divide(a: Any, b: Any) -> Any:
    """Of sizes. The exporter's own is ONNX's Div, which rounds toward zero."""
    from onnxscript import opset18

    return opset18.Div(opset18.Sub(a, opset18.Mod(a, b)), b)


@torch.no_grad()  # or it would also trace a scan's backward pass
def _translate(exported: Any, dynamic_shapes: Any) -> Any:
    mended: dict[Any, Any] = {torch.ops.aten.sort.stable: _sort, operator.floordiv: _floor_divide}
    try:
        return torch.onnx.export(
            exported,
            dynamic_shapes=dynamic_shapes,  # for the axes' names
            opset_version=_OPSET,
            custom_translation_table=onnx_translation_table() | mended,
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
