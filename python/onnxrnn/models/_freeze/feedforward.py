"""Reads a convolution or a linear call in a graph, with the neighbours that it can absorb."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._packed import PackedFeedforward
from ..._packed.feedforward import Feedforward, is_plain
from .._runtime import batch_norm
from .._runtime.short_convolutions import as_product
from .constants import Constants, Varies

_FLOAT16_ERROR = 2**-11
_PLAIN = ("weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = ("weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
LAYERS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys([torch.conv1d, torch.conv2d, F.linear, torch.matmul], _PLAIN),
    **dict.fromkeys([torch.conv_transpose1d, torch.conv_transpose2d], _TRANSPOSED),
    as_product: ("weight", "bias", "stride", "padding", "width", "frames"),
}
_STATISTICS = ("running_mean", "running_var", "weight", "bias")
_NORMS: dict[Any, tuple[str, ...]] = {
    batch_norm: (*_STATISTICS, "eps"),
    F.batch_norm: (*_STATISTICS, "training", "momentum", "eps"),  # in modules that 0.2.0 saved
}
_ACTIVATIONS: dict[Any, str] = {
    torch.sigmoid: "sigmoid",
    torch.tanh: "tanh",
    F.hardswish: "hardswish",
    F.silu: "silu",
}


class Match:
    """A layer that takes `source` to the value of `last`.

    A converted graph's convolutions have a batch axis, and nothing in it is written in place. Only
    there do layers absorb their neighbours.
    """

    def __init__(self, node: fx.Node, layer: Feedforward, constants: Constants) -> None:
        self.layer, self._constants = layer, constants
        self.source: Any = node.args[0]
        self.last = node
        self.size_readers: list[fx.Node] = []
        self.steps: list[tuple[Any, ...]] = []  # the layer's methods that absorbed neighbours
        self._unscaled, self._bias = layer.weight, layer.bias

    @classmethod
    def read(cls, node: Any, constants: Constants, is_converted: bool) -> "Match | None":
        names = LAYERS[node.target]
        given = dict(zip(names, node.args[1:], strict=False)) | node.kwargs
        if len(node.args) < 2 or given.keys() - names or not constants.follows_inputs(node):
            return None
        try:
            given = dict(fx.map_arg(given, constants.__getitem__))
        except Varies:
            return None
        if node.target in (F.linear, torch.matmul) and given["weight"].dim() != 2:
            return None
        if node.target is torch.matmul:
            given["weight"] = given["weight"].t()
        if node.target is as_product:
            given["weight"] = given["weight"].unflatten(1, (-1, given.pop("width")))
            given["at_any_size"] = True  # version 0.2.0 packed it, so its state dicts hold it so
            del given["frames"]
        if names is _TRANSPOSED:
            given.setdefault("output_padding", 0)
        if is_converted and given.get("bias") is not None:
            given["bias"] = given["bias"].squeeze(0) if given["bias"].dim() == 2 else given["bias"]
        if (layer := Feedforward.read(**given)) is None:
            return None
        match = cls(node, layer, constants)
        if is_converted:
            match._absorb_padding()
            while match._absorb(match._affine):
                pass
            match._absorb(match._activation)
        return match

    def pack(self, storage: torch.dtype, channels_last: bool) -> PackedFeedforward | None:
        """A small scale can push weights below float16's range. They then stay float32."""
        is_at_risk = storage == torch.float16 and self.layer.weight is not self._unscaled
        if is_at_risk:
            allowed = (2 * _loss_in_float16(self._unscaled)).clamp(min=_FLOAT16_ERROR)
            loss = _loss_in_float16(self.layer.weight)
            storage = torch.float32 if ((loss > allowed) & loss.isfinite()).any() else storage
        packed = self.layer.pack(storage, channels_last)
        if packed and is_at_risk:
            packed.may_be_widened = True
        return packed

    def as_linear(self) -> Feedforward:
        """As version 0.2.0 saw a short convolution."""
        return Feedforward(self._unscaled.flatten(1), self._bias)

    def _absorb_padding(self) -> None:
        pad, layer = self.source, self.layer
        if pad.target is not torch.constant_pad_nd or layer.transposed or pad.args[2] != 0:
            return
        sizes = [*pad.args[1], *[0] * (2 * layer.rank - len(pad.args[1]))]
        if len(sizes) == 2 * layer.rank and all(type(n) is int and n >= 0 for n in sizes):
            layer.before = [*map(operator.add, layer.before, sizes[-2::-2])]
            layer.after = [*map(operator.add, layer.after, sizes[::-2])]
            self.source = pad.args[0]
            self._absorb_padding()

    def _absorb(self, rule: Any) -> bool:
        """`rule` gets the nodes that read the elements, and returns the last that it has taken."""
        sizes = [user for user in self.last.users if user.target in ("size", "dim")]
        users = [user for user in self.last.users if user not in sizes]
        try:
            last = rule(*users) if 1 <= len(users) <= 2 else None
        except Varies:
            return False
        if last is not None:
            self.last = last
            self.size_readers += sizes
        return last is not None

    def _others(self, user: fx.Node) -> list[Any]:
        """The values of the arguments that follow the layer's result. Raises Varies."""
        arguments = [*user.args, *user.kwargs.values()]
        if user.target in (torch.add, torch.mul) and arguments[1] is self.last:
            arguments[:2] = arguments[1::-1]
        if user.op != "call_function" or arguments[0] is not self.last:
            raise Varies
        return list(fx.map_arg(arguments[1:], self._constants.__getitem__))

    def _by_channel(self, value: Any) -> Tensor | None:
        """A number, or a tensor that broadcasts along the channels alone, as a vector."""
        if type(value) in (int, float):
            value = self.layer.bias.new_tensor(value)
        if not is_plain(value) or value.dim() > self.layer.rank + 1 + (self.layer.rank > 0):
            return None
        channels = value.shape[-1 - self.layer.rank] if value.dim() > self.layer.rank else 1
        fits = value.numel() == channels and channels in (1, len(self.layer.bias))
        return value.flatten() if fits else None

    def _take(self, method: str, user: fx.Node, *operands: Any) -> None:
        """Has the layer absorb `user`, and notes how, with members by their keys."""
        getattr(self.layer, method)(*operands)
        members = (x for x in user.all_input_nodes if self._constants.key_of(x))
        keys = {self._constants[x].data_ptr(): self._constants.key_of(x) for x in members}
        named = (keys.get(x.data_ptr(), x) if isinstance(x, Tensor) else x for x in operands)
        self.steps.append((method, *named))

    def _affine(self, user: fx.Node, second: fx.Node | None = None) -> fx.Node | None:
        if second or user.target not in (torch.add, torch.mul, *_NORMS):
            return None
        if user.target in _NORMS:
            return self._norm(user)
        others = self._others(user)
        if len(others) != 1 or (operand := self._by_channel(others[0])) is None:
            return None
        if user.target is torch.mul and not operand.isfinite().all():
            return None
        self._take("add" if user.target is torch.add else "multiply", user, operand)
        return user

    def _norm(self, user: fx.Node) -> fx.Node | None:
        keys = [*_NORMS[user.target][: len(user.args) - 1], *user.kwargs]
        norm = dict(zip(keys, self._others(user), strict=True))
        tensors, epsilon = [norm.get(name) for name in _STATISTICS], norm.get("eps", 1e-5)
        if self.layer.rank == 0 or norm.get("training") or not all(map(is_plain, tensors)):
            return None
        if not (norm["weight"] / (norm["running_var"] + epsilon).sqrt()).isfinite().all():
            return None
        self._take("normalise", user, epsilon, *tensors)
        return user

    def _activation(self, user: Any, second: Any = None) -> fx.Node | None:
        layer, target = self.layer, user.target
        if second:
            gate = user if target is torch.sigmoid else second
            if not (product := _gating(self.last, gate)) or product not in (user, second):
                return None
            layer.activation = "silu"
            return product
        if target is torch.split:
            return self._gated_halves(user)
        if target in _ACTIVATIONS:
            layer.activation = _ACTIVATIONS[target]
        elif target in (F.relu, torch.relu):
            layer.activation, layer.bounds = "clip", (0, math.inf)
        elif target is F.elu:
            layer.activation, layer.bounds = "elu", (_alpha_of(user, "alpha", 1.0), 0)
        elif target is F.leaky_relu:
            layer.activation = "leaky"
            layer.slopes = layer.bias.new_tensor([_alpha_of(user, "negative_slope", 0.01)])
        elif target is torch.prelu:
            (slopes,) = self._others(user)
            if not is_plain(slopes) or (layer.rank == 0 and slopes.numel() > 1):
                return None
            self._take("leak", user, slopes)
        elif target is torch.clamp and len(user.args) == 3:
            low, high = self._others(user)
            bounds = -math.inf if low is None else low, math.inf if high is None else high
            if not all(type(each) in (int, float) and not math.isnan(each) for each in bounds):
                return None
            layer.activation, layer.bounds = "clip", bounds
        else:
            return None
        return user

    def _gated_halves(self, split: Any) -> fx.Node | None:
        layer, halves = self.layer, {user.args[1]: user for user in split.users}
        sizes, axis = self._others(split)
        is_even = list(sizes) == [len(layer.bias) / 2] * 2 and layer.groups == 1
        on_channels = axis == -1 - layer.rank or (axis == 1 and layer.rank > 0)
        is_read_once = len(split.users) == len(halves) == 2 and len(self.last.users) == 1
        if not (is_even and on_channels and is_read_once) or self.size_readers:
            return None
        if any(len(half.users) != 1 for half in halves.values()):
            return None
        if product := _gating(halves[0], next(iter(halves[1].users))):
            layer.activation = "glu"
        return product


def _loss_in_float16(weight: Tensor) -> Tensor:
    """For each output, as a share of its weights' norm."""
    rows = weight.flatten(1).double()
    return (rows.half() - rows).norm(dim=1) / rows.norm(dim=1)


def _alpha_of(node: Any, name: str, default: float) -> float:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get(name, default)


def _gating(value: fx.Node, gate: fx.Node) -> fx.Node | None:
    """The product of `value` and a sigmoid, if nothing else reads the latter."""
    if gate.target is not torch.sigmoid or len(gate.users) != 1:
        return None
    (product,) = gate.users
    return product if product.target is torch.mul and {*product.args} == {value, gate} else None
