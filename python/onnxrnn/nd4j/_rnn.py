"""libnd4j's four simple RNNs: h = tanh(x Wx + h Wh + b[:H] + b[H:])."""

import torch
from torch import Tensor

from onnxrnn.nd4j._checks import Checker, input_shape, shape_of


def static_rnn(
    x: Tensor,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    h0: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run a simple RNN: h = tanh(x Wx + h Wh + b[:H] + b[H:]).

    Args:
        x: The input, [T, N, I].
        Wx: Input weights, [I, H].
        Wh: Recurrent weights, [H, H].
        b: Two biases, [2H].
        h0: The first hidden state, [N, H]. Zeros by default.
        lengths: Each row's length, [N], int32 or int64, in [0, T]. T by default.

    Returns:
        Every step's h [T, N, H], which is 0 past a row's length, and the final h [N, H], which is
        0 for a row of length 0.
    """
    return _forward(x, Wx, Wh, b, h0, lengths, False, "")


def dynamic_rnn(
    x: Tensor,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    h0: Tensor | None = None,
    lengths: Tensor | None = None,
    time_major: bool = False,
) -> tuple[Tensor, Tensor]:
    """`static_rnn`, but x is [N, T, I] and every step's h [N, T, H] unless `time_major`."""
    return _forward(x, Wx, Wh, b, h0, lengths, not time_major, "")


def static_bidirectional_rnn(
    x: Tensor,
    Wx_fw: Tensor,
    Wh_fw: Tensor,
    b_fw: Tensor,
    Wx_bw: Tensor,
    Wh_bw: Tensor,
    b_bw: Tensor,
    h0_fw: Tensor | None = None,
    h0_bw: Tensor | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run `static_rnn` in both directions, which may have different hidden sizes.

    The backward direction starts at each row's length - 1.

    Returns:
        Both directions' h concatenated, [T, N, H_fw + H_bw], the final forward h and the final
        backward h.
    """
    h_fw, h_bw, final_fw, final_bw = dynamic_bidirectional_rnn(
        x, Wx_fw, Wh_fw, b_fw, Wx_bw, Wh_bw, b_bw, h0_fw, h0_bw, lengths, time_major=True
    )
    return torch.cat([h_fw, h_bw], 2), final_fw, final_bw


def dynamic_bidirectional_rnn(
    x: Tensor,
    Wx_fw: Tensor,
    Wh_fw: Tensor,
    b_fw: Tensor,
    Wx_bw: Tensor,
    Wh_bw: Tensor,
    b_bw: Tensor,
    h0_fw: Tensor | None = None,
    h0_bw: Tensor | None = None,
    lengths: Tensor | None = None,
    time_major: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run `dynamic_rnn` in both directions, which may have different hidden sizes.

    The backward direction starts at each row's length - 1.

    Returns:
        The forward h and the backward h, laid out as x is, the final forward h and the final
        backward h.
    """
    batch_first = not time_major
    # This runs first, so that its operator reports wrong lengths, under the name `lengths`.
    h_fw, final_fw = _forward(x, Wx_fw, Wh_fw, b_fw, h0_fw, lengths, batch_first, "_fw")
    _check(x, Wx_bw, Wh_bw, b_bw, h0_bw, batch_first, "_bw")
    axis = 1 if batch_first else 0  # of the direction, in a state
    h_bw, final_bw = torch.ops.onnxrnn.rnn(
        x,
        Wx_bw.t().unsqueeze(0),
        Wh_bw.t().unsqueeze(0),
        b_bw.unsqueeze(0),
        lengths,
        None if h0_bw is None else h0_bw.unsqueeze(axis),
        direction="reverse",
        layout=axis,
    )
    return h_fw, h_bw.squeeze(axis + 1), final_fw, final_bw.squeeze(axis)


def _check(
    x: Tensor, Wx: Tensor, Wh: Tensor, b: Tensor, h0: Tensor | None, batch_first: bool, suffix: str
) -> None:
    letters = "[N, T, I]" if batch_first else "[T, N, I]"
    shape = input_shape(x, letters)
    N, I = shape[0 if batch_first else 1], shape[2]
    H = shape_of("Wh" + suffix, Wh, "[H, H]")[0]
    check = Checker(x, f"N and I come from x, {letters}, and H from Wh{suffix}")
    check.required("Wh" + suffix, Wh, "[H, H]", [H, H])
    check.required("Wx" + suffix, Wx, "[I, H]", [I, H])
    check.required("b" + suffix, b, "[2H]", [2 * H])
    check.optional("h0" + suffix, h0, "[N, H]", [N, H])


def _forward(
    x: Tensor,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    h0: Tensor | None,
    lengths: Tensor | None,
    batch_first: bool,
    suffix: str,
) -> tuple[Tensor, Tensor]:
    _check(x, Wx, Wh, b, h0, batch_first, suffix)
    H = Wh.size(0)
    state = None if h0 is None else h0.unsqueeze(0)
    h, final = torch.ops.onnxrnn.nn_rnn(
        x, lengths, state, Wx.t(), Wh.t(), b[:H], b[H:], batch_first=batch_first
    )
    return h, final.squeeze(0)
