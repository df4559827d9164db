"""Valid calls of the three layers, and the check of a result against the NumPy model."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import onnxrnn

from . import reference

KINDS = ("lstm", "gru", "rnn")
DIRECTIONS = ("forward", "reverse", "bidirectional")
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FLAGS = {"lstm": "input_forget", "gru": "linear_before_reset"}
_SHARED_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h")
INPUTS = {"lstm": (*_SHARED_INPUTS, "initial_c", "P"), "gru": _SHARED_INPUTS, "rnn": _SHARED_INPUTS}
OUTPUTS = {"lstm": ("Y", "Y_h", "Y_c"), "gru": ("Y", "Y_h"), "rnn": ("Y", "Y_h")}

# Error allowed in the arithmetic, as a share of an output's largest magnitude (or of 1): about
# 100 roundings in float32. The half types compute in float32, so they add one final rounding.
_ARITHMETIC_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5}


@dataclass(frozen=True, repr=False)
class Call:
    """The arguments of `onnxrnn.<kind>`: the inputs given, as NumPy arrays, and the attributes."""

    kind: str
    inputs: dict
    attributes: dict

    def __repr__(self):
        shapes = {name: array.shape for name, array in self.inputs.items()}
        return f"Call({self.kind}, {shapes}, {self.attributes})"

    def with_inputs(self, **inputs):
        """A copy with these inputs replaced. None leaves one out."""
        merged = self.inputs | inputs
        return replace(self, inputs={k: np.asarray(v) for k, v in merged.items() if v is not None})

    def with_attributes(self, **attributes):
        return replace(self, attributes=self.attributes | attributes)

    def tensors(self, dtype=torch.float32, device="cpu"):
        """Fresh tensors for the inputs, by name, in the operator's order."""
        return {
            name: torch.tensor(
                self.inputs[name], dtype=None if name == "sequence_lens" else dtype, device=device
            )
            for name in INPUTS[self.kind]
            if name in self.inputs
        }

    def op_attributes(self):
        """The attributes as `torch.ops.onnxrnn.<kind>` takes them."""
        return {k: ",".join(v) if k == "activations" else v for k, v in self.attributes.items()}

    def apply(self, tensors):
        return getattr(onnxrnn, self.kind)(**tensors, **self.attributes)

    def run(self, dtype=torch.float32):
        return self.apply(self.tensors(dtype))

    def expected(self, dtype=torch.float64, **options):
        """The NumPy model's outputs, for the inputs as `dtype` holds them."""
        inputs = {
            name: (tensor.double() if tensor.is_floating_point() else tensor).numpy()
            for name, tensor in self.tensors(dtype).items()
        }
        return reference.run(self.kind, **inputs, **self.attributes, **options)

    def may_round(self, dtype):
        """Whether a processor with bfloat16 products rounds this call's operands for them."""
        rows = self.inputs["X"].shape[1 - self.attributes.get("layout", 0)]
        return dtype == torch.bfloat16 and rows >= 4 and self.inputs["R"].shape[-1] >= 32

    def check(self, dtype=torch.float32):
        """Run the operator, and assert that it agrees with the NumPy model."""
        outputs = self.run(dtype)
        assert [output.dtype for output in outputs] == [dtype] * len(OUTPUTS[self.kind])
        expected, allowance = self.expected(dtype), 0
        if self.may_round(dtype):
            # Near a tie, the processor and the model round h differently.
            pairs = zip(self.expected(dtype, rounds_h=True), expected, strict=True)
            allowance = 2 * max(np.abs(a - b).max(initial=0) for a, b in pairs)
        assert_matches(outputs, expected, allowance)

    def is_well_conditioned(self, dtype=torch.float64):
        """False if the states blow up, or rounding could flip a threshold or grow too much."""
        nudge, largest_gain, largest_value = 4e-6, 50, 100
        exact = self.expected(dtype)
        if not all(np.all(np.abs(output) < largest_value) for output in exact):
            return False
        return all(
            np.all(np.abs(moved - output) <= largest_gain * nudge * _magnitude(output))
            for sign in (1, -1)
            for moved, output in zip(self.expected(dtype, nudge=sign * nudge), exact, strict=True)
        )


def make_call(kind, T=4, N=3, I=5, H=7, *, optional=None, seed=0, **attributes):
    """A random call. `optional` names the optional inputs to give; by default, all of them.

    The values are exact in float32. The lengths are unsorted, at least 1, and one of them is T.
    """
    rng = np.random.default_rng(seed)
    D = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = reference.GATES[kind] * H
    batch_first = attributes.get("layout", 0) == 1
    state = (N, D, H) if batch_first else (D, N, H)

    def normal(shape, scale):
        return (scale * rng.standard_normal(shape)).astype(np.float32).astype(np.float64)

    lengths = rng.integers(min(1, T), T + 1, N).astype(np.int32)
    lengths[N // 2 : N // 2 + 1] = T
    inputs = {
        "X": normal((N, T, I) if batch_first else (T, N, I), 1),
        "W": normal((D, rows, I), 0.7 / max(I, 1) ** 0.5),
        "R": normal((D, rows, H), 0.5 / max(H, 1) ** 0.5),
        "B": normal((D, 2 * rows), 0.2),
        "sequence_lens": lengths,
        "initial_h": normal(state, 0.5),
        "initial_c": normal(state, 0.5),
        "P": normal((D, 3 * H), 0.3),
    }
    wanted = INPUTS[kind] if optional is None else ("X", "W", "R", *optional)
    return Call(kind, {name: inputs[name] for name in INPUTS[kind] if name in wanted}, attributes)


def make_busy_call(kind, *sizes, **options):
    """A call with every input, and every attribute off its default. It is smooth but for `clip`."""
    activations = {
        "lstm": ["Sigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Elu", "Tanh"],
        "gru": ["Sigmoid", "ScaledTanh", "Sigmoid", "Elu"],
        "rnn": ["ScaledTanh", "Elu"],
    }
    attributes = {
        "direction": "bidirectional",
        "layout": 1,
        "activations": activations[kind],
        "activation_alpha": [0.75, 1.0],
        "activation_beta": [1.25],
        "clip": 1.5,
    }
    if kind in FLAGS:
        attributes[FLAGS[kind]] = True
    return make_call(kind, *sizes, **(attributes | options))


def _magnitude(array):
    return np.abs(array[np.isfinite(array)]).max(initial=1.0)


def assert_matches(outputs, expected, allowance=0):
    """Assert that tensors equal NumPy arrays, NaNs included, as closely as their dtype allows."""
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    assert len(outputs) == len(expected)
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        wanted = np.asarray(wanted, np.float64)
        is_half = output.dtype not in _ARITHMETIC_ERROR
        np.testing.assert_allclose(
            output.detach().cpu().double().numpy(),
            wanted,
            rtol=torch.finfo(output.dtype).eps / 2 if is_half else 0,
            atol=_ARITHMETIC_ERROR[torch.float32 if is_half else output.dtype] * _magnitude(wanted)
            + allowance,
            err_msg=f"output {index}",
            strict=True,
        )
