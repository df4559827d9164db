"""`convert`: reads an ONNX model, translates it, runs the passes and assembles an FX module."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from onnx import ModelProto, ValueInfoProto
from torch import fx

from ._assemble import assemble_model
from ._freeze.stand_ins import pack_stand_ins
from ._graph.builder import Builder
from ._graph.values import Value, shape_of
from ._loops import simplify_loops
from ._passes import run_passes
from ._read.graphs import read_opsets
from ._read.loading import Model, load_model
from ._read.metadata import read_metadata
from ._read.outputs import read_names, with_outputs
from ._read.quantised import for_conversion
from ._read.signature import Axis, Constants, InputShapes, Port, Signature
from ._read.stored import fingerprint
from ._translate.gradients import mend_batch_norms
from ._translate.inputs import declare_inputs
from ._translate.outputs import return_outputs
from ._translate.translator import Translator
from ._translate.unread import newer_opsets


def convert(
    model: Model,
    *,
    constants: Constants | None = None,
    input_shapes: InputShapes | None = None,
    trainable: bool | Sequence[str] = False,
    outputs: Sequence[str] | None = None,
) -> fx.GraphModule:
    """Convert an ONNX model to an FX module, in eval mode.

    Args:
        model: A path or a `ModelProto`, of opset 7 or later. It is not changed.
        constants: Fixed values for graph inputs, such as `{"sr": 16000}`.
        input_shapes: Shapes for graph inputs, such as `{"input": ("batch", 576)}`. An int fixes
            that size; a name or None leaves it free.
        trainable: Make the weights parameters: all, or those whose ONNX names match a list of glob
            patterns. The rest are buffers, and what follows from them is computed once, here.
        outputs: The ONNX names of values to return in place of the graph's outputs. What they do
            not need is left out.

    Returns:
        A module that takes the graph's inputs in order, less those in `constants`, and returns
        one tensor, or a tuple if the graph has several outputs. It refuses an input that differs
        from a fixed size.

    Raises:
        OSError: The file, or its external data, cannot be read.
        TypeError, ValueError: The model or an argument is invalid.
        NotImplementedError: The model needs an operator or element type that is not supported.

    Warns:
        UserWarning: An attribute is ignored, an opset is newer than those checked, or a weight
            that `trainable` chooses cannot train.
    """
    if not isinstance(trainable, bool | list | tuple):
        raise TypeError(
            f"trainable must be a bool or a list of patterns, got {type(trainable).__name__}"
        )
    if not isinstance(trainable, bool) and not (trainable := read_names("trainable", trainable)):
        raise ValueError("trainable must hold at least one pattern, got none")
    conversion = Conversion(load_model(model), constants, input_shapes, trainable, outputs)
    module = conversion.module
    trained = conversion.names_of_parameters().values()
    for pattern in () if isinstance(trainable, bool) else trainable:
        if not any(_matches(name, pattern) for name in trained):
            raise ValueError(
                f"trainable has the pattern {pattern!a}, expected one that matches the ONNX name "
                "of a weight that can be trained; `onnxrnn inspect --weights` lists them"
            )
    with _plain_modes():
        simplify_loops(module)
        pack_stand_ins(module)
    for doubt in conversion.doubts():
        warnings.warn(doubt, stacklevel=2)
    return module


class Conversion:
    """All steps up to the assembly. The later ones change no member of a trainable module."""

    def __init__(
        self,
        model: ModelProto,
        constants: Constants | None,
        input_shapes: InputShapes | None,
        trainable: bool | Sequence[str],
        outputs: Sequence[str] | None,
    ) -> None:
        patterns = ["*"] * trainable if isinstance(trainable, bool) else trainable

        def trains(name: str) -> bool:
            return any(_matches(name, pattern) for pattern in patterns)

        proto = model if outputs is None else with_outputs(model, outputs)
        proto = for_conversion(proto, bool(trainable))
        self._output_names = [info.name for info in proto.graph.output]
        b = Builder()
        self.translator = translator = Translator(read_opsets(proto), trains if trainable else None)
        with _plain_modes():
            signature = Signature.read(proto.graph, constants, input_shapes)
            inputs = declare_inputs(b, proto.graph, signature)
            values = translator.translate_model(b, proto.graph, inputs)
            source = signature.to_json(
                list(map(_axes_of, values, proto.graph.output)),
                declared_output_shapes=[Port.read(info).shape for info in proto.graph.output],
                outputs=outputs,
                trainable=trainable,
                fingerprint=fingerprint(model) if trainable else None,
                metadata=read_metadata(model),
            )
            return_outputs(b, values)
            run_passes(b)
            mend_batch_norms(b)
            self.module, self.origins = assemble_model(
                b, translator.name_of, translator.is_stored, source
            )

    def names_of_parameters(self) -> dict[str, str]:
        """Each one's ONNX name, by its key."""
        keys = (key for key, _ in self.module.named_parameters())
        return {key: self.translator.name_of(self.origins[key]) for key in keys}

    def doubts(self) -> Iterator[str]:
        """A warning for each way in which the module may not be what the caller expects."""
        translator = self.translator
        yield from newer_opsets(translator.opsets)
        for (_, attribute), node in translator.unread.items():
            yield (
                f"{node}: the attribute {attribute!a} is ignored, so the result may be wrong; "
                "compare it with onnxrnn.verify"
            )
        if quantised := translator.quantised_weights():
            yield (
                f"the quantised weights {quantised!a} are not trained: only those of dynamically "
                "quantised layers become parameters"
            )
        reached = translator.gradient_paths.reached_from(self._output_names)
        if idle := [name for name in self.names_of_parameters().values() if name not in reached]:
            yield (
                f"the weights {idle!a} get no gradient and will not train: they reach the outputs "
                "only through steps without a slope, such as rounding, comparing or sampling. "
                "Return an earlier value with outputs=, or leave them out of trainable="
            )


@contextmanager
def _plain_modes() -> Iterator[None]:
    """The result must not depend on the caller's modes."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(str(name), pattern)  # a name may hold brackets


def _axes_of(value: Value, declared: ValueInfoProto) -> list[Axis] | None:
    """Files often declare wrong sizes for their outputs, so only the rank is taken from them."""
    shape = Port.read(declared).shape
    if (known := shape_of(value)) is not None:
        return [size if isinstance(size, int) else None for size in known]
    return [None] * len(shape) if shape else None
