"""Valid calls of every operator in one form, so that a test can cover them all."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from support.samples import make_busy_call, make_call

LENGTHS = ("sequence_lens", "lengths")
# Attributes at whose bounds the slope jumps, so that rounding can change a gradient by much.
_KINKS = ("clip", "cell_clip", "projection_clip", "nonlinearity")


@dataclass(frozen=True, repr=False)
class Case:
    """A call of `torch.ops.onnxrnn.<op>`. The first input is the sequence.

    `axes` has a letter for each axis of each input: T time, N row, and a dot for any other.
    `output_axes` has the same for the outputs.
    """

    op: str
    inputs: dict
    attributes: dict
    axes: dict
    output_axes: tuple

    def __repr__(self):
        shapes = {name: tuple(tensor.shape) for name, tensor in self.inputs.items()}
        return f"Case({self.op}, {shapes}, {self.attributes})"

    @property
    def operator(self):
        return getattr(torch.ops.onnxrnn, self.op).default

    @property
    def x_name(self):
        return next(iter(self.inputs))

    @property
    def lengths_name(self):
        return next((name for name in LENGTHS if name in self.inputs), None)

    @property
    def float_names(self):
        return [name for name in self.inputs if name not in LENGTHS]

    @property
    def weight_names(self):
        return [name for name in self.inputs if "N" not in self.axes[name]]

    def with_inputs(self, **inputs):
        return replace(self, inputs=self.inputs | inputs)

    def with_attributes(self, **attributes):
        return replace(self, attributes=self.attributes | attributes)

    def with_lengths(self, lengths):
        return self.with_inputs(**{self.lengths_name: torch.tensor(lengths)})

    def without_lengths(self):
        return replace(self, inputs={name: self.inputs[name] for name in self.float_names})

    def smooth(self):
        return replace(
            self, attributes={k: v for k, v in self.attributes.items() if k not in _KINKS}
        )

    def rounded(self, dtype):
        """The same call on values that `dtype` holds exactly."""
        return self.with_inputs(**{n: self.inputs[n].to(dtype).double() for n in self.float_names})

    def tensors(self, dtype=torch.float32, device="cpu", grad=()):
        """Fresh inputs, by name. `grad` names those that require a gradient, or is True for all."""
        grad = self.float_names if grad is True else grad
        return {
            name: tensor.to(
                device, tensor.dtype if name in LENGTHS else dtype, copy=True
            ).requires_grad_(name in grad)
            for name, tensor in self.inputs.items()
        }

    def keywords(self, tensors):
        """The operator's arguments, all by name."""
        if self.op == "inference_lstm":
            return {"input_list": list(tensors.values()), **self.attributes}
        absent = dict.fromkeys(_REQUIRED_BUT_NULLABLE.get(self.op, ()))
        return absent | tensors | self.attributes

    def split_arguments(self, tensors):
        """The positional arguments and the keywords, as the schema divides them."""
        given = self.keywords(tensors)
        positional = [a for a in self.operator._schema.arguments if not a.kwarg_only]
        return tuple(given.pop(a.name, a.default_value) for a in positional), given

    def apply(self, tensors):
        return self.operator(**self.keywords(tensors))

    def run(self, dtype=torch.float32):
        return self.apply(self.tensors(dtype))

    def function_of(self, names, tensors):
        """The call as a function of the inputs `names`, with the others fixed at `tensors`."""
        return lambda *values: self.apply(tensors | dict(zip(names, values, strict=True)))

    def padding(self):
        """A mask of the sequence's padding."""
        x, axes = self.inputs[self.x_name], self.axes[self.x_name]
        mask = torch.arange(x.shape[axes.index("T")])[:, None] >= self.inputs[self.lengths_name]
        return (mask if axes.startswith("T") else mask.T)[..., None].expand_as(x)


_REQUIRED_BUT_NULLABLE = {
    "nn_lstm": ("lengths", "h_0", "c_0"),
    "nn_gru": ("lengths", "h_0"),
    "nn_rnn": ("lengths", "h_0"),
}


def from_call(call):
    """The `Case` for a `support.samples.Call`."""
    x, y, state = (
        ("NT.", "NT..", "N..") if call.attributes.get("layout") else ("TN.", "T.N.", ".N.")
    )
    inputs = call.tensors(torch.float64)
    special = {"X": x, "sequence_lens": "N", "initial_h": state, "initial_c": state}
    axes = {name: special.get(name, "." * tensor.ndim) for name, tensor in inputs.items()}
    outputs = (y, state, state) if call.kind == "lstm" else (y, state)
    return Case(call.kind, inputs, call.op_attributes(), axes, outputs)


