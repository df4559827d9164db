"""Recognises an LSTM, GRU or RNN step in a body's sums, or a call of one for a single step."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..._operators.calls import STATES, RecurrentCall
from .algebra import Activated, Atom, Reading, Sum, Weight, add, alone, multiply, number, only_atom
from .calls import LoopCall

_PARAMETERS = {"Affine": 2, "HardSigmoid": 2, "Elu": 1, "LeakyRelu": 1}

Lookup = Callable[[fx.Node], Any]  # an invariant node's value, or a proxy for it


@dataclass
class Cell:
    op: Any
    item: fx.Node
    states: list[int]  # the places of h and of any c
    weights: Callable[[Lookup], dict[str, Any]]
    attributes: dict[str, Any]
    width: int


def find_cells(call: LoopCall, reading: Reading) -> Iterator[Cell]:
    """Candidates, each of which the body's dataflow equals when no flag intervenes."""
    following = {
        place: reading.sums[call.results[place]]
        for place in call.carried
        if place in call.changing and call.results[place] in reading.sums
    }
    for h, new_h in following.items():
        yield from _calls(call, reading, following, h)
        yield from _rnn(h, new_h)
        yield from _gru(h, new_h)
        for c in following.keys() - {h}:
            yield from _lstm(h, new_h, c, following[c])


def _state(place: int) -> Atom:
    return Atom("state", place)


def _activations_in(value: Sum) -> set[Activated]:
    return {x for product, _ in value for x in product if isinstance(x, Activated)}


def _activated(value: Sum) -> Activated:
    atom = only_atom(value)
    return atom if isinstance(atom, Activated) else Activated("Affine", 1, value)


def _calls(call: LoopCall, reading: Reading, following: dict[int, Sum], h: int) -> Iterator[Cell]:
    result = only_atom(following[h])
    if not isinstance(result, Atom) or result.kind != "call" or result.source[1] != 1:
        return
    node = result.source[0]
    layer: Any = RecurrentCall.of(node)
    given = layer.given
    atoms: list[Any] = [
        only_atom(reading.sums[given[name]]) if name in given else None for name in ("X", *STATES)
    ]
    item, *states = atoms
    expected = {_state(h): 1} | {
        _state(c): 2 for c in following if only_atom(following[c]) == Atom("call", (node, 2))
    }
    states = states[: 1 + (node.target is torch.ops.onnxrnn.lstm)]
    attributes = {
        key: value for key, value in layer.attributes.items() if key != "return_sequences"
    }
    if (
        getattr(item, "kind", "") == "item"
        and [expected.get(state) for state in states] == [1, 2][: len(states)]
        and given.keys().isdisjoint({"sequence_lens", "resets", "mask"})
        and all(map(call.is_invariant, layer.weights.values()))
        and attributes.pop("direction", "forward") != "bidirectional"
        and not attributes.get("layout")
    ):
        places = [state.source for state in states]
        yield Cell(
            node.target,
            item.source,
            places,
            lambda get: {k: get(x) for k, x in layer.weights.items()},
            attributes,
            reading.width_of(call.results[h]),
        )


def _rnn(h: int, new_h: Sum) -> Iterator[Cell]:
    gate = _activated(new_h)
    yield from _cell("rnn", [h], [gate], [(gate.inner, alone(_state(h)))])


def _gru(h: int, new_h: Sum) -> Iterator[Cell]:
    old = alone(_state(h))
    for z, n in itertools.permutations(_activations_in(new_h), 2):
        if new_h != add(alone(z, _state(h)), multiply(add(number(1), alone(z), -1), alone(n))):
            continue
        operands = [x.operand for product, _ in n.inner for x in product if isinstance(x, Weight)]
        for r in _activations_in(n.inner).union(*map(_activations_in, filter(None, operands))):
            if r[:2] != z[:2]:
                continue
            gates = [(z.inner, old), (r.inner, old)]
            yield from _cell("gru", [h], [z, n], [*gates, (n.inner, alone(r, _state(h)))])
            for after in _activations_in(n.inner) - {r}:
                if after.name == "Affine":
                    before = add(n.inner, alone(r, after), -1)
                    yield from _cell("gru", [h], [z, n], [*gates, (before, None)], after.inner)


