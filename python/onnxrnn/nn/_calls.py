"""What a stack of layers, plain or frozen, does with a call: checks, batches, and the loop.

TorchScript compiles all of this but the `is_scripting()` branches that it does not take.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn._torch.scripting import is_tracing
from onnxrnn.nn._packing import packed_rows, reordered, unpack
from onnxrnn.nn._tools import Replacement, widened, with_batch

# The output, the final h and, for an LSTM, the final c.
Results = tuple[Tensor, Tensor, Tensor | None]
# `resets` and `mask`.
Flags = tuple[Tensor | None, Tensor | None]


def _check_state(name: str, state: Tensor, expected: list[int], letter: str) -> None:
    if list(state.shape) != expected:
        batch = "N, " if len(expected) == 3 else ""
        raise RuntimeError(
            f"{name} must have shape [D*num_layers, {batch}{letter}] = {expected}, "
            f"got {list(state.shape)}"
        )


def _dropout(x: Tensor, p: float, batch_first: bool, rows: Tensor | None) -> Tensor:
    """Draws in torch.nn's order, by time and without padding, so a seed drops the same units."""
    if rows is not None:
        kept = torch.dropout(packed_rows(x, rows), p, True)
        return x.flatten(0, 1).index_copy(0, rows, kept).view_as(x)
    if batch_first:
        return torch.dropout(x.transpose(0, 1).contiguous(), p, True).transpose(0, 1)
    return torch.dropout(x, p, True)


class Calls(Replacement):
    """For a module that has the settings of `torch.nn.RNNBase`, and `_run_layer`."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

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
        raise NotImplementedError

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
            with_batch(h, 1),
            with_batch(c, 1),
            False,
            None,
            (with_batch(flags[0], 1), with_batch(flags[1], 1)),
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
        h, c = widened(h, x), widened(c, x)
        if self.num_layers == 1:
            return self._run_layer(0, x, lengths, h, c, batch_first, flags)
        each_h = None if h is None else h.chunk(self.num_layers)
        each_c = None if c is None else c.chunk(self.num_layers)
        all_h: list[Tensor] = []
        all_c: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout > 0:
                x = _dropout(x, self.dropout, batch_first, rows)
            h_0 = None if each_h is None else each_h[layer]
            c_0 = None if each_c is None else each_c[layer]
            x, h_n, c_n = self._run_layer(layer, x, lengths, h_0, c_0, batch_first, flags)
            all_h.append(h_n)
            if c_n is not None:
                all_c.append(c_n)
        return x, torch.cat(all_h), torch.cat(all_c) if len(all_c) > 0 else None

    def _check(self, x: Tensor, h: Tensor | None, c: Tensor | None, batch_axis: int) -> None:
        if is_tracing():  # it warns of every comparison of sizes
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
