"""The projected LSTM beside torch.nn's, and SRU beside its equations as a TorchScript loop."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import contenders
from onnxrnn import nd4j
from timing import Contenders, Report, in_words, parser

# For each contender: its call, and the tensors that get gradients.
Duel = dict[str, tuple[contenders.Call, list[Tensor]]]


def projected_lstm(T: int, N: int, I: int, H: int, Q: int) -> Duel:
    module = torch.nn.LSTM(I, H, proj_size=Q)
    x, h, c = torch.randn(T, N, I, requires_grad=True), torch.randn(1, N, Q), torch.randn(1, N, H)
    Wx, Wh, Wp, b = weights = [
        weight.detach().t().contiguous().requires_grad_()
        for weight in (
            module.weight_ih_l0,
            module.weight_hh_l0,
            module.weight_hr_l0,
            module.bias_ih_l0 + module.bias_hh_l0,
        )
    ]
    return {
        "onnxrnn": (partial(nd4j.lstm, x, h[0], c[0], Wx, Wh, b, Wp=Wp), [x, *weights]),
        "Peer": (partial(module, x, (h, c)), [x, *module.parameters()]),
    }


def sru_loop(x: Tensor, W: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Everything that does not depend on the state is hoisted."""
    x = x.permute(2, 0, 1)
    z, pf, pr = (x @ W.t()).chunk(3, -1)
    bf, br = b.chunk(2)
    f, r = torch.sigmoid(pf + bf), torch.sigmoid(pr + br)
    fresh = ((1 - f) * z).unbind()
    cells = []
    for t, forget in enumerate(f.unbind()):
        c = torch.addcmul(fresh[t], forget, c)
        cells.append(c)
    c = torch.stack(cells)
    return (r * torch.tanh(c) + (1 - r) * x).permute(1, 2, 0), c.permute(1, 2, 0)


def sru(T: int, N: int, K: int) -> Duel:
    leaves = [torch.randn(N, K, T), torch.randn(3 * K, K) / K**0.5, torch.randn(2 * K)]
    arguments = [*(leaf.requires_grad_() for leaf in leaves), torch.randn(N, K)]
    loop = torch.jit.script(sru_loop) if hasattr(torch.jit, "script") else sru_loop
    return {
        "onnxrnn": (partial(nd4j.sru, *arguments), leaves),
        "Peer": (partial(loop, *arguments), leaves),
    }


def cases(only: str) -> Iterator[tuple[str, Contenders]]:
    torch.manual_seed(0)
    duels = {
        f"projected LSTM 50,{N},256,512,256": projected_lstm(50, N, 256, 512, 256) for N in (1, 32)
    }
    duels |= {f"SRU 100,{N},256": sru(100, N, 256) for N in (1, 32)}
    for name, duel in duels.items():
        if only not in name:
            continue
        torch.testing.assert_close(*(call()[0] for call, _ in duel.values()), atol=1e-4, rtol=0)
        with torch.no_grad():
            yield name, {who: call for who, (call, _) in duel.items()}
        yield f"{name}, with backward", {who: contenders.with_backward(*duel[who]) for who in duel}


def main() -> None:
    options = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")  # TorchScript is deprecated, and oneDNN has no projection
    report = Report(options.output, "family")
    for threads in options.threads:
        torch.set_num_threads(threads)
        report.duels(
            f"The family, {in_words(threads)}, in µs.", cases(options.only), options.rounds
        )


if __name__ == "__main__":
    main()
