"""`convert`: reads an ONNX model, translates it, runs the passes and assembles an FX module."""

import warnings

import torch
from onnx import ValueInfoProto
from torch import fx

from ._assemble import assemble_model
from ._graph.builder import Builder
from ._graph.values import Value, shape_of
from ._loops import simplify_loops
from ._passes import run_passes
from ._read.graphs import read_opsets
from ._read.loading import Model, load_model
from ._read.quantised import for_conversion
from ._read.signature import Axis, Constants, InputShapes, Port, Signature
from ._translate.inputs import declare_inputs
from ._translate.outputs import return_outputs
from ._translate.translator import Translator


def convert(
    model: Model,
    *,
    constants: Constants | None = None,
    input_shapes: InputShapes | None = None,
    trainable: bool = False,
) -> fx.GraphModule:
    """Convert an ONNX model to an FX module, in eval mode.

    Args:
        model: A path or a `ModelProto`, of opset 7 or later. It is not changed.
        constants: Fixed values for graph inputs, such as `{"sr": 16000}`.
        input_shapes: Shapes for graph inputs, such as `{"input": ("batch", 576)}`. An int fixes
            that size; a name or None leaves it free.
        trainable: Make the weights parameters. Otherwise they are buffers, and what can be
            computed from them is computed once, here.

    Returns:
        A module that takes the graph's inputs in order, less those in `constants`, and returns
        one tensor, or a tuple if the graph has several outputs. It refuses an input that differs
        from a fixed size.

    Raises:
        OSError: The file, or its external data, cannot be read.
        TypeError, ValueError: The model or an argument is invalid.
        NotImplementedError: The model needs an operator or element type that is not supported.
    """
    if not isinstance(trainable, bool):
        raise TypeError(f"trainable must be a bool, got {type(trainable).__name__}")
    proto = for_conversion(load_model(model), trainable)
    # The result must not depend on the caller's modes.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        signature = Signature.read(proto.graph, constants, input_shapes)
        b, translator = Builder(), Translator(read_opsets(proto), trainable)
        inputs = declare_inputs(b, proto.graph, signature)
        values = translator.translate_model(b, proto.graph, inputs)
        source = signature.to_json(list(map(_axes_of, values, proto.graph.output)))
        return_outputs(b, values)
        run_passes(b)
        module = assemble_model(b, translator.name_of, translator.is_stored, source)
        simplify_loops(module)
    if trainable and (quantised := translator.quantised_weights()):
        warnings.warn(
            f"the quantised weights {quantised!a} are not trained: only those of dynamically "
            "quantised layers become parameters",
            stacklevel=2,
        )
    return module


def _axes_of(value: Value, declared: ValueInfoProto) -> list[Axis] | None:
    """Files often declare wrong sizes for their outputs, so only the rank is taken from them."""
    shape = Port.read(declared).shape
    if (known := shape_of(value)) is not None:
        return [size if isinstance(size, int) else None for size in known]
    return [None] * len(shape) if shape else None
