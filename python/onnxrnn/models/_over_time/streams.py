"""Proves that a frame of N streams is N frames of one, so that one plan serves any number.

Both are run, and their operators are compared one by one. A tensor is either the same in both runs,
or N times as long on one axis, along which it holds each stream's own in turn.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._operators.calls import RecurrentCall
from ..._torch import pytree
from ..._torch.operators import by_name
from ..._torch.rehearsal import Step, tensors_in
from .._graph.moves import RESHAPES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their arguments may be sizes, and they repeat the same values along a longer axis.
_FILLING = _names("expand full new_full new_ones new_zeros ones zeros")
# If these acted on the streams' axis, it would lose its length.
_BY_SHAPE = _names(
    "_to_copy addmm alias amax amin bmm cat clone detach embedding mean mm permute select slice "
    "split split_with_sizes stack sum t transpose unbind"
)
# These leave axis 0 alone, if there is a further one.
_BY_ROWS = _names(
    "_packed_feedforward _prelu_kernel avg_pool2d convolution max_pool2d_with_indices"
)
_ON_ONE_AXIS = _names("_log_softmax _softmax cumsum index_select")

Trace = tuple[Sequence[Tensor], list[Step], list[Tensor]]  # inputs, steps and results


def stream_axes(one: Trace, many: Trace, count: int) -> list[int] | None:
    """That of each input and result, or None if there is no proof."""
    axes: dict[int, int | None] = {}  # by the identity of a tensor of `many`
    twins: dict[int, int] = {}

    def note(a: Tensor, b: Tensor) -> int | None:
        longer = [i for i, (x, y) in enumerate(zip(a.shape, b.shape, strict=True)) if x != y]
        if longer and (len(longer) > 1 or b.size(longer[0]) != count * a.size(longer[0])):
            raise ValueError
        twins[id(b)], axes[id(b)] = id(a), longer[0] if longer else None
        return axes[id(b)]

    def axis_of(a: Tensor, b: Tensor) -> int | None:
        """One that no step has made is a weight, or a number that torch has made a tensor."""
        if twins[id(b)] != id(a) if id(b) in twins else not (a is b or torch.equal(a, b)):
            raise ValueError
        return axes.get(id(b))

    try:
        ports = list(map(note, one[0], many[0]))
        for a, b in zip(one[1], many[1], strict=True):
            pairs = zip(*(tensors_in((x.args, x.kwargs)) for x in (a, b)), strict=True)
            given = [(x, axis) for x, y in pairs if (axis := axis_of(x, y)) is not None]
            made = [(x, note(x, y)) for x, y in zip(a.results, b.results, strict=True)]
            if a.op is not b.op or not _keeps_apart(a, b, given, made):
                return None
        ports += [axis_of(*pair) for pair in zip(one[2], many[2], strict=True)]
    except ValueError:
        return None
    tensors = [*one[0], *one[2]]
    is_single = all(axis is not None and x.size(axis) == 1 for x, axis in zip(tensors, ports))  # noqa: B905
    return ports if is_single else None  # type: ignore[return-value]


def _keeps_apart(a: Step, b: Step, given: list[Any], made: list[Any]) -> bool:
    """`given` has the arguments that hold streams, with their axes, and `made` all results."""
    name = a.op.overloadpacket.__name__
    first, second = (pytree.tree_map_only(Tensor, lambda _: 0, x[1:3]) for x in (a, b))
    if torch.Tag.nondeterministic_seeded in a.op.tags or a.op.overloadpacket.__name__[-1] == "_":
        return False
    if not given or name.startswith("new_"):
        if name in _FILLING and any(axis is not None for _, axis in made):
            return name == "expand" or _filling_of(a) == _filling_of(b)
        return first == second and all(axis is None for _, axis in made)
    made = [(x, axis) for x, axis in made if x.numel()]
    if not made or any(axis is None for _, axis in made):
        return False
    (x, axis), (y, later) = given[0], made[0]
    if name in RESHAPES:
        return x.dtype == y.dtype and math.prod(x.shape[:axis]) == math.prod(y.shape[:later])
    if len({each.size(own) for each, own in given + made}) > 1:
        return False
    if name == "expand" or (
        name == "slice" and (a.shapes[0], b.shapes[0]) == (a.shapes[1], b.shapes[1])
    ):
        return True
    if first != second:
        return False
    arguments = by_name(a.op, a.args, a.kwargs)
    if (
        torch.Tag.pointwise in a.op.tags
        or name in _BY_SHAPE
        or RecurrentCall.read(a.op, a.args, a.kwargs)
    ):
        return True
    if len(given) > 1 or x is not a.args[0]:
        return False
    if name in _ON_ONE_AXIS:
        return arguments["dim"] % x.dim() != axis
    if "pad" in name:
        return axis < x.dim() - len(a.args[1]) // 2
    if name == "native_layer_norm":
        return axis < x.dim() - len(arguments["normalized_shape"])
    return name in _BY_ROWS and axis == later == 0 and x.dim() > 1


def _filling_of(step: Step) -> Any:
    return by_name(step.op, step.args, step.kwargs).get("fill_value")
