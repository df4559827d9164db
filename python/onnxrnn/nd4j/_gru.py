"""libnd4j's GRU, which applies the reset gate before the product, as ONNX's does by default."""

import torch
from torch import Tensor

from onnxrnn.nd4j._checks import Checker, input_shape, shape_of


def gru(x: Tensor, h0: Tensor, Wx: Tensor, Wh: Tensor, b: Tensor) -> Tensor:
    """Run the GRU of `gru_cell` over a sequence.

    Args:
        x: The input, [T, N, I].
        h0: The first hidden state, [N, H].
        Wx: Input weights, [I, 3H], in the gate order r, u, c.
        Wh: Recurrent weights, [H, 3H].
        b: Biases, [3H].

    Returns:
        Every step's h, [T, N, H].
    """
    _, N, I = input_shape(x, "[T, N, I]")
    H = shape_of("Wh", Wh, "[H, 3H]")[0]
    check = Checker(x, "N and I come from x, H from Wh's rows")
    check.required("Wh", Wh, "[H, 3H]", [H, 3 * H])
    check.required("Wx", Wx, "[I, 3H]", [I, 3 * H])
    check.required("b", b, "[3H]", [3 * H])
    check.required("h0", h0, "[N, H]", [N, H])
    W = _in_onnx_order(Wx).t().unsqueeze(0)
    R = _in_onnx_order(Wh).t().unsqueeze(0)
    B = torch.cat([_in_onnx_order(b), torch.zeros_like(b)]).unsqueeze(0)
    return torch.ops.onnxrnn.gru(x, W, R, B, None, h0.unsqueeze(0))[0].squeeze(1)


def _in_onnx_order(weights: Tensor) -> Tensor:
    r, u, c = weights.chunk(3, -1)
    return torch.cat([u, r, c], -1)


def gru_cell(
    x: Tensor, h: Tensor, Wru: Tensor, Wc: Tensor, bru: Tensor, bc: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run one step of a GRU, and return its gates as well as its state.

    Args:
        x: The input, [N, I].
        h: The hidden state, [N, H].
        Wru: The gates' weights over concat(x, h), [I+H, 2H]: reset r, then update u.
        Wc: The candidate's weights over concat(x, r * h), [I+H, H].
        bru: The gates' biases, [2H].
        bc: The candidate's bias, [H].

    Returns:
        r, u, the candidate c, and the new state u * h + (1 - u) * c, each [N, H].
    """
    N, I = input_shape(x, "[N, I]")
    H = shape_of("Wc", Wc, "[I+H, H]")[1]
    check = Checker(x, "N and I come from x, H from Wc's columns")
    check.required("Wc", Wc, "[I+H, H]", [I + H, H])
    check.required("Wru", Wru, "[I+H, 2H]", [I + H, 2 * H])
    check.required("bru", bru, "[2H]", [2 * H])
    check.required("bc", bc, "[H]", [H])
    check.required("h", h, "[N, H]", [N, H])
    # With no loop to fuse and every gate wanted, the step is ATen's two products.
    gates = torch.addmm(bru, torch.cat([x, h], 1), Wru).sigmoid()
    r, u = gates[:, :H], gates[:, H:]
    c = torch.addmm(bc, torch.cat([x, r * h], 1), Wc).tanh()
    return r, u, c, torch.lerp(c, h.to(c.dtype), u)
