"""The `forward` of every stack of layers, plain or frozen.

TorchScript needs a typed method for each kind of input and of state, so each class has two.
"""

from typing import Any, overload

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn._torch.scripting import ForwardOverloads, is_root_of_script, is_scripting
from onnxrnn.nn._calls import Calls
from onnxrnn.nn._tools import as_leaf, is_symbolic

Pair = tuple[Tensor, Tensor]


def _check_types(layer: Any, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any) -> None:
    if not isinstance(input, (Tensor, PackedSequence)):
        raise TypeError(f"input must be a Tensor or a PackedSequence, got {type(input).__name__}")
    if lengths is not None or resets is not None or mask is not None:
        for name, value in (("lengths", lengths), ("resets", resets), ("mask", mask)):
            if value is not None and not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    if hx is None:
        return
    if layer.mode != "LSTM":
        if not isinstance(hx, Tensor):
            raise TypeError(f"hx must be a Tensor, got {type(hx).__name__}")
    elif not isinstance(hx, (tuple, list)):
        raise TypeError(f"hx must be a pair of Tensors (h_0, c_0), got {type(hx).__name__}")
    elif len(hx) != 2 or not (isinstance(hx[0], Tensor) and isinstance(hx[1], Tensor)):
        items = ", ".join(type(item).__name__ for item in hx)
        raise TypeError(f"hx must be a pair of Tensors (h_0, c_0), got ({items})")


class Forward(Calls):
    __overloads__ = ForwardOverloads(
        ["_forward_tensor", "_forward_packed"], ["onnxrnn.nn._layers", "onnxrnn.nn._frozen"]
    )

    def _handed_over(self, input: Any, hx: Any) -> Any:
        """The results of a call of torch.nn's own layer, if that is the best for this input."""
        return None

    def _forward_eagerly(self, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any) -> Any:
        is_as_in_torch = lengths is None and resets is None and mask is None
        if self.mode == "LSTM":
            is_state = type(hx) is tuple and len(hx) == 2 and type(hx[0]) is type(hx[1]) is Tensor
        else:
            is_state = type(hx) is Tensor
        # The usual call needs no closer look, which would add a tenth to a small layer's time.
        if not (is_as_in_torch and type(input) is Tensor and (is_state or hx is None)):
            if is_symbolic(input, hx):
                return as_leaf(self, input, hx, lengths, resets, mask)
            _check_types(self, input, hx, lengths, resets, mask)
        if is_as_in_torch and (results := self._handed_over(input, hx)) is not None:
            return results
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, lengths, resets, mask)
        return self._forward_tensor(input, hx, lengths, resets, mask)

    def __prepare_scriptable__(self) -> Any:
        if not is_root_of_script():
            return self
        # The root needs a `forward`. As a subclass it has no overloads, and gets the Tensor form.
        root: Any = object.__new__(type(f"Scripted{type(self).__name__}", (type(self),), {}))
        vars(root).update(vars(self))
        return root

    @property
    def _scripted_methods(self) -> None:
        """TorchScript compiles a module's properties, and with them the methods that they name."""
        self._forward_tensor  # noqa: B018
        self._forward_packed  # noqa: B018


class OneState(Forward):
    """The calls of a GRU or an RNN."""

    @overload  # type: ignore[misc]
    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def forward(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]: ...

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output, packed if the input is, and h_n."""
        if not is_scripting():
            return self._forward_eagerly(input, hx, lengths, resets, mask)
        return self._forward_tensor(input, hx, lengths, resets, mask)

    def _forward_tensor(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._run_tensor(input, hx, None, lengths, (resets, mask))[:2]

    def _forward_packed(
        self,
        input: PackedSequence,
        hx: Tensor | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Tensor]:
        return self._run_packed(input, hx, None, lengths, (resets, mask))[:2]


class TwoStates(Forward):
    """The calls of an LSTM."""

    @overload  # type: ignore[misc]
    def forward(
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Pair]: ...

    @overload
    def forward(
        self,
        input: PackedSequence,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Pair]: ...

    def forward(  # type: ignore[misc]
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Pair]:
        """Returns the output, packed if the input is, and (h_n, c_n)."""
        if not is_scripting():
            return self._forward_eagerly(input, hx, lengths, resets, mask)
        return self._forward_tensor(input, hx, lengths, resets, mask)

    def _forward_tensor(
        self,
        input: Tensor,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Pair]:
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        output, h_n, c_n = self._run_tensor(input, h, c, lengths, (resets, mask))
        assert c_n is not None
        return output, (h_n, c_n)

    def _forward_packed(
        self,
        input: PackedSequence,
        hx: Pair | None = None,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[PackedSequence, Pair]:
        h, c = None if hx is None else hx[0], None if hx is None else hx[1]
        output, h_n, c_n = self._run_packed(input, h, c, lengths, (resets, mask))
        assert c_n is not None
        return output, (h_n, c_n)
