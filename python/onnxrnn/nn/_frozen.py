"""Stacks of layers on packed weights. Files written by `torch.save` name these classes."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onnxrnn._operators import shortcuts
from onnxrnn._packed import PackedLSTM, PackedRNN, pack_torch_layer, storage_type_of
from onnxrnn._torch.modules import forget_lists_of_weights, weight_names, weights_in_use
from onnxrnn._torch.scripting import is_scripting
from onnxrnn.nn._calls import Flags, Results
from onnxrnn.nn._forward import Forward, OneState, TwoStates
from onnxrnn.nn._sealed import Sealed, seal

Form = tuple[int, int, int, int, bool]  # what a packed operator takes after the bytes

_TORCH_LAYOUT = 2  # of the packed operators; one more for batch_first


def pack_stack(layer: Any, storage: torch.dtype, is_part: bool) -> None:
    """Turns a layer of torch.nn or onnxrnn.nn into a packed one, in place."""
    is_lstm, directions = layer.mode == "LSTM", 1 + layer.bidirectional
    form = layer.hidden_size, layer.proj_size or layer.hidden_size, directions, _TORCH_LAYOUT, True
    weights = dict(zip(chain(*weight_names(layer)), weights_in_use(layer), strict=True))
    holder = PackedLSTM if is_lstm else PackedRNN
    holders = [holder(packed, form) for packed in _packed_layers(layer, weights, storage)]
    layer.packed_layers = nn.ModuleList(holders).eval()
    forget_lists_of_weights(layer)
    seal(layer, FrozenLSTM if is_lstm else FrozenRNN, list(weights), is_part)


def _packed_layers(stack: Any, weights: dict[str, Tensor], storage: Any) -> Iterator[Tensor]:
    for index in range(stack.num_layers):
        own = {
            name.replace(f"_l{index}", ""): weight
            for name, weight in weights.items()
            if name.removesuffix("_reverse").endswith(f"_l{index}")
        }
        yield pack_torch_layer(stack.mode, own, storage)


def _held_by(stack: Any, layer: int) -> tuple[Tensor, Form]:
    holder = stack._modules["packed_layers"]._modules[str(layer)]
    return holder._buffers["packed"], holder.form


class FrozenStack(Sealed, Forward):
    _SETTINGS = ("mode", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size")

    # torch.nn's layers, and our plain ones, look after lists of weights in these.
    _apply = nn.Module._apply
    __getstate__ = nn.Module.__getstate__
    __setstate__ = nn.Module.__setstate__
    __prepare_scriptable__ = Forward.__prepare_scriptable__
    _handed_over = Forward._handed_over

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake."""

    def _packed_layer(self, layer: int, batch_first: bool) -> tuple[Tensor, Form]:
        if is_scripting():  # which cannot index a list of modules
            packed, form = [(each.packed, each.form) for each in self.packed_layers][layer]
        else:
            packed, form = _held_by(self, layer)
        return packed, (form[0], form[1], form[2], form[3] + (1 if batch_first else 0), True)

    def _packed_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        layers = _packed_layers(self, weights, storage_type_of(_held_by(self, 0)[0]))
        return {f"packed_layers.{index}.packed": packed for index, packed in enumerate(layers)}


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
