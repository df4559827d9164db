"""What every stack of layers does around them: checks, and unbatched and packed inputs.

TorchScript compiles all of this but the `torch.jit.is_scripting()` branches that it does not take.
"""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn.nn._packing import packed_rows, reordered, unpack
from onnxrnn.nn._tools import Replacement

# The output, the final h and, for an LSTM, the final c.
Results = tuple[Tensor, Tensor, Tensor | None]
# `resets` and `mask`.
Flags = tuple[Tensor | None, Tensor | None]


def check_types(layer: Any, input: Any, hx: Any, lengths: Any, resets: Any, mask: Any) -> None:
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


def _check_state(name: str, state: Tensor, expected: list[int], letter: str) -> None:
    if list(state.shape) != expected:
        batch = "N, " if len(expected) == 3 else ""
        raise RuntimeError(
            f"{name} must have shape [D*num_layers, {batch}{letter}] = {expected}, "
            f"got {list(state.shape)}"
        )


def _with_batch(state: Tensor | None) -> Tensor | None:
    return None if state is None else state.unsqueeze(1)


class Calls(Replacement):
    """For a module that has the settings of `torch.nn.RNNBase`, and `_run_layers`."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _run_tensor(
        self,
        input: Tensor,
        h: Tensor | None,
        c: Tensor | None,
        lengths: Tensor | None,
        flags: Flags,
    ) -> Results:
        rank = input.dim()
        if rank != 3 and rank != 2:
            layout = "[N, T, I]" if self.batch_first else "[T, N, I]"
            raise ValueError(f"input must be {layout} or [T, I], got shape {list(input.shape)}")
        self._check(input, h, c, 0 if self.batch_first else 1)
        if rank == 3:
            return self._run_layers(input, lengths, h, c, self.batch_first, None, flags)
        if lengths is not None and lengths.dim() == 0:
            lengths = lengths.unsqueeze(0)
        y, h_n, c_n = self._run_layers(
            input.unsqueeze(1),
            lengths,
            _with_batch(h),
            _with_batch(c),
            False,
            None,
            (_with_batch(flags[0]), _with_batch(flags[1])),
        )
        return y.squeeze(1), h_n.squeeze(1), None if c_n is None else c_n.squeeze(1)

    def _run_packed(
        self,
        input: PackedSequence,
        h: Tensor | None,
        c: Tensor | None,
        lengths: Tensor | None,
        flags: Flags,
    ) -> tuple[PackedSequence, Tensor, Tensor | None]:
        if lengths is not None:
            raise ValueError("lengths must be None for a PackedSequence, which holds its own")
        resets, mask = flags
        if resets is not None or mask is not None:
            raise ValueError("resets and mask must be None for a PackedSequence: pass lengths")
        padded, own_lengths, rows = unpack(input)
        self._check(padded, h, c, 1)
        _, batch_sizes, inward, outward = input
        h_0 = None if h is None else reordered(h, inward)
        c_0 = None if c is None else reordered(c, inward)
        y, h_n, c_n = self._run_layers(padded, own_lengths, h_0, c_0, False, rows, flags)
        output = PackedSequence(packed_rows(y, rows), batch_sizes, inward, outward)
        return output, reordered(h_n, outward), None if c_n is None else reordered(c_n, outward)

    def _check(self, x: Tensor, h: Tensor | None, c: Tensor | None, batch_axis: int) -> None:
        if torch.jit.is_tracing():  # it warns of every comparison of sizes
            return
        shape = x.shape
        if shape[-1] != self.input_size:
            raise RuntimeError(
                f"input's last dimension must be input_size, {self.input_size}, got {shape[-1]}"
            )
        if h is None and c is None:
            return
        count = 2 * self.num_layers if self.bidirectional else self.num_layers
        expected = [count, shape[batch_axis], 0] if len(shape) == 3 else [count, 0]
        expected[-1] = self.hidden_size
        if c is not None:
            _check_state("c_0", c, expected, "hidden_size")
        if self.proj_size > 0:
            expected[-1] = self.proj_size
        if h is not None:
            _check_state("h_0", h, expected, "proj_size" if self.proj_size > 0 else "hidden_size")

    def __prepare_scriptable__(self) -> Any:
        # It is asked by a function that walks the modules, which calls itself for any but the root.
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__prepare_scriptable__":
            frame = frame.f_back  # type: ignore[assignment]
        if frame.f_back.f_code.co_name != "call_prepare_scriptable_func":  # type: ignore[union-attr]
            return self
        # This layer is the root of the script, where overloads would leave it with no `forward`.
        # TorchScript finds them by the class's name, so under another it compiles the Tensor form.
        root: Any = object.__new__(type(f"Scripted{type(self).__name__}", (type(self),), {}))
        vars(root).update(vars(self))
        vars(root).pop("__overloads__", None)
        return root
