"""Each operator as ONNX nodes, for either exporter."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from .. import _C
from .attributes import node_attributes
from .breaks import scan_over_steps
from .graph import BFLOAT16, FLOAT, FLOAT16, INT32, Graph, NoOnnxNodeError, Value

Arguments = dict[str, Any]  # all of a call's, by their names in the schema

_OP_TYPES = ("LSTM", "GRU", "RNN")
_FLAGS = ("resets", "mask")
_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_TORCH_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _recurrent_node(
    g: Graph,
    op_type: str,
    dtype: int | None,
    inputs: dict[str, Value | None],
    keywords: dict[str, Any],
    hidden_size: int,
) -> list[Value]:
    """One time-major node. `inputs` are in the node's order, and end with those that it lacks."""
    # ONNX Runtime has no bfloat16 node, and the operators compute that type in float32 too.
    widen = dtype == BFLOAT16
    inputs = {
        name: g.node("Cast", value, to=FLOAT)
        if widen and value is not None and name not in ("sequence_lens", *_FLAGS)
        else value
        for name, value in inputs.items()
    }

    def attributes(only: int | None = None) -> dict[str, Any]:
        return node_attributes(op_type, keywords, only) | {"hidden_size": hidden_size}

    # h is the projection of a plain LSTM's, so R can absorb that, unless h starts elsewhere.
    projection = inputs.get("projection")
    folds = projection is not None and inputs["initial_h"] is None and dtype != FLOAT16
    if folds:
        inputs |= {"R": g.node("MatMul", inputs["R"], projection), "projection": None}
    if any(inputs.get(name) is not None for name in (*_FLAGS, "projection")):
        results = scan_over_steps(
            g, op_type, inputs, attributes, _RUNS_BACKWARD[keywords["direction"]]
        )
    else:
        values = list(inputs.values())
        while values[-1] is None:
            values.pop()
        results = g.node(op_type, *values, outputs=3 if op_type == "LSTM" else 2, **attributes())
    if folds:
        y, h, c = results
        by_column = g.transpose(projection, 0, 2, 1)
        results = [g.node("MatMul", y, by_column), g.node("MatMul", h, by_column), c]
    return [g.node("Cast", result, to=BFLOAT16) if widen else result for result in results]


def _int32(g: Graph, lengths: Value | None) -> Value | None:
    if lengths is None or g.dtype(lengths) == INT32:
        return lengths
    return g.node("Cast", lengths, to=INT32)


def _hidden_size(g: Graph, name: str, weights: Value) -> int:
    size = g.last_size(weights)
    if size is None:
        raise NoOnnxNodeError(
            f"the last axis of {name} must have a fixed size, which becomes the ONNX node's "
            "hidden_size, got a dynamic or unknown one"
        )
    return size


def _onnx_layer(op_type: str, g: Graph, arguments: Arguments) -> Sequence[Value]:
    names = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P", *_FLAGS)
    inputs = {name: arguments.get(name) for name in names}
    inputs["sequence_lens"] = _int32(g, inputs["sequence_lens"])
    batch_first = arguments["layout"] == 1  # which ONNX Runtime refuses
    if batch_first:
        for name in ("X", "initial_h", "initial_c"):
            inputs[name] = g.transpose(inputs[name], 1, 0, 2)
        inputs |= {name: g.transpose(inputs[name], 1, 0) for name in _FLAGS}

    hidden = arguments["hidden_size"] or _hidden_size(g, "R", arguments["R"])
    y, *states = _recurrent_node(g, op_type, g.dtype(arguments["X"]), inputs, arguments, hidden)
    if not arguments["return_sequences"]:
        y = g.take(g.stack(states[:1]), [])  # no steps, and no use of the node's own Y
    if batch_first:
        return [g.transpose(y, 2, 0, 1, 3), *(g.transpose(state, 1, 0, 2) for state in states)]
    return [y, *states]


