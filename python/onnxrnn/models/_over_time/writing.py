"""Writes an FX graph that TorchScript compiles, and that takes and returns lists of tensors."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from .. import _runtime
from .._assemble import TENSORS


class Writer:
    def __init__(self, device: torch.device) -> None:
        self.graph, self.device = fx.Graph(), device
        self._values = self.graph.placeholder("values", TENSORS)
        self._members: dict[str, Any] = {}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        return self.graph.create_node(op, target, args, kwargs)

    def call_module(self, module: nn.Module, *args: Any) -> fx.Node:
        return self.graph.call_module(self._hold(module), args)

    def item(self, results: fx.Node, position: int) -> fx.Node:
        return self.call(operator.getitem, results, position)

    def argument(self) -> fx.Node:
        """`finish` gives it its place."""
        return self.item(self._values, 0)

    def constant(self, tensor: Tensor) -> fx.Node:
        return self.graph.create_node("get_attr", self._hold(tensor.detach()))

    def _hold(self, member: Any) -> str:
        name = f"member_{len(self._members)}"
        self._members[name] = member
        return name

    def reshape(self, x: Any, sizes: Sequence[Any]) -> fx.Node:
        return self.call("reshape", x.args[0] if x.target == "reshape" else x, list(sizes))

    def take(self, x: fx.Node, width: int, places: np.ndarray) -> fx.Node:
        """Of each `width` elements of `x`, those at `places`. A view where one will do."""
        rows, first, count = self.reshape(x, [-1, width]), int(places.min()), len(places)
        if (digits := _as_permutation(places - first)) is None:
            index = self.constant(torch.from_numpy(places).to(self.device))
            return self.call("index_select", rows, 1, index)
        if count < width:
            rows = self.call("narrow", rows, 1, first, count)
        if len(digits) > 1:
            stored = sorted(digits, reverse=True)
            rows = self.reshape(rows, [-1, *(size for _, size in stored)])
            rows = self.call("permute", rows, [0, *(1 + stored.index(each) for each in digits)])
        return self.reshape(rows, [-1, count])

    def join(self, parts: Sequence[tuple[fx.Node, np.ndarray]]) -> fx.Node:
        """Each part is a matrix, with the places of its columns in the result."""
        if len(parts) == 1:
            return parts[0][0]
        parts = sorted(parts, key=lambda part: part[1][0])
        places = np.concatenate([places for _, places in parts])
        return self.take(
            self.call(torch.cat, [x for x, _ in parts], 1), len(places), places.argsort()
        )

    def finish(self, arguments: Sequence[fx.Node], results: Sequence[fx.Node]) -> fx.GraphModule:
        for position, node in enumerate(arguments):
            node.update_arg(1, position)
        self.graph.output(list(results), TENSORS)
        for node in reversed(self.graph.nodes):
            if not node.users and node.target in ("reshape", operator.getitem):
                self.graph.erase_node(node)
        return _runtime.assemble(self.graph, self._members)


def _as_permutation(places: np.ndarray) -> list[tuple[int, int]] | None:
    """The strides and sizes of the axes along which `places` walks a dense block, if it does."""
    digits: list[tuple[int, int]] = []
    while len(places) > 1:
        steps = np.diff(places)
        size = 1 + int(np.append(steps != steps[0], True).argmax())
        if len(places) % size or (np.diff(places.reshape(-1, size)) != steps[0]).any():
            return None
        digits.insert(0, (int(steps[0]), size))
        places = places[::size]
    span = 1
    for stride, size in sorted(digits):
        if stride != span:
            return None
        span *= size
    return digits
