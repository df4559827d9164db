"""A recurrent node whose final states come back as its initial ones is one call over all frames."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import fx

from ..._operators.calls import STATES, RecurrentCall
from .elements import Elements
from .recording import Call, Value
from .writing import Writer

_DIRECTION_BYTE = 14  # of packed weights


class Recurrence:
    def __init__(self, call: Call, layer: RecurrentCall) -> None:
        self.call, self._op, self._given = call, layer.op, layer.given
        self._steps = self._given["X"].shape[0]
        self.states = [self._given.get(name) for name in STATES[: len(call.outputs) - 1]]
        self.inputs = [x for name, x in self._values().items() if name not in STATES]

    @classmethod
    def read(cls, call: Call, elements: Elements) -> "Recurrence | None":
        if (layer := RecurrentCall.read(call.function, *call.arguments)) is None:
            return None
        found = cls(call, layer)
        return found if found._is_plain() and found._comes_back(elements) else None

    def _values(self) -> dict[str, Value]:
        given = self._given.items()
        return {n: x for n, x in given if isinstance(x, Value) and n != "sequence_lens"}

    def _is_plain(self) -> bool:
        given, others = self._given, self._values()
        lengths, packed = given.get("sequence_lens"), given.get("packed")
        return (
            given.get("layout", 0) == 0
            and given.get("direction", "forward") == "forward"
            and (packed is None or packed.example[_DIRECTION_BYTE].item() == 0)
            and (lengths is None or (lengths.is_fixed and (lengths.example == self._steps).all()))
            and others.keys().isdisjoint({"resets", "mask"})
            and not any(x.varies for name, x in others.items() if name not in ("X", *STATES))
            and given["X"].example.numel() > 0
        )

    def _comes_back(self, elements: Elements) -> bool:
        y, *finals = self.call.outputs
        for state, final in zip(self.states, finals, strict=True):
            if state not in elements.of_states or (elements.numbers(state) >= elements.count).any():
                return False
            forms = [elements.numbers(final)]
            if final is finals[0] and y.shape[0] > 0:
                forms.append(elements.numbers(y)[-1])
            if not (elements.following[elements.numbers(state)] == np.array(forms)).any(0).all():
                return False
        return True

    def write(self, w: Writer, x: fx.Node, node_of: Callable[[Value], fx.Node]) -> list[fx.Node]:
        """`x` has all frames. So have the results, but the cell state has only the last."""
        given: dict[str, Any] = self._given | {"sequence_lens": None, "return_sequences": True}
        given["X"] = w.reshape(x, [-1, *given["X"].shape[1:]])
        given = {
            name: node_of(each) if isinstance(each, Value) else each for name, each in given.items()
        }
        args, kwargs = RecurrentCall(self._op, given).arguments()
        results = w.call(self._op, *args, **kwargs)
        shape = self.call.outputs[1].shape
        y = w.reshape(w.item(results, 0), [-1, self._steps, *shape])
        cells = [w.item(results, 2) for _ in self.states[1:]]
        return [y, w.call("select", y, 1, -1), *(w.reshape(c, [1, *shape]) for c in cells)]
