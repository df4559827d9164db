"""Moves between a PackedSequence's rows and a padded batch, longest sequence first."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from onnxrnn._torch.scripting import is_tracing


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch [T, N, I], its lengths, and where in T x N each packed row lies.

    The padding is uninitialised: the operators never read it.
    """
    data, batch_sizes = packed.data, packed.batch_sizes
    if not is_tracing():  # it warns of every value that is read
        _check(data, batch_sizes)
    # A tensor as the bound keeps the batch size out of a trace's constants.
    columns = torch.arange(batch_sizes[0], device="cpu")  # type: ignore[call-overload]
    active = columns < batch_sizes.unsqueeze(1)
    steps, batch = active.shape
    time, column = torch.where(active.to(data.device))
    rows = column.add(time, alpha=batch)
    padded = data.new_empty([steps * batch, data.size(1)]).index_copy_(0, rows, data)
    return padded.view(steps, batch, data.size(1)), active.sum(0), rows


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


def reordered(state: Tensor, indices: Tensor | None) -> Tensor:
    """A state with its sequences in the order of a PackedSequence's sorted or unsorted indices."""
    return state if indices is None else state.index_select(1, indices)


def packed_rows(padded: Tensor, rows: Tensor) -> Tensor:
    """The rows of a padded batch that `unpack` filled, in their packed order."""
    return padded.flatten(0, 1).index_select(0, rows)