def _lstm(h: int, new_h: Sum, c: int, new_c: Sum) -> Iterator[Cell]:
    if len(new_c) != 2 or len(new_h) > 2:
        return
    for f, i, g in itertools.permutations(_activations_in(new_c), 3):
        if new_c != add(alone(f, _state(c)), alone(i, g)) or i[:2] != f[:2]:
            continue
        squashings = [x for x in _activations_in(new_h) if x.inner == new_c]
        for o, squashed in itertools.product(
            _activations_in(new_h), [*map(alone, squashings), new_c]
        ):
            if o[:2] == f[:2] and new_h == multiply(alone(o), squashed):
                gates = [(gate.inner, alone(_state(h))) for gate in (i, o, f, g)]
                yield from _cell("lstm", [h, c], [f, g, _activated(squashed)], gates)


def _cell(
    op: str,
    states: list[int],
    activations: list[Activated],
    gates: Sequence[tuple[Sum, Sum | None]],
    after_reset: Sum | None = None,
) -> Iterator[Cell]:
    """Each gate is its sum, and the operand of its product with R, unless `after_reset` has it."""
    sums = [value for value, _ in gates]
    recurrent = gates if after_reset is None else [*gates[:2], (after_reset, gates[0][1])]
    items = {x.operand for product, _ in sums[0] for x in product if isinstance(x, Weight)}
    items -= {None, gates[0][1]}
    item: Any = only_atom(x := items.pop()) if len(items) == 1 else None  # type: ignore[arg-type]
    if getattr(item, "kind", "") != "item" or any(each.name == "AtMost" for each in activations):
        return
    widths: set[Any] = set()
    apart = [] if after_reset is None else [(after_reset, {gates[0][1]})]
    for value, operands in [*((value, {x, state} - {None}) for value, state in gates), *apart]:
        atoms = [atom for product, _ in value for atom in product]
        is_linear = all(len(product) <= 1 for product, _ in value)
        if not is_linear or not all(isinstance(atom, Weight) for atom in atoms):
            return
        if {atom.operand for atom in atoms} - {None} != operands:
            return
        widths.update(atom.end - atom.first for atom in atoms)
    if len(widths) != 1:
        return

    def weights(get: Lookup) -> dict[str, Any]:
        W = [_total(get, value, x) for value in sums]
        R = [_total(get, value, state) for value, state in recurrent]
        zeros = R[0].new_zeros([R[0].size(0)])
        halves = [*sums, *[number(0)] * (len(sums) - 1), after_reset or number(0)]
        B = [_total(get, value, None, zeros) for value in halves]
        # Joined as they lie, and transposed by a view.
        matrices = {"W": torch.cat(W, 1).t(), "R": torch.cat(R, 1).t(), "B": torch.cat(B)}
        return {name: each.unsqueeze(0) for name, each in matrices.items()}

    attributes: dict[str, Any] = {"activations": ",".join(each.name for each in activations)}
    if alphas := [float(each.alpha) for each in activations if each.name in _PARAMETERS]:
        attributes["activation_alpha"] = alphas
    if betas := [0.0 for each in activations if _PARAMETERS.get(each.name) == 2]:
        attributes["activation_beta"] = betas
    if after_reset is not None:
        attributes["linear_before_reset"] = True
    yield Cell(getattr(torch.ops.onnxrnn, op), item.source, states, weights, attributes, *widths)


def _total(get: Lookup, value: Sum, operand: Sum | None, zeros: Any = None) -> Any:
    """The matrix [inputs, H] that multiplies `operand`, or the bias."""
    constant = sum(factor for product, factor in value if not product)
    terms = [zeros + constant] if zeros is not None and constant else []
    atoms = [(atom, factor) for product, factor in value for atom in product]
    for atom, factor in sorted(atoms, key=lambda pair: (pair[0].node.name, pair[0].first)):
        if atom.operand == operand:
            whole = get(atom.node)
            whole = (
                whole.reshape([-1]) if operand is None else whole.t() if atom.transposed else whole
            )
            part = whole.narrow(-1, atom.first, atom.end - atom.first)
            terms.append(part if factor == 1 else part * factor)
    return functools.reduce(operator.add, terms or [zeros])
