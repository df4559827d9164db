"""Decides which of a model's constants are weights to train."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import NodeProto
from torch import Tensor, fx, nn

from .._graph.builder import Builder
from .._graph.values import Sizes, Value, initial_of

# Inputs that hold statistics or settings, whatever their size.
_NEVER_TRAINED = {
    "BatchNormalization": (3, 4),
    "CastLike": (1,),
    "Clip": (1, 2),
    "DequantizeLinear": (1, 2),
    "OneHot": (1, 2),
    "Pow": (1,),
    "QuantisedWeights": (1, 2),
    "QuantizeLinear": (1, 2),
    "Resize": (1, 2),
    "STFT": (2,),
    "Upsample": (1,),
}
# Inputs where exporters store zeros for a layer that was given no initial state.
_DEFAULT_STATES = {"Expand": (0,), "Tile": (0,), "GRU": (5,), "LSTM": (5, 6), "RNN": (5,)}
_SIZE_ARITHMETIC = frozenset({"Add", "Concat", "Div", "Max", "Min", "Mul", "Sub", "Where"})
# Layers whose constant inputs are weights even if they have one element.
_LAYERS = frozenset(
    """BatchNormalization Conv ConvTranspose FusedConv FusedGemm FusedMatMul Gemm
    GroupNormalization GRU InstanceNormalization LayerNormalization LSTM MatMul PRelu
    RMSNormalization RNN""".split()  # noqa: SIM905
)


class Weights:
    """Gives each stored weight one parameter, however many nodes and subgraphs use it."""

    def __init__(self, is_chosen: Callable[[Tensor], bool]) -> None:
        self._is_chosen = is_chosen
        self._stored: dict[int, Tensor] = {}
        self._parameters: dict[int, nn.Parameter] = {}
        self._origins: dict[int, Tensor] = {}
        self._dequantised: dict[int, list[Tensor]] = {}
        self._integers: dict[int, Tensor] = {}

    def note_stored(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.dim() > 0 and bool(tensor.isfinite().all()):
            self._stored[id(tensor)] = tensor

    def dequantised(self, integers: Any, floats: Tensor) -> Tensor:
        """The same tensor for each use of a weight."""
        known = self._dequantised.setdefault(id(integers), [])
        known.append(floats)
        return next((each for each in known if torch.equal(each, floats)), floats)

    def integers(self) -> list[Tensor]:
        return list(filter(self._is_chosen, self._integers.values()))

    def origin(self, parameter: Tensor) -> Tensor:
        return self._origins[id(parameter)]

    def inputs_for(self, b: Builder, node: NodeProto, inputs: list[Value | None]) -> list:
        """The node's inputs, with parameters in place of the constants that it uses as weights."""
        if node.op_type == "Identity":
            return inputs
        if node.op_type != "QuantisedWeights":
            tables = (x for x in inputs if isinstance(x, Tensor) and x.dim() > 1)
            self._integers.update(
                (id(x), x) for x in tables if x.dtype in (torch.int8, torch.uint8)
            )
        is_layer = node.op_type in _LAYERS or (
            node.op_type == "Add" and any(map(_is_matrix_product, inputs))
        )
        frozen = [*_NEVER_TRAINED.get(node.op_type, ())]
        frozen += (i for i in range(len(inputs)) if _is_no_weight(node, inputs, i))
        return [
            _frozen(value) if position in frozen else self.trained(b, value, is_layer)
            for position, value in enumerate(inputs)
        ]

    def trained(
        self, b: Builder, value: Value | None, even_if_single: bool = False
    ) -> Value | None:
        tensor = self._stored.get(id(value))
        if tensor is None or tensor.numel() < (1 if even_if_single else 2):
            return value
        if id(tensor) not in self._parameters:
            if not self._is_chosen(tensor):
                return value
            self._parameters[id(tensor)] = nn.Parameter(tensor.clone())
            self._origins[id(self._parameters[id(tensor)])] = tensor
        return b.localize(self._parameters[id(tensor)])


def _is_no_weight(node: NodeProto, inputs: list[Value | None], position: int) -> bool:
    value = inputs[position]
    if not isinstance(value, Tensor):
        return False
    if position in _DEFAULT_STATES.get(node.op_type, ()):
        return not value.any()
    computes_sizes = any(isinstance(each, Sizes) for each in inputs) and value.dim() <= 1
    return computes_sizes and node.op_type in _SIZE_ARITHMETIC


def _frozen(value: Value | None) -> Value | None:
    initial = initial_of(value)
    return value if initial is None else initial


def _is_matrix_product(value: Value | None) -> bool:
    return isinstance(value, fx.Node) and value.target is torch.matmul
