"""Tidies what PyTorch's ONNX exporter has written.

onnxscript's whole optimiser is not used: it leaves large weights unfolded, and its rewrite rules
would be a risk for no gain, as runtimes optimise a graph when they load it.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from ...importers._node import OP_TYPES

# What the translations apply to weights. These are folded at any size.
_REARRANGEMENTS = ("Cast", "Concat", "Gather", "Reshape", "Slice", "Sub", "Transpose", "Unsqueeze")


def clean_up(model: ir.Model, input_names: list[str], output_names: list[str]) -> None:
    """Each list of names is used only if it is complete."""
    passes.InlinePass()(model)
    passes.NameFixPass()(model)  # a weight may have a name that the exporter also made up
    passes.RemoveUnusedNodesPass()(model)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, should_fold=_should_fold, output_size_limit=2**62
    )
    for tidy in (
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.OutputFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # it holds source paths
    ):
        tidy(model)
    _rename(model.graph.inputs, input_names)
    _rename(model.graph.outputs, output_names)
    passes.NameFixPass()(model)  # where names clash, inner values give way


def _should_fold(node: ir.Node) -> bool | None:
    """None leaves the choice to onnxscript, which folds small inputs only."""
    if node.op_type in OP_TYPES:
        return False  # its evaluator ignores clip, lengths and activations
    if node.op_type in _REARRANGEMENTS:
        return True
    shape = node.outputs[0].shape
    is_small = shape is not None and shape.is_static() and math.prod(shape.numpy()) <= 2**13
    return None if is_small else False


def _rename(values: Sequence[ir.Value], names: list[str]) -> None:
    if len(names) == len(values):
        for value, name in zip(values, names, strict=True):
            value.name = name
