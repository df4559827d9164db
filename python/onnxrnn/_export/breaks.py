"""What ONNX's nodes lack, `resets`, `mask` and a projection, as a Scan around a one-step node."""

from collections.abc import Callable
from typing import Any

import torch

from .graph import INT32, Graph, Value

_WEIGHTS = ("W", "R", "B", "P", "projection")
_STATES = ("initial_h", "initial_c")


def scan_over_steps(
    g: Graph,
    op_type: str,
    inputs: dict[str, Any],
    attributes_of: Callable[[int], dict[str, Any]],
    directions: list[bool],
) -> list[Value]:
    """The time-major node's results. `directions` says for each whether it runs in reverse."""
    x, lengths = inputs["X"], inputs.get("sequence_lens")
    zero = g.node("CastLike", g.constant(torch.zeros(())), x)
    sizes = g.node("Shape", x, end=2)

    def column(flags: Value) -> Value:
        return g.node("Unsqueeze", flags, g.ints([-1]))

    real = g.node("Expand", g.constant(torch.tensor(True)), sizes)
    if lengths is not None:
        first, one = (g.constant(torch.tensor(number)) for number in (0, 1))
        times = g.node("Range", first, g.node("Gather", sizes, first), one)
        real = g.node("Less", column(g.node("Cast", times, to=INT32)), lengths)
    live = real if inputs["mask"] is None else g.node("And", inputs["mask"], real)
    never = g.node("Xor", real, real)
    resets = never if inputs["resets"] is None else g.node("And", inputs["resets"], real)

    results = []
    for direction, reverse in enumerate(directions):
        attributes = attributes_of(direction)
        own = {
            name: value if len(directions) == 1 else g.take(value, [direction])
            for name in (*_WEIGHTS, *_STATES)
            if (value := inputs.get(name)) is not None
        }
        if "projection" in own:  # h is not the node's own, so it enters beside x
            own["W"] = g.concat([own["W"], own["R"]], axis=2)
            units = attributes["hidden_size"]
            own["R"] = g.node("Expand", zero, g.ints([1, 4 * units, units]))
            own["projection"] = g.transpose(own["projection"], 0, 2, 1)
        shape = g.concat([g.ints([1]), g.take(sizes, [1]), g.ints([attributes["hidden_size"]])])
        states = [
            own.pop(name) if name in own else g.node("Expand", zero, shape)
            for name in _STATES[: 1 + (op_type == "LSTM")]
        ]
        if "projection" in own and inputs["initial_h"] is None:
            states[0] = g.node("MatMul", states[0], own["projection"])
        before = resets
        if reverse:  # the reset at the next time comes before a step
            before = g.node(
                "Slice",
                g.concat([resets, never]),
                g.ints([1]),
                g.node("Add", g.take(sizes, [0]), g.ints([1])),
            )
        *finals, y = g.scan(
            _step(op_type, len(states), list(own), attributes),
            [*states, *own.values()],
            [x, column(before), column(live)],
            reverse,
        )
        finals = finals[: len(states)]
        if lengths is not None:
            y = g.node("Where", g.node("Unsqueeze", real, g.ints([1, 3])), y, zero)
            has_steps = column(g.node("Greater", lengths, g.constant(torch.tensor(0).int())))
            finals = [g.node("Where", has_steps, state, zero) for state in finals]
        results.append([y, *finals])
    return [
        g.concat(list(parts), axis=int(index == 0))
        for index, parts in enumerate(zip(*results, strict=True))
    ]


def _step(op_type: str, count: int, weights: list[str], attributes: dict[str, Any]) -> Any:
    """The body. Weights go through it as states that do not change."""
    from onnx import helper

    make, states = helper.make_node, "hc"[:count]
    stored = {name: name * (name in weights) for name in _WEIGHTS}
    inputs = ["step", "W", "R", stored["B"], "", *(f"{s}_before" for s in states)]
    results, entering, leaving = [f"{s}_new" for s in states], [], []
    if "projection" in weights:
        entering = [make("Concat", ["step", "h_before"], ["joined"], axis=2)]
        leaving = [make("MatMul", ["unprojected", "projection"], ["h_new"])]
        inputs[0], inputs[5], results[0] = "joined", "", "unprojected"
    nodes = [
        make("Constant", [], ["first_axis"], value_ints=[0]),
        make("Constant", [], ["nothing"], value_float=0.0),
        make("CastLike", ["nothing", "x"], ["zero"]),
        make("Unsqueeze", ["x", "first_axis"], ["step"]),
        *(make("Where", ["reset", "zero", s], [f"{s}_before"]) for s in states),
        *entering,
        make(op_type, inputs + ["P"] * ("P" in weights), ["", *results], **attributes),
        *leaving,
        *(make("Where", ["live", f"{s}_new", f"{s}_before"], [f"{s}_after"]) for s in states),
        *(make("Identity", [name], [f"{name}_after"]) for name in weights),
        make("Identity", ["h_after"], ["y"]),
    ]
    ports = (
        [*states, *weights, "x", "reset", "live"],
        [*(f"{s}_after" for s in (*states, *weights)), "y"],
    )
    given, made = ([*map(helper.make_empty_tensor_value_info, names)] for names in ports)
    return helper.make_graph(nodes, "step", given, made)
