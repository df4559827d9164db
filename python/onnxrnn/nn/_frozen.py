"""Stacks of layers on packed weights. Files written by `torch.save` name these classes."""

from typing import Any

import torch
from torch import Tensor, nn

from onnxrnn._operators import shortcuts
from onnxrnn._packed import PackedLSTM, PackedRNN, pack_torch_layer
from onnxrnn._torch.modules import forget_weights, weight_names
from onnxrnn._torch.scripting import is_scripting
from onnxrnn.nn._calls import Flags, Results
from onnxrnn.nn._forward import Forward, OneState, TwoStates

Form = tuple[int, int, int, int, bool]  # what a packed operator takes after the bytes

_WEIGHT_NAMES = ("weight_ih_", "weight_hh_", "weight_hr_", "bias_ih_", "bias_hh_")
_TORCH_LAYOUT = 2  # of the packed operators; one more for batch_first


def pack_stack(layer: Any, weights: torch.dtype) -> None:
    """Turns a layer of torch.nn or onnxrnn.nn into a packed one, in place."""
    is_lstm, directions = layer.mode == "LSTM", 1 + layer.bidirectional
    form = layer.hidden_size, layer.proj_size or layer.hidden_size, directions, _TORCH_LAYOUT, True
    layers = nn.ModuleList().eval()
    for index in range(layer.num_layers):
        own = weight_names(layer)[index * directions : (index + 1) * directions]
        tensors = {n.replace(f"_l{index}", ""): getattr(layer, n) for names in own for n in names}
        packed = pack_torch_layer(layer.mode, tensors, weights)
        layers.append((PackedLSTM if is_lstm else PackedRNN)(packed, form))

    forget_weights(layer)
    layer.__class__ = FrozenLSTM if is_lstm else FrozenRNN
    layer.packed_layers = layers


def _held_by(stack: Any, layer: int) -> tuple[Tensor, Form]:
    holder = stack._modules["packed_layers"]._modules[str(layer)]
    return holder._buffers["packed"], holder.form


class FrozenStack(Forward):
    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_WEIGHT_NAMES):
            raise AttributeError(f"{name} cannot be set, as the layer's weights are packed")
        super().__setattr__(name, value)

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake."""

    def _packed_layer(self, layer: int, batch_first: bool) -> tuple[Tensor, Form]:
        if is_scripting():  # which cannot index a list of modules
            packed, form = [(each.packed, each.form) for each in self.packed_layers][layer]
        else:
            packed, form = _held_by(self, layer)
        return packed, (form[0], form[1], form[2], form[3] + (1 if batch_first else 0), True)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        unpacked = tuple(prefix + name for name in _WEIGHT_NAMES)
        if any(key.startswith(unpacked) for key in state):
            raise RuntimeError(
                f"the state dict holds the weights of {prefix[:-1] or 'a layer'} as they are "
                "before packing. Load it into the original module, and freeze that again."
            )
        super()._load_from_state_dict(state, prefix, *others)


class FrozenLSTM(TwoStates, FrozenStack):
    def _run_layer(
        self,
        layer: int,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        packed, form = self._packed_layer(layer, batch_first)
        return shortcuts.packed_lstm(x, lengths, h, c, packed, *form, *flags)


class FrozenRNN(OneState, FrozenStack):
    """A GRU too."""

    def _run_layer(
        self,
        layer: int,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        flags: Flags,
    ) -> Results:
        packed, form = self._packed_layer(layer, batch_first)
        y, h_n = shortcuts.packed_rnn(x, lengths, h, c, packed, *form, *flags)
        return y, h_n, None
