"""Which of a one-frame module's inputs and outputs are states."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from .._read.signature import fits
from .._runtime import check_input

Item = TypeVar("Item")


class Ports:
    def __init__(self, source: dict[str, Any], states: Any) -> None:
        self.input_names, self.output_names = source["input_names"], source["output_names"]
        if not isinstance(states, Mapping):
            raise TypeError(
                f"states must be a dict from input to output names, got {type(states).__name__}"
            )
        for name, output in states.items():
            if name not in self.input_names:
                raise ValueError(
                    f"states names {name!a}, expected one of the inputs {self.input_names!a}"
                )
            if output not in self.output_names:
                raise ValueError(
                    f"states[{name!a}] must be one of the outputs {self.output_names!a}, "
                    f"got {output!a}"
                )
        self.states = {
            i: self.output_names.index(states[name])
            for i, name in enumerate(self.input_names)
            if name in states
        }
        self.frames = [i for i in range(len(self.input_names)) if i not in self.states]
        self.results = [o for o in range(len(self.output_names)) if o not in self.states.values()]
        if not self.frames:
            raise ValueError(
                f"states must leave an input for the frames, got all of {self.input_names!a}"
            )
        self.shapes = [source["input_shapes"].get(name) for name in self.input_names]
        for i, o in self.states.items():
            given, made = self.shapes[i], source.get("output_shapes", {}).get(self.output_names[o])
            if given is not None and made is not None and not fits(given, made):
                raise self.mismatch(i, f"shape {given}", f"shape {made}")

    def mismatch(self, state: int, given: str, made: str) -> ValueError:
        return ValueError(
            f"states[{self.input_names[state]!a}] must be an output with that input's {given}, got "
            f"{self.output_names[self.states[state]]!a}, with {made}"
        )

    def frame_shapes(self, inputs: Sequence[Any]) -> list[list[int]]:
        """Checks the whole recording's inputs."""
        shapes = []
        for i, (x, name, shape) in enumerate(
            zip(inputs, self.input_names, self.shapes, strict=True)
        ):
            if not isinstance(x, Tensor):
                raise TypeError(f"input {name!a} must be a tensor, got {type(x).__name__}")
            is_frames = i not in self.states
            sizes = [-1] * max(x.dim() - is_frames, 0) if shape is None else shape
            pattern = [-1] * is_frames + [n if isinstance(n, int) else -1 for n in sizes]
            check_input(x, self.label(i), pattern)
            shapes.append([int(size) for size in x.shape[is_frames:]])
        return shapes

    def label(self, position: int) -> str:
        return ascii(self.input_names[position]) + ", with time first," * (position in self.frames)

    def in_order(self, made: Sequence[Item]) -> Item | tuple[Item, ...]:
        """From [*results, *states]."""
        outputs = dict(zip([*self.results, *self.states.values()], made, strict=True))
        return outputs[0] if len(outputs) == 1 else tuple(outputs[o] for o in sorted(outputs))
