"""Layers on packed weights. Files written by `torch.save` name these classes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onnxrnn._operators import functional, shortcuts
from onnxrnn._operators.calls import INPUTS
from onnxrnn._torch.modules import renew_uncounted_integers
from onnxrnn._torch.scripting import is_scripting

STORAGE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_DESCRIPTION = slice(12, 120)  # the header's bytes that say which layer this is
_STORAGE_BYTE = 13


def prepack(
    op: str,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    P: Tensor | None = None,
    *,
    weights: torch.dtype = torch.float32,
    **attributes: Any,
) -> nn.Module:
    """Pack a layer's weights once, for inference on the CPU.

    Args:
        op: "lstm", "gru" or "rnn".
        W, R, B, P: That function's weights, in float32. They are copied.
        weights: How W and R are stored: float32, float16, bfloat16 or int8. Inputs, states and
            results are float32 in any case.
        attributes: That function's attributes, such as `direction` or `layout`.

    Returns:
        A module whose `forward(X, sequence_lens=None, initial_h=None, initial_c=None, resets=None,
        mask=None)` gives the function's results. It has no gradients.

    Raises:
        TypeError, ValueError, RuntimeError: An argument has the wrong type, shape or value.
    """
    if op not in ("lstm", "gru", "rnn"):
        raise ValueError(f"op must be 'lstm', 'gru' or 'rnn', got {op!r}")
    known = inspect.signature(getattr(functional, op)).parameters
    for name in [*attributes, *(() if P is None else "P")]:
        if name not in known or name in INPUTS:
            raise TypeError(f"{name} is not among the weights and attributes of {op}")
    attributes["activations"] = functional.join_activations(attributes.get("activations"))
    return pack_call(
        op, {"W": W, "R": R, "B": B} | ({} if P is None else {"P": P}), weights, attributes
    )


def pack_call(
    op: str, tensors: dict[str, Any], weights: torch.dtype, keywords: Any, grids: Any = ()
) -> "Packed":
    """From the weights and the keywords of a call of `torch.ops.onnxrnn.<op>`.

    Weights that were quantised before have `grids`: for W and R, each row's scale and zero point.
    """
    layout = keywords.get("layout", 0)
    packed = _pack(op, {}, tensors, weights, keywords, grids)
    directions, _, hidden = tensors["R"].shape
    sizes = hidden, hidden, directions, layout, bool(keywords.get("return_sequences", True))
    return (PackedLSTM if op == "lstm" else PackedRNN)(packed, sizes)


def pack_torch_layer(mode: str, tensors: dict[str, Any], weights: torch.dtype) -> Tensor:
    """One layer or cell of torch.nn. `mode` is LSTM, GRU, or RNN_ with its nonlinearity."""
    kind, _, nonlinearity = mode.lower().partition("_")
    absent = dict.fromkeys(["lengths", "h_0", "c_0"] if kind == "lstm" else ["lengths", "h_0"])
    keywords = {"nonlinearity": nonlinearity} if kind == "rnn" else {}
    return _pack(f"nn_{kind}", absent, tensors, weights, keywords)


def _pack(
    op: str,
    absent: dict[str, None],
    tensors: dict[str, Any],
    weights: Any,
    keywords: Any,
    grids: Any = (),
) -> Tensor:
    """The first of `tensors` multiplies the input."""
    check_storage_type(weights)
    for position, (name, tensor) in enumerate(tensors.items()):
        if tensor is None and position > 1:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            raise TypeError(
                f"{name} must be float32 and on the CPU to be packed, got {tensor.dtype} on "
                f"{tensor.device}: call .float().cpu() first, and choose the storage with weights="
            )
    given = {name: x.detach() for name, x in tensors.items() if x is not None}
    first = next(iter(given.values()))
    no_steps = first.new_empty(0, 0, *first.shape[-1:])
    with torch.inference_mode(False):  # the buffer may be loaded into later
        return getattr(torch.ops.onnxrnn, f"_pack_{op}")(
            weights, grids, no_steps, **absent, **given, **keywords
        )


def check_storage_type(weights: Any) -> None:
    if weights not in STORAGE_TYPES:
        raise ValueError(f"weights must be one of {list(STORAGE_TYPES)}, got {weights!r}")


def storage_type_of(tensor: Any) -> torch.dtype | None:
    """How packed weights are stored; None for any other tensor."""
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.uint8:
        return None
    try:
        return getattr(torch, torch.ops.onnxrnn._check_packed(tensor))
    except RuntimeError:
        return None


def storage_types_of(model: Any) -> set[Any]:
    """Those of a module's packed layers, or a package's."""
    if isinstance(model, nn.Module):
        fused = (getattr(each, "_storage_types", ()) for each in model.modules())
        return set(map(storage_type_of, model.state_dict().values())).union(*fused) - {None}
    return getattr(model, "_storage_types", set())


class Packed(nn.Module):
    """Holds the packed bytes, and those of their sizes that decide the results' shapes."""

    packed: Tensor
    may_be_widened = False  # from float16 to float32, as the values of its weights demand

    def __init__(self, packed: Tensor, form: Any) -> None:
        """`form` is what the operator takes after `packed`."""
        super().__init__()
        self.register_buffer("packed", packed)
        self.form = form
        self.training = False

    def _packed_bytes(self) -> Tensor:
        return self.packed if is_scripting() else self._buffers["packed"]  # type: ignore[return-value]

    def extra_repr(self) -> str:
        return f"hidden_size={self.form[0]}, weights={storage_type_of(self.packed)}"

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise RuntimeError(
                "packed weights have no gradients: train the original and pack it again, or "
                "convert with trainable=True"
            )
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        wanted = fn(torch.empty(0, dtype=torch.float32, device="cpu"))
        if wanted.dtype == torch.float32 and wanted.is_cpu:
            wanted = fn(self.packed[:0].clone())  # `type` converts integers too
        if wanted.dtype != torch.uint8:
            raise RuntimeError(
                f"a packed layer runs in float32 on the CPU, and cannot become {wanted.dtype} on "
                f"{wanted.device}. Move the original instead, or choose its storage with weights=. "
                "For a quantised ONNX model, convert with trainable=True."
            )
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:  # type: ignore[override]
        if (given := state.get(f"{prefix}packed")) is not None:
            stored = torch.ops.onnxrnn._check_packed(given)
            differs = given[_DESCRIPTION] != self.packed[_DESCRIPTION]
            if self.may_be_widened and stored in ("float16", "float32"):
                differs[_STORAGE_BYTE - _DESCRIPTION.start] = False
                if not differs.any():
                    self.packed = given.clone()  # of another size
            is_other = bool(differs.any())
            if is_other and (own := storage_type_of(self.packed)):  # damaged ones may be replaced
                raise RuntimeError(
                    f"{prefix}packed must be of a layer with this one's sizes and attributes, and "
                    f"with weights={own}, got another, of {stored}"
                )
        renew_uncounted_integers(self)
        super()._load_from_state_dict(state, prefix, *others)


class PackedLSTM(Packed):
    def forward(
        self,
        X: Tensor,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return shortcuts.packed_lstm(
            X, sequence_lens, initial_h, initial_c, self._packed_bytes(), *self.form, resets, mask
        )


class PackedRNN(Packed):
    """A GRU too."""

    def forward(
        self,
        X: Tensor,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return shortcuts.packed_rnn(
            X, sequence_lens, initial_h, initial_c, self._packed_bytes(), *self.form, resets, mask
        )


class PackedFeedforward(Packed):
    """A convolution or a linear layer."""

    def forward(self, input: Tensor) -> Tensor:
        return shortcuts.packed_feedforward(input, self._packed_bytes(), self.form)

    def extra_repr(self) -> str:
        kind = ("linear", "conv1d", "conv2d")[self.form[0]]
        return f"{kind}, {self.form[3]} to {self.form[4]}"
