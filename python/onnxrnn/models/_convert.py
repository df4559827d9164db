"""`convert`: from an ONNX model to an FX module."""

import torch
from onnx import ModelProto, TypeProto
from torch import fx

from . import _runtime
from ._builder import Builder
from ._finishing import finish_model
from ._loading import Model, load_model, read_opsets
from ._names import Namespace
from ._signature import Constants, InputShapes, Port, Signature
from ._translator import Translator
from ._values import OTHER_TYPE, Value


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
    proto = load_model(model)
    # The result must not depend on the caller's modes.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        return _build(proto, Signature.read(proto.graph, constants, input_shapes), trainable)


def _build(model: ModelProto, signature: Signature, trainable: bool) -> fx.GraphModule:
    b = Builder()
    names = Namespace(for_arguments=True)
    identifiers = [names.claim(port.name) for port in signature.inputs]
    arguments = [b.graph.create_node("placeholder", name, name=name) for name in identifiers]
    types = {info.name: info.type for info in model.graph.input}
    inputs: dict[str, Value] = dict(signature.constants)
    for port, argument in zip(signature.inputs, arguments, strict=True):
        inputs[port.name] = _checked(b, port, types[port.name], argument)

    translator = Translator(read_opsets(model), trainable)
    outputs = translator.translate(b, model.graph, inputs)
    return finish_model(b, outputs, translator.name_of, signature.to_json())


def _checked(b: Builder, port: Port, declared: TypeProto, argument: fx.Node) -> fx.Node:
    if declared.HasField("sequence_type"):
        argument.meta[OTHER_TYPE] = declared
        return argument
    if port.dtype is None:
        raise NotImplementedError(f"input {port.name!a} must be a numeric tensor or a sequence")
    if port.shape is None:
        return b.typed(argument, port.dtype, None)
    sizes = [axis if isinstance(axis, int) else None for axis in port.shape]
    pattern = [-1 if size is None else size for size in sizes]
    checked = b.emit(_runtime.check_input, argument, argument.target, pattern)
    return b.typed(checked, port.dtype, sizes)
