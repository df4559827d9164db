"""Runs a recording a block of frames at a time. TorchScript compiles this."""

import torch
from torch import Tensor, nn

from ..._torch.capture import is_compiling, is_exporting
from ..._torch.scripting import is_scripting
from . import captured_control_flow


class Blocks(nn.Module):
    """`block` maps [*frames, *states, *members] to [*results, *states]."""

    def __init__(self, block: nn.Module, size: int):
        super().__init__()
        self.block = block
        self.size = size

    def forward(
        self, frames: list[Tensor], states: list[Tensor], members: list[Tensor]
    ) -> list[Tensor]:
        count = frames[0].size(0)
        for x in frames:
            if x.size(0) != count:
                raise ValueError(
                    f"the inputs must have one number of frames, got {count} and {x.size(0)}"
                )
        if not is_scripting():
            captured_control_flow.refuse_tracing("the number of frames")
            if is_exporting():
                return self.block(frames + states + members)
        if count == 0:
            made = self.block([_one_frame(x) for x in frames] + states + members)
            return [x[:0] for x in made[: len(made) - len(states)]] + [x.clone() for x in states]

        blocks = [x.chunk((count + self.size - 1) // self.size) for x in frames]
        parts: list[list[Tensor]] = []
        done = 0
        for number in range(len(blocks[0])):
            made = self.block([each[number] for each in blocks] + states + members)
            states = made[len(made) - len(states) :]
            for i in range(len(made) - len(states)):
                x = made[i]
                if number == 0:
                    parts.append([x[:0] if x.requires_grad else _room_for(x, count)])
                # Writing in place needs no second copy, but would make the backward pass quadratic.
                if parts[i][0].size(0) == 0:
                    parts[i].append(x)
                else:
                    parts[i][0].narrow(0, done, x.size(0)).copy_(x)
            done += blocks[0][number].size(0)
        return [each[0] if len(each) == 1 else torch.cat(each) for each in parts] + states


def last_frames(x: Tensor, count: int) -> Tensor:
    """Compilers get all for a count above 1, as they cannot reason about the lesser size."""
    if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole condition
        if count > 1 and is_compiling():
            return x
    return x[-count:]


def _one_frame(x: Tensor) -> Tensor:
    return x.new_ones([1] + list(x.shape[1:]))  # noqa: RUF005  TorchScript has no *


def _room_for(x: Tensor, count: int) -> Tensor:
    return x.new_empty([count] + list(x.shape[1:]))  # noqa: RUF005  as above
