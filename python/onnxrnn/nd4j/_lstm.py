"""The projected LSTM and the block LSTM, both on `extended_lstm`."""

import numbers

import torch
from torch import Tensor

from onnxrnn._torch.scripting import is_scripting
from onnxrnn.nd4j._checks import Checker, clip_or_none, input_shape, shape_of

BlockResults = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def lstm(
    x: Tensor,
    h0: Tensor,
    c0: Tensor,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    Wc: Tensor | None = None,
    Wp: Tensor | None = None,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    forget_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Run an LSTM with optional peepholes and projection (Sak et al. 2014).

    Args:
        x: The input, [T, N, I].
        h0: The first hidden state, [N, Q]. Without `Wp`, Q is H.
        c0: The first cell state, [N, H].
        Wx: Input weights, [I, 4H], in the gate order i, f, c, o.
        Wh: Recurrent weights, [Q, 4H].
        b: Biases, [4H].
        Wc: Peepholes, [3H], in the order i, f, o. Those of i and f see the old cell.
        Wp: The projection, [H, Q].
        cell_clip: Clamps the new cell, before the o peephole and tanh. 0 means none.
        proj_clip: Clamps the projection's result, and does nothing without `Wp`. 0 means none.
        forget_bias: Is added to f's pre-activation.

    Returns:
        Every step's h [T, N, Q] and c [T, N, H].
    """
    input_shape(x, "[T, N, I]")
    return _projected(x, h0, c0, "0", Wx, Wh, b, Wc, Wp, cell_clip, proj_clip, forget_bias)


def lstm_cell(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    Wc: Tensor | None = None,
    Wp: Tensor | None = None,
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    forget_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Run one step of `lstm` on x [N, I], and return the new h [N, Q] and c [N, H]."""
    input_shape(x, "[N, I]")
    h, c = _projected(
        x.unsqueeze(0), h, c, "", Wx, Wh, b, Wc, Wp, cell_clip, proj_clip, forget_bias
    )
    return h.squeeze(0), c.squeeze(0)


def _projected(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    state_suffix: str,
    Wx: Tensor,
    Wh: Tensor,
    b: Tensor,
    Wc: Tensor | None,
    Wp: Tensor | None,
    cell_clip: float,
    proj_clip: float,
    forget_bias: float,
) -> tuple[Tensor, Tensor]:
    _, N, I = x.shape
    rows, columns = shape_of("Wh", Wh, "[Q, 4H]")
    H = columns // 4
    Q = H if Wp is None else rows
    check = Checker(x, "N and I come from x, H and Q from Wh; without Wp, Q is H")
    check.required("Wh", Wh, "[Q, 4H]", [Q, 4 * H])
    check.required("Wx", Wx, "[I, 4H]", [I, 4 * H])
    check.required("b", b, "[4H]", [4 * H])
    check.optional("Wc", Wc, "[3H]", [3 * H])
    check.optional("Wp", Wp, "[H, Q]", [H, Q])
    check.required("h" + state_suffix, h, "[N, Q]", [N, Q])
    check.required("c" + state_suffix, c, "[N, H]", [N, H])
    projection_clip = clip_or_none("proj_clip", proj_clip)
    return torch.ops.onnxrnn.extended_lstm(
        x,
        Wx.t(),
        Wh.t(),
        b,
        None,
        h,
        c,
        Wc,
        None if Wp is None else Wp.t(),
        gate_order="ifco",
        forget_bias=forget_bias,
        cell_clip=clip_or_none("cell_clip", cell_clip),
        projection_clip=None if Wp is None else projection_clip,
    )[:2]


def lstm_block(
    x: Tensor,
    c0: Tensor,
    h0: Tensor,
    W: Tensor,
    b: Tensor,
    Wci: Tensor | None = None,
    Wcf: Tensor | None = None,
    Wco: Tensor | None = None,
    forget_bias: float = 0.0,
    cell_clip: float = 0.0,
    max_length: int | None = None,
    data_format: str = "TNS",
) -> BlockResults:
    """Run TensorFlow's block LSTM, and return its gates as well as its states.

    Args:
        x: The input, with I features, laid out as `data_format` says.
        c0: The first cell state, [N, H].
        h0: The first hidden state, [N, H].
        W: Weights over concat(x, h), [I+H, 4H], in the gate order i, z (block input), f, o.
        b: Biases, [4H].
        Wci: The input gate's peephole, [H]. Each peephole is zeros by default.
        Wcf: The forget gate's peephole, [H].
        Wco: The output gate's peephole, [H].
        forget_bias: Is added to f's pre-activation.
        cell_clip: Clamps the new cell, before the o peephole and tanh. 0 means none.
        max_length: From this step on, x is not read and every output is 0. It may exceed T.
        data_format: "TNS" for [T, N, size], "NST" for [N, size, T] or "NTS" for [N, T, size].

    Returns:
        Every step's i, c, f, o, z, tanh(c) and h, with H features, laid out as x is. The gates are
        taken after their activations.
    """
    if data_format == "TNS":
        letters, inward, outward = "[T, N, I]", [0, 1, 2], [0, 1, 2]
    elif data_format == "NTS":
        letters, inward, outward = "[N, T, I]", [1, 0, 2], [1, 0, 2]
    elif data_format == "NST":
        letters, inward, outward = "[N, I, T]", [2, 0, 1], [1, 2, 0]
    else:
        raise ValueError(f"data_format must be 'TNS', 'NST' or 'NTS', got '{data_format}'")
    input_shape(x, letters)
    x = x.permute(inward)
    lengths = None if max_length is None else _equal_lengths(x, max_length)
    parts = _block(x, lengths, c0, h0, "0", W, b, Wci, Wcf, Wco, forget_bias, cell_clip)
    i, c, f, o, z, tanh_c, h = [part.permute(outward) for part in parts]
    return i, c, f, o, z, tanh_c, h


def lstm_block_cell(
    x: Tensor,
    c: Tensor,
    h: Tensor,
    W: Tensor,
    b: Tensor,
    Wci: Tensor | None = None,
    Wcf: Tensor | None = None,
    Wco: Tensor | None = None,
    forget_bias: float = 0.0,
    cell_clip: float = 0.0,
) -> BlockResults:
    """Run one step of `lstm_block` on x [N, I], and return i, c, f, o, z, tanh(c) and h [N, H]."""
    input_shape(x, "[N, I]")
    parts = _block(x.unsqueeze(0), None, c, h, "", W, b, Wci, Wcf, Wco, forget_bias, cell_clip)
    i, c, f, o, z, tanh_c, h = [part.squeeze(0) for part in parts]
    return i, c, f, o, z, tanh_c, h


def _equal_lengths(x: Tensor, max_length: int) -> Tensor:
    if not is_scripting():  # noqa: SIM102
        if not isinstance(max_length, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"max_length must be an int, got {type(max_length).__name__}")
    if max_length < 0:
        raise ValueError(f"max_length must be at least 0, got {max_length}")
    # The minimum is taken on a tensor, as comparing with T would tie an export to one side of it.
    return torch.full([x.size(1)], x.size(0), dtype=torch.int64, device="cpu").clamp(max=max_length)


def _block(
    x: Tensor,
    lengths: Tensor | None,
    c: Tensor,
    h: Tensor,
    state_suffix: str,
    W: Tensor,
    b: Tensor,
    Wci: Tensor | None,
    Wcf: Tensor | None,
    Wco: Tensor | None,
    forget_bias: float,
    cell_clip: float,
) -> list[Tensor]:
    _, N, I = x.shape
    H = shape_of("W", W, "[I+H, 4H]")[1] // 4
    check = Checker(x, "N and I come from x, H from W's columns")
    check.required("W", W, "[I+H, 4H]", [I + H, 4 * H])
    check.required("b", b, "[4H]", [4 * H])
    check.required("c" + state_suffix, c, "[N, H]", [N, H])
    check.required("h" + state_suffix, h, "[N, H]", [N, H])
    check.optional("Wci", Wci, "[H]", [H])
    check.optional("Wcf", Wcf, "[H]", [H])
    check.optional("Wco", Wco, "[H]", [H])
    peepholes: Tensor | None = None
    if Wci is not None or Wcf is not None or Wco is not None:
        peepholes = torch.cat([b.new_zeros([H]) if p is None else p for p in [Wci, Wcf, Wco]])
    hs, cs, gates = torch.ops.onnxrnn.extended_lstm(
        x,
        W[:I].t(),
        W[I:].t(),
        b,
        lengths,
        h,
        c,
        peepholes,
        gate_order="icfo",
        forget_bias=forget_bias,
        cell_clip=clip_or_none("cell_clip", cell_clip),
        return_gates=True,
    )
    # Unlike chunk's, these views may be changed in place under autograd.
    i, o, f, z, tanh_c = [gates.narrow(2, block * H, H) for block in range(5)]
    return [i, cs, f, o, z, tanh_c, hs]
