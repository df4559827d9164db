"""The simple recurrent unit (Lei, Zhang and Artzi 2017), on the `sru` operator."""

import torch
from torch import Tensor

from onnxrnn.nd4j._checks import Checker, input_shape


def sru(
    x: Tensor, W: Tensor, b: Tensor, c0: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run an SRU.

    With x' = x * mask, and z, pf and pr the three parts of the product of W and x':
    f = sigmoid(pf + bf), r = sigmoid(pr + br), c = f * c + (1 - f) * z, and
    h = r * tanh(c) + (1 - r) * x'.

    Args:
        x: The input, [N, K, T].
        W: Weights, [3K, K], in the blocks z, f, r.
        b: bf, then br: [2K] or [1, 2K].
        c0: The first cell state, [N, K].
        mask: Multiplies x at every step, [N, K]. Ones by default.

    Returns:
        Every step's h and c, [N, K, T].
    """
    N, K, _ = input_shape(x, "[N, K, T]")
    check = Checker(x, "N and K come from x, [N, K, T]")
    check.required("W", W, "[3K, K]", [3 * K, K])
    check.required("c0", c0, "[N, K]", [N, K])
    check.optional("mask", mask, "[N, K]", [N, K])
    x = x.permute(2, 0, 1)
    if mask is not None:
        x = x * mask
    h, c = torch.ops.onnxrnn.sru(x, W.unsqueeze(0), _bias_row(check, b, "2K", 2 * K), c0)
    return h.permute(1, 2, 0), c.permute(1, 2, 0)


def sru_cell(x: Tensor, c: Tensor, W: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Run one step of `sru`.

    Args:
        x: The input, [N, K].
        c: The cell state, [N, K].
        W: Weights, [K, 3K], in the blocks z, f, r: the transpose of `sru`'s.
        b: bf, then br: [2K] or [1, 2K].

    Returns:
        The new h and c, [N, K].
    """
    N, K = input_shape(x, "[N, K]")
    check = Checker(x, "N and K come from x")
    check.required("W", W, "[K, 3K]", [K, 3 * K])
    check.required("c", c, "[N, K]", [N, K])
    B = _bias_row(check, b, "2K", 2 * K)
    h, c = torch.ops.onnxrnn.sru(x.unsqueeze(0), W.t().unsqueeze(0), B, c)
    return h.squeeze(0), c.squeeze(0)


def sru_bi(
    x: Tensor, W: Tensor, b: Tensor, c0: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run an SRU whose first K units go forward in time, and whose other K go backward.

    Args:
        x: The input, [T, N, 2K].
        W: Weights, [2K, 6K]. Columns 3u, 3u + 1 and 3u + 2 are z, f and r of unit u.
        b: bf for all 2K units, then br: [4K] or [1, 4K].
        c0: The first cell state, [N, 2K].
        mask: Multiplies x, and also tanh(c), at every step, [N, 2K]. Ones by default.

    Returns:
        Every step's h and c, [T, N, 2K].
    """
    _, N, width = input_shape(x, "[T, N, 2K]")
    K = width // 2
    check = Checker(x, "N and K come from x, whose last dimension must be even")
    check.required("x", x, "[T, N, 2K]", [x.size(0), N, 2 * K])
    check.required("W", W, "[2K, 6K]", [2 * K, 6 * K])
    check.required("c0", c0, "[N, 2K]", [N, 2 * K])
    check.optional("mask", mask, "[N, 2K]", [N, 2 * K])
    B = _bias_row(check, b, "4K", 4 * K).reshape(2, 2, K).transpose(0, 1).flatten(1)
    blocks = W.reshape(width, 2, K, 3).transpose(2, 3).flatten(2).permute(1, 2, 0)
    if mask is not None:
        x = x * mask
    return torch.ops.onnxrnn.sru(x, blocks, B, c0, mask, bidirectional=True)


def _bias_row(check: Checker, b: Tensor, letters: str, size: int) -> Tensor:
    if isinstance(b, Tensor) and b.dim() == 2:
        check.required("b", b, f"[{letters}] or [1, {letters}]", [1, size])
        return b
    check.required("b", b, f"[1, {letters}] or [{letters}]", [size])
    return b.unsqueeze(0)