class _Inputs:
    """Collects seeded inputs whose values are exact in float32."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs, self.axes = {}, {}

    def normal(self, name, shape, scale, axes=None):
        self.inputs[name] = (scale * torch.randn(shape, generator=self.generator)).double()
        self.axes[name] = axes or "." * len(shape)

    def matrix(self, name, *shape):
        self.normal(name, shape, 0.6 / max(shape[-1], 1) ** 0.5)

    def lengths(self, name, T, N):
        self.inputs[name] = torch.randint(min(1, T), T + 1, (N,), generator=self.generator)
        self.inputs[name][N // 2 : N // 2 + 1] = T
        self.axes[name] = "N"

    def case(self, op, output_axes, attributes):
        return Case(op, self.inputs, attributes, self.axes, output_axes)


def _onnx(make, kind, T, N, I, H, seed, **options):
    return from_call(make(kind, T, N, I, H, seed=seed, **options))


def _projected_size(H):
    return (2 * H + 2) // 3


def _nn(op, T, N, I, H, seed, D=1, projected=False, **attributes):
    made, Q = _Inputs(seed), _projected_size(H) if projected else H
    rows = H * {"nn_lstm": 4, "nn_gru": 3, "nn_rnn": 1}[op]
    shape, sequence = ((N, T, I), "NT.") if attributes.get("batch_first") else ((T, N, I), "TN.")
    made.normal("input", shape, 1, sequence)
    made.lengths("lengths", T, N)
    states = {"h_0": Q, "c_0": H} if op == "nn_lstm" else {"h_0": H}
    for name, size in states.items():
        made.normal(name, (D, N, size), 0.5, ".N.")
    for suffix in ("", "_reverse")[:D]:
        made.matrix(f"weight_ih{suffix}", rows, I)
        made.matrix(f"weight_hh{suffix}", rows, Q)
        made.normal(f"bias_ih{suffix}", (rows,), 0.2)
        made.normal(f"bias_hh{suffix}", (rows,), 0.2)
        if projected:
            made.matrix(f"weight_hr{suffix}", Q, H)
    return made.case(op, (sequence, *[".N."] * len(states)), attributes)


def _extended_lstm(T, N, I, H, seed, projected=False, **attributes):
    made, Q = _Inputs(seed), _projected_size(H) if projected else H
    made.normal("X", (T, N, I), 1, "TN.")
    made.matrix("W", 4 * H, I)
    made.matrix("R", 4 * H, Q)
    made.normal("B", (4 * H,), 0.2)
    made.lengths("sequence_lens", T, N)
    made.normal("initial_h", (N, Q), 0.5, "N.")
    made.normal("initial_c", (N, H), 0.5, "N.")
    made.normal("P", (3 * H,), 0.3)
    if projected:
        made.matrix("projection", Q, H)
    return made.case("extended_lstm", ("TN.",) * 3, attributes)


def _sru(T, N, I, H, seed, D=1):
    made = _Inputs(seed)
    made.normal("X", (T, N, D * H), 1, "TN.")
    made.matrix("W", D, 3 * H, D * H)
    made.normal("B", (D, 2 * H), 0.2)
    made.normal("initial_c", (N, D * H), 0.5, "N.")
    made.normal("cell_mask", (N, D * H), 0.7, "N.")
    return made.case("sru", ("TN.",) * 2, {"bidirectional": D == 2})


def _inference_lstm(T, N, I, H, seed, layers=2, D=2):
    """Each input has the name by which errors call it."""
    made = _Inputs(seed)

    def name():
        return f"input_list[{len(made.inputs)}]"

    made.normal(name(), (T, N, I), 1, "TN.")
    for _ in range(2):
        made.normal(name(), (layers * D, N, H), 0.5, ".N.")
    for index in range(layers * D):
        made.matrix(name(), 4 * H, I if index < D else D * H)
        made.matrix(name(), 4 * H, H)
        for _ in range(2):
            made.normal(name(), (4 * H,), 0.2)
    attributes = {
        "num_layers": layers,
        "has_biases": True,
        "batch_first": False,
        "bidirectional": D == 2,
    }
    return made.case("inference_lstm", ("TN.", ".N.", ".N."), attributes)


# Between them they reach every cell, on its usual path and on its general one.
_BUILDERS = {
    "lstm": partial(
        _onnx, make_call, "lstm", optional=["B", "sequence_lens", "initial_h", "initial_c"]
    ),
    "lstm-peepholes": partial(_onnx, make_call, "lstm", direction="reverse"),
    "lstm-busy": partial(_onnx, make_busy_call, "lstm"),
    "gru": partial(_onnx, make_call, "gru", direction="bidirectional"),
    "gru-busy": partial(_onnx, make_busy_call, "gru"),
    "rnn": partial(_onnx, make_call, "rnn"),
    "rnn-busy": partial(_onnx, make_busy_call, "rnn"),
    "nn_lstm": partial(_nn, "nn_lstm", batch_first=True),
    "nn_lstm-projected": partial(_nn, "nn_lstm", D=2, projected=True),
    "nn_gru": partial(_nn, "nn_gru", D=2),
    "nn_rnn": partial(_nn, "nn_rnn", D=2, batch_first=True, nonlinearity="relu"),
    "extended_lstm": partial(_extended_lstm, gate_order="icfo", forget_bias=0.5),
    "extended_lstm-projected": partial(
        _extended_lstm, projected=True, cell_clip=0.625, projection_clip=0.125, return_gates=True
    ),
    "sru": _sru,
    "sru-bidirectional": partial(_sru, D=2),
    "inference_lstm": _inference_lstm,
}
ALL = tuple(_BUILDERS)
TRAINABLE = tuple(name for name in ALL if name != "inference_lstm")
RAGGED = tuple(name for name in TRAINABLE if not name.startswith("sru"))
ONE_FOR_EACH_OP = (
    *("lstm-busy", "gru", "rnn", "nn_lstm-projected", "nn_gru", "nn_rnn"),
    *("extended_lstm-projected", "sru-bidirectional"),
)

ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ("cpu", pytest.param("cuda", marks=ON_A_GPU))

each_case = pytest.mark.parametrize("name", ALL)
each_trainable = pytest.mark.parametrize("name", TRAINABLE)
each_ragged = pytest.mark.parametrize("name", RAGGED)
each_trainable_op = pytest.mark.parametrize("name", ONE_FOR_EACH_OP)


def make_case(name, T=4, N=3, I=5, H=7, seed=0):
    """The case `name` at these sizes. Its lengths are unsorted, at least 1, and one is T."""
    return _BUILDERS[name](T, N, I, H, seed)


@contextmanager
def route(name):
    """Make this thread's CPU calls take a GPU's route: "aten", "portable" or "device"."""
    torch.ops.onnxrnn._force_route(name)
    try:
        yield
    finally:
        torch.ops.onnxrnn._force_route("")
