"""Moves between a PackedSequence's rows and a padded batch in the caller's order."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch [T, N, I], its lengths, and where in T x N each packed row lies.

    The padding is uninitialised: the operators never read it.
    """
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    if not torch.jit.is_tracing():  # it warns of every value that is read
        _check(data, batch_sizes)
    # A tensor as the bound keeps the batch size out of a trace's constants.
    active = torch.arange(batch_sizes[0]) < batch_sizes.unsqueeze(1)  # type: ignore[call-overload]
    steps, batch = active.shape
    lengths = active.sum(0)
    time, column = torch.where(active.to(data.device))
    if sorted_indices is not None and unsorted_indices is not None:
        column = sorted_indices.index_select(0, column)
        lengths = lengths.index_select(0, unsorted_indices.cpu())
    rows = column.add(time, alpha=batch)
    padded = data.new_empty([steps * batch, data.size(1)]).index_copy_(0, rows, data)
    return padded.view(steps, batch, data.size(1)), lengths, rows


def _check(data: Tensor, batch_sizes: Tensor) -> None:
    if data.dim() != 2:
        raise RuntimeError(f"input.data must be [rows, I], got shape {list(data.shape)}")
    sizes: list[int] = batch_sizes.tolist()
    if len(sizes) == 0 or sorted(sizes) != sizes[::-1]:
        raise ValueError(f"input.batch_sizes must not be empty or increase, got {sizes}")
    if sum(sizes) != data.size(0):
        raise ValueError(
            f"input.data must have sum(input.batch_sizes) = {sum(sizes)} rows, got {data.size(0)}"
        )


def packed_rows(padded: Tensor, rows: Tensor) -> Tensor:
    """The rows of a padded batch that `unpack` filled, in their packed order."""
    return padded.flatten(0, 1).index_select(0, rows)
