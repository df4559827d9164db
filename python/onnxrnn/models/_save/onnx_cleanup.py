"""Tidies what PyTorch's ONNX exporter has written.

onnxscript's whole optimiser is not used: it leaves large weights unfolded, and its rewrite rules
would be a risk for no gain, as runtimes optimise a graph when they load it.
"""

import math
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from ...importers._node import OP_TYPES

# What the translations apply to weights. These are folded at any size.
_REARRANGEMENTS = ("Cast", "Concat", "Gather", "Reshape", "Slice", "Sub", "Transpose", "Unsqueeze")


def clean_up(model: ir.Model) -> None:
    passes.InlinePass()(model)
    passes.NameFixPass()(model)  # a weight may have a name that the exporter also made up
    passes.RemoveUnusedNodesPass()(model)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, should_fold=_should_fold, output_size_limit=2**62
    )
    for node in model.graph.all_nodes():
        if node.op_type == "Scan":
            _read_constant_states_directly(node)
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


def fix_at_one(model: ir.Model, symbols: set[str]) -> None:
    for port in (*model.graph.inputs, *model.graph.outputs):
        if port.shape is not None:
            port.shape = ir.Shape([1 if str(n) in symbols else n for n in port.shape])


def name_ports(model: ir.Model, given: list[list[str] | None], own: list[list[str] | None]) -> None:
    """Each holds the inputs' names, then the outputs'. The module's own count if they fit."""
    sides = {"input": model.graph.inputs, "output": model.graph.outputs}
    for (side, ports), names, inherited in zip(sides.items(), given, own, strict=True):
        if names is not None and len(names) != len(ports):
            raise ValueError(
                f"{side}_names must have a name for each of the {len(ports)} {side} tensors, "
                f"got {len(names)}"
            )
        if len(chosen := names or inherited or ()) == len(ports):
            for port, name in zip(ports, chosen, strict=True):
                port.name = name
    shared = {x.name for x in model.graph.inputs} & {x.name for x in model.graph.outputs}
    if shared and any(given):
        raise ValueError(
            f"input_names and output_names must name each port apart, got "
            f"{sorted(map(str, shared))!a} for both an input and an output"
        )
    passes.NameFixPass()(model)  # where names clash, inner values give way


def _read_constant_states_directly(scan: Any) -> None:
    """A runtime can then pack a one-step node's weights once, and need not copy them each step."""
    body = scan.attributes["body"].as_graph()
    count = len(scan.inputs) - scan.attributes["num_scan_inputs"].as_int()
    for index in reversed(range(count)):
        state, result = body.inputs[index], body.outputs[index]
        copy = result.producer()
        is_constant = copy is not None and copy.op_type == "Identity" and copy.inputs[0] is state
        is_last = index == len(scan.outputs) - 2 and not scan.outputs[index].uses()
        if not (is_constant and is_last) or scan.outputs[index].is_graph_output():
            return
        del body.outputs[index]
        state.replace_all_uses_with(scan.inputs[index])
        del body.inputs[index]
        for place in range(index, len(scan.inputs) - 1):
            scan.replace_input_with(place, scan.inputs[place + 1])
        scan.resize_inputs(len(scan.inputs) - 1)
        scan.outputs[-1].replace_all_uses_with(scan.outputs[index], replace_graph_outputs=True)
        scan.outputs[index].type, scan.outputs[index].shape = (
            scan.outputs[-1].type,
            scan.outputs[-1].shape,
        )
        scan.resize_outputs(len(scan.outputs) - 1)


def _should_fold(node: ir.Node) -> bool | None:
    """None leaves the choice to onnxscript, which folds small inputs only."""
    if node.op_type in OP_TYPES:
        return False  # its evaluator ignores clip, lengths and activations
    if node.op_type in _REARRANGEMENTS:
        return True
    shape = node.outputs[0].shape
    is_small = shape is not None and shape.is_static() and math.prod(shape.numpy()) <= 2**13
    return None if is_small else False