def _torch_layer(
    g: Graph,
    op_type: str,
    x: Value,
    lengths: Value | None,
    states: list[Value | None],
    directions: list[list[Value]],
    *,
    batch_first: tuple[bool, bool],
    activation: str = "",
    flags: Sequence[Value | None] = (None, None),
    projections: Sequence[Value] = (),
) -> list[Value]:
    """One layer of torch.nn. Each direction lists the weights that it has, as torch.nn does.

    `batch_first` holds the layout of the input, then that of the output.
    """
    square = ("weight_hr", projections[0]) if projections else ("weight_hh", directions[0][1])
    hidden = _hidden_size(g, *square)
    rows = [gate * hidden + unit for gate in _C.torch_gates(op_type) for unit in range(hidden)]

    def reordered(weights: Value) -> Value:
        return weights if op_type == "RNN" else g.take(weights, rows)

    def bias(pair: list[Value]) -> Value:
        given = next(each for each in pair if each is not None)
        zeros = None if all(each is not None for each in pair) else _zeros_like(g, given)
        return g.concat([zeros if each is None else reordered(each) for each in pair])

    has_bias = any(each is not None for each in directions[0][2:])
    inputs = {
        "X": g.transpose(x, 1, 0, 2) if batch_first[0] else x,
        "W": g.stack([reordered(weights[0]) for weights in directions]),
        "R": g.stack([reordered(weights[1]) for weights in directions]),
        "B": g.stack([bias(weights[2:]) for weights in directions]) if has_bias else None,
        "sequence_lens": _int32(g, lengths),
        **dict(zip(("initial_h", "initial_c"), states, strict=False)),
        **{
            name: g.transpose(x, 1, 0) if batch_first[0] else x
            for name, x in zip(_FLAGS, flags, strict=True)
        },
        "projection": g.stack(list(projections)) if projections else None,
    }
    keywords = {
        "direction": "bidirectional" if len(directions) == 2 else "forward",
        "linear_before_reset": op_type == "GRU",
        "activations": activation and f"{activation},{activation}",
    }
    y, *final = _recurrent_node(g, op_type, g.dtype(directions[0][1]), inputs, keywords, hidden)
    y = g.transpose(y, *((2, 0, 1, 3) if batch_first[1] else (0, 2, 1, 3)))
    return [g.node("Reshape", y, g.ints([0, 0, -1])), *final]


def _zeros_like(g: Graph, value: Value) -> Value:
    return g.node("Sub", value, value)


def _nn_layer(op_type: str, g: Graph, arguments: Arguments) -> Sequence[Value]:
    suffixes = ("",) if arguments["weight_ih_reverse"] is None else ("", "_reverse")
    return _torch_layer(
        g,
        op_type,
        arguments["input"],
        arguments["lengths"],
        [arguments["h_0"], arguments.get("c_0")],
        [[arguments[name + suffix] for name in _TORCH_WEIGHTS] for suffix in suffixes],
        batch_first=(arguments["batch_first"], arguments["batch_first"]),
        activation=arguments.get("nonlinearity", ""),
        flags=[arguments[name] for name in _FLAGS],
        projections=[x for s in suffixes if (x := arguments.get(f"weight_hr{s}")) is not None],
    )


def _nn_cell(op_type: str, g: Graph, arguments: Arguments) -> Sequence[Value]:
    x, *states = (
        None if (value := arguments.get(name)) is None else g.stack([value])
        for name in ("input", "h_0", "c_0")
    )
    weights = [arguments[name] for name in _TORCH_WEIGHTS]
    _, *finals = _torch_layer(
        g,
        op_type,
        x,
        None,
        states,
        [weights],
        batch_first=(False, False),
        activation=arguments.get("nonlinearity", ""),
    )
    return [g.node("Gather", state, g.constant(torch.tensor(0)), axis=0) for state in finals]


def _inference_lstm(g: Graph, arguments: Arguments) -> Sequence[Value]:
    y, h0, c0, *weights = arguments["input_list"]
    layers, batch_first = arguments["num_layers"], arguments["batch_first"]
    count, each = 2 if arguments["bidirectional"] else 1, 4 if arguments["has_biases"] else 2
    hidden, cell = [], []
    for layer in range(layers):
        own = range(layer * count, (layer + 1) * count)
        y, h, c = _torch_layer(
            g,
            "LSTM",
            y,
            None,
            [state if layers == 1 else g.take(state, own) for state in (h0, c0)],
            [weights[i * each : (i + 1) * each] for i in own],
            batch_first=(batch_first and layer == 0, batch_first and layer == layers - 1),
        )
        hidden.append(h)
        cell.append(c)
    return [y, g.concat(hidden), g.concat(cell)]


def _refuse(name: str, g: Graph, arguments: Arguments) -> NoReturn:
    raise NoOnnxNodeError(
        f"onnxrnn::{name} cannot be exported: it has no ONNX node. Save the model with "
        "torch.export or TorchScript instead."
    )


def _refuse_packed(g: Graph, arguments: Arguments) -> NoReturn:
    raise NoOnnxNodeError(
        "packed weights cannot be exported to ONNX: export the module before it is frozen, "
        "or a quantised model after converting it with trainable=True"
    )


def _refuse_program(g: Graph, arguments: Arguments) -> NoReturn:
    raise NoOnnxNodeError(
        "a fused module cannot be exported to ONNX: export the module that was given to fuse"
    )


TRANSLATIONS: dict[str, Callable[[Graph, Arguments], Sequence[Value]]] = {
    **{op_type.lower(): partial(_onnx_layer, op_type) for op_type in _OP_TYPES},
    **{f"nn_{op_type.lower()}": partial(_nn_layer, op_type) for op_type in _OP_TYPES},
    **{f"nn_{op_type.lower()}_cell": partial(_nn_cell, op_type) for op_type in _OP_TYPES},
    "inference_lstm": _inference_lstm,
    **{name: partial(_refuse, name) for name in ("extended_lstm", "sru")},
    **dict.fromkeys(("_packed_lstm", "_packed_rnn", "_packed_feedforward"), _refuse_packed),
    "_run_program": _refuse_program,
}
