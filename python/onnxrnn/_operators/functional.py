"""Typed functions over the operators.

TorchScript compiles these as they stand, which is why no argument is keyword-only.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from onnxrnn._torch.scripting import is_scripting


def join_activations(activations: list[str] | None) -> str:
    if activations is None:
        return ""
    if not is_scripting():  # noqa: SIM102
        # A set has no order, and the loop below would use up an iterator.
        if isinstance(activations, str) or not isinstance(activations, Sequence):
            kind = type(activations).__name__
            raise TypeError(f"activations must be a list of names, got the {kind} {activations}")
    for name in activations:
        if not isinstance(name, str):
            raise TypeError(f"activations must be a list of names, got the item {name}")
        if name == "" or name.find(",") >= 0:
            raise ValueError(f"each item of activations must be one name, got '{name}'")
    return ",".join(activations)


def lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    P: Tensor | None = None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    input_forget: bool = False,
    return_sequences: bool = True,
    resets: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run ONNX's LSTM over a batch of sequences.

    T is the number of steps, N the batch, I the input size, H the hidden size and D the number of
    directions. Pass `hidden_size` and the arguments after it by keyword.

    Args:
        X: The input, [T, N, I], in float32, float64, float16 or bfloat16.
        W: Input weights, [D, 4H, I], in the gate order i, o, f, c.
        R: Recurrent weights, [D, 4H, H].
        B: W's biases, then R's, [D, 8H]. Zeros by default.
        sequence_lens: Each row's length, [N], int32 or int64, in [0, T]. T by default.
        initial_h: The first hidden state, [D, N, H]. Zeros by default.
        initial_c: The first cell state, [D, N, H]. Zeros by default.
        P: Peephole weights, [D, 3H], in the order i, o, f. Zeros by default.
        hidden_size: H. It is taken from R, and checked if given.
        direction: "forward", "reverse" or "bidirectional".
        layout: 1 puts the batch first: X [N, T, I], Y [N, T, D, H] and every state [N, D, H].
        activations: f, g and h for each direction, in any letter case, out of Relu, Tanh, Sigmoid,
            Affine, LeakyRelu, ThresholdedRelu, ScaledTanh, HardSigmoid, Elu, Softsign and
            Softplus. Sigmoid, Tanh, Tanh by default.
        activation_alpha: Consumed in order by the activations that take an alpha.
        activation_beta: Consumed in order by the activations that take a beta.
        clip: Bounds each gate's pre-activation to [-clip, clip]. The cell is never clipped.
        input_forget: Couples the forget gate to the input gate: f = 1 - i.
        return_sequences: If false, Y has no time steps, and memory does not grow with T.
        resets: Bool, [T, N], or [N, T] with layout 1. True starts a new segment, which runs as a
            sequence of its own from zero states.
        mask: The same shape. False skips a step: X is not read, the states are carried over, and
            Y repeats h.

    Returns:
        Y [T, D, N, H], which is 0 past a row's length, and the last states Y_h and Y_c [D, N, H],
        which are 0 for a row of length 0.

    Raises:
        RuntimeError: An argument has the wrong shape, dtype or value.
    """
    return torch.ops.onnxrnn.lstm(
        X,
        W,
        R,
        B,
        sequence_lens,
        initial_h,
        initial_c,
        P,
        hidden_size=hidden_size,
        direction=direction,
        layout=layout,
        activations=join_activations(activations),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        input_forget=input_forget,
        return_sequences=return_sequences,
        resets=resets,
        mask=mask,
    )


def gru(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    linear_before_reset: bool = False,
    return_sequences: bool = True,
    resets: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run ONNX's GRU over a batch of sequences.

    Sizes and the arguments not listed here are as in `lstm`.

    Args:
        X: The input, [T, N, I].
        W: Input weights, [D, 3H, I], in the gate order z, r, h.
        R: Recurrent weights, [D, 3H, H].
        B: W's biases, then R's, [D, 6H]. Zeros by default.
        activations: f and g for each direction. Sigmoid, Tanh by default.
        linear_before_reset: Applies the reset gate after the product with R, as `torch.nn.GRU`
            does, and not before it.

    Returns:
        Y [T, D, N, H] and the last state Y_h [D, N, H].

    Raises:
        RuntimeError: An argument has the wrong shape, dtype or value.
    """
    return torch.ops.onnxrnn.gru(
        X,
        W,
        R,
        B,
        sequence_lens,
        initial_h,
        hidden_size=hidden_size,
        direction=direction,
        layout=layout,
        activations=join_activations(activations),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        linear_before_reset=linear_before_reset,
        return_sequences=return_sequences,
        resets=resets,
        mask=mask,
    )


def rnn(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: list[str] | None = None,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    clip: float | None = None,
    return_sequences: bool = True,
    resets: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run ONNX's RNN over a batch of sequences.

    Sizes and the arguments not listed here are as in `lstm`.

    Args:
        X: The input, [T, N, I].
        W: Input weights, [D, H, I].
        R: Recurrent weights, [D, H, H].
        B: W's biases, then R's, [D, 2H]. Zeros by default.
        activations: One for each direction. Tanh by default.
        activation_alpha: As in `lstm`, but a list of D values holds one for each direction.
        activation_beta: Likewise.

    Returns:
        Y [T, D, N, H] and the last state Y_h [D, N, H].

    Raises:
        RuntimeError: An argument has the wrong shape, dtype or value.
    """
    return torch.ops.onnxrnn.rnn(
        X,
        W,
        R,
        B,
        sequence_lens,
        initial_h,
        hidden_size=hidden_size,
        direction=direction,
        layout=layout,
        activations=join_activations(activations),
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        clip=clip,
        return_sequences=return_sequences,
        resets=resets,
        mask=mask,
    )
