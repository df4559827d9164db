"""Stacks of layers on packed weights. Files written by `torch.save` name these classes."""

from typing import Any, overload

import torch
from torch import Tensor, nn
from torch._jit_internal import _overload_method
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from onnxrnn import _shortcuts
from onnxrnn._packed import PackedLSTM, PackedRNN, pack
from onnxrnn.nn._calls import Calls, Flags, Results, check_types
from onnxrnn.nn._tools import as_leaf, is_symbolic

_WEIGHT_NAMES = ("weight_ih_", "weight_hh_", "weight_hr_", "bias_ih_", "bias_hh_")
_TORCH_LAYOUT = 2  # of the packed operators; one more for batch_first


def pack_stack(layer: Any, weights: torch.dtype) -> None:
    """Turns a layer of torch.nn or onnxrnn.nn into a packed one, in place."""
    is_lstm, directions = layer.mode == "LSTM", 1 + layer.bidirectional
    op = "nn_rnn" if layer.mode.startswith("RNN") else f"nn_{layer.mode.lower()}"
    absent = dict.fromkeys(["lengths", "h_0", *["c_0"] * is_lstm])
    keywords = {"nonlinearity": layer.mode[4:].lower()} if op == "nn_rnn" else {}
    form = layer.hidden_size, layer.proj_size or layer.hidden_size, directions, _TORCH_LAYOUT, True
    layers = nn.ModuleList().eval()
    for index in range(layer.num_layers):
        own = layer._all_weights[index * directions : (index + 1) * directions]
        tensors = {n.replace(f"_l{index}", ""): getattr(layer, n) for names in own for n in names}
        packed = pack(op, absent, tensors, weights, keywords)
        layers.append((PackedLSTM if is_lstm else PackedRNN)(packed, form))

    for name in layer._flat_weights_names:
        del layer._parameters[name]
    for name in ("_all_weights", "__overloads__", *(x for x in vars(layer) if "_flat_" in x)):
        vars(layer).pop(name, None)
    layer.__class__ = FrozenLSTM if is_lstm else FrozenRNN
    layer.packed_layers = layers


class FrozenStack(Calls):
    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith(_WEIGHT_NAMES):
            raise AttributeError(f"{name} cannot be set, as the layer's weights are packed")
        super().__setattr__(name, value)

    def flatten_parameters(self) -> None:
        """Models call this for cuDNN's sake."""

    def _run_layers(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        batch_first: bool,
        rows: Tensor | None,
        flags: Flags,
    ) -> Results:
        is_single = self.num_layers == 1
        if not torch.jit.is_scripting() and is_single:  # spares a frame the modules' look-ups
            only = vars(self)["_modules"]["packed_layers"]._modules["0"]
            form = (*only.form[:3], _TORCH_LAYOUT + bool(batch_first), True)
            return self._run_layer(x, lengths, h, c, only._buffers["packed"], form, flags)
        each_h = None if h is None else [h] if is_single else h.chunk(self.num_layers)
        each_c = None if c is None else [c] if is_single else c.chunk(self.num_layers)
        all_h: list[Tensor] = []
        all_c: list[Tensor] = []
        for index, layer in enumerate(self.packed_layers):
            hidden, output, directions, layout, _ = layer.form
            x, h_n, c_n = self._run_layer(
                x,
                lengths,
                None if each_h is None else each_h[index],
                None if each_c is None else each_c[index],
                layer.packed,
                (hidden, output, directions, layout + int(batch_first), True),
                flags,
            )
            all_h.append(h_n)
            if c_n is not None:
                all_c.append(c_n)
        return x, _joined(all_h), _joined(all_c) if len(all_c) > 0 else None

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        unpacked = tuple(prefix + name for name in _WEIGHT_NAMES)
        if any(key.startswith(unpacked) for key in state):
            raise RuntimeError(
                f"the state dict holds the weights of {prefix[:-1] or 'a layer'} as they are "
                "before packing. Load it into the original module, and freeze that again."
            )
        super()._load_from_state_dict(state, prefix, *others)


def _joined(states: list[Tensor]) -> Tensor:
    return states[0] if len(states) == 1 else torch.cat(states)


Form = tuple[int, int, int, int, bool]


class FrozenLSTM(FrozenStack):
    @overload  # type: ignore[misc]
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        pass

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        pass

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            check_types(self, input, hx, lengths, resets, mask)
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        if isinstance(input, PackedSequence):
            output, h_n, c_n = self._run_packed(input, h, c, lengths, (resets, mask))
        else:
            output, h_n, c_n = self._run_tensor(input, h, c, lengths, (resets, mask))
        assert c_n is not None
        return output, (h_n, c_n)

    def _run_layer(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        packed: Tensor,
        form: Form,
        flags: Flags,
    ) -> Results:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            return _shortcuts.packed_lstm(x, lengths, h, c, packed, *form, *flags)
        return torch.ops.onnxrnn._packed_lstm(x, lengths, h, c, packed, *form, *flags)


class FrozenRNN(FrozenStack):
    """A GRU too."""

    @overload  # type: ignore[misc]
    @_overload_method
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        pass

    @overload
    @_overload_method
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            check_types(self, input, hx, lengths, resets, mask)
        if isinstance(input, PackedSequence):
            return self._run_packed(input, hx, None, lengths, (resets, mask))[:2]
        else:
            return self._run_tensor(input, hx, None, lengths, (resets, mask))[:2]

    def _run_layer(
        self,
        x: Tensor,
        lengths: Tensor | None,
        h: Tensor | None,
        c: Tensor | None,
        packed: Tensor,
        form: Form,
        flags: Flags,
    ) -> Results:
        if not torch.jit.is_scripting() and not is_dynamo_compiling():
            return _shortcuts.packed_rnn(x, lengths, h, c, packed, *form, *flags) + (None,)  # noqa: RUF005
        y, h_n = torch.ops.onnxrnn._packed_rnn(x, lengths, h, c, packed, *form, *flags)
        return y, h_n, None
