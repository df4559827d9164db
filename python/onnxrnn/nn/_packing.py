"""Moves between a PackedSequence's rows and a padded batch in the caller's order."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch [T, N, I], its lengths, and where in T x N each packed row lies."""
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    # A tensor as the bound keeps the batch size out of a trace's constants.
    columns = torch.arange(batch_sizes[0])  # type: ignore[call-overload]
    active = columns < batch_sizes.unsqueeze(1)
    steps, batch = active.size(0), active.size(1)
    lengths = active.sum(0)
    time, column = active.nonzero().to(data.device).unbind(1)
    if not torch.jit.is_tracing():
        if bool((batch_sizes[1:] > batch_sizes[:-1]).any()):
            raise ValueError(f"input.batch_sizes must never increase, got {batch_sizes}")
        if time.size(0) != data.size(0):
            raise ValueError(
                f"input.data must have sum(input.batch_sizes) = {time.size(0)} rows, "
                f"got {data.size(0)}"
            )
    if sorted_indices is not None and unsorted_indices is not None:
        column = sorted_indices.index_select(0, column)
        lengths = lengths.index_select(0, unsorted_indices.cpu())
    rows = time * batch + column
    padded = data.new_zeros([steps * batch, data.size(1)]).index_copy(0, rows, data)
    return padded.view(steps, batch, data.size(1)), lengths, rows


def packed_rows(padded: Tensor, rows: Tensor) -> Tensor:
    """The rows of a padded batch that `unpack` filled, in their packed order."""
    return padded.flatten(0, 1).index_select(0, rows)
