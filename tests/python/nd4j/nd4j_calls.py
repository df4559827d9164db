"""Valid calls of every `onnxrnn.nd4j` function, and their comparison with the equations."""

from dataclasses import dataclass, field

import torch

import onnxrnn
from nd4j import equations
from support.comparison import assert_same, results_and_gradients


@dataclass(frozen=True)
class Case:
    """A function, its options, and its tensors in the signature's order, each as `name:shape`.

    A shape's sizes are sums of terms such as 4H. G is the backward direction's hidden size.
    """

    function: str
    tensors: str
    options: dict = field(default_factory=dict)

    def shapes(self):
        return {k: v.split(",") for k, v in (item.split(":") for item in self.tensors.split())}

    def inputs(self, dtype=torch.float64, T=4, N=3, I=5, H=7, Q=4):
        sizes = {"T": T, "N": N, "I": I, "H": H, "K": H, "Q": Q, "G": Q, "1": 1}
        generator = torch.Generator().manual_seed(0)
        inputs = {}
        for name, letters in self.shapes().items():
            shape = [
                sum(int(term[:-1] or 1) * sizes[term[-1]] for term in size.split("+"))
                for size in letters
            ]
            if name == "lengths":
                inputs[name] = torch.tensor([(n * 3 + 2) % (T + 1) for n in range(N)]).long()
                continue
            values = torch.randn(shape, generator=generator, dtype=torch.float64)
            if name.startswith("W"):
                values /= max(*shape, 1) ** 0.5
            inputs[name] = values.to(dtype)
        return inputs

    def run(self, **inputs):
        return getattr(onnxrnn.nd4j, self.function)(**inputs, **self.options)

    def expect(self, **inputs):
        return getattr(equations, self.function)(**inputs, **self.options)

    def check(self, inputs):
        """Asserts that every result and every gradient is that of the equations in float64."""
        wide = {k: v.double() if v.is_floating_point() else v for k, v in inputs.items()}
        actual = results_and_gradients(self.run, inputs)
        assert_same(actual, results_and_gradients(self.expect, wide), inputs["x"].dtype)


_LSTM = "x:T,N,I h0:N,H c0:N,H Wx:I,4H Wh:H,4H b:4H"
_PROJECTED = "x:T,N,I h0:N,Q c0:N,H Wx:I,4H Wh:Q,4H b:4H"
_BLOCK = "c0:N,H h0:N,H W:I+H,4H b:4H"
_PEEPHOLES = "Wci:H Wcf:H Wco:H"
_RNN = "Wx:I,H Wh:H,H b:2H"
_BOTH = "Wx_fw:I,H Wh_fw:H,H b_fw:2H Wx_bw:I,G Wh_bw:G,G b_bw:2G"
_BOTH_STATES = "h0_fw:N,H h0_bw:N,G lengths:N"
_CELL = {"cell_clip": 0.75, "forget_bias": 1.5}
_CLIPS = _CELL | {"proj_clip": 0.125}

# One for each function, with every optional tensor.
FULL = {
    case.function: case
    for case in [
        Case("lstm", f"{_PROJECTED} Wc:3H Wp:H,Q", _CLIPS),
        Case("lstm_cell", "x:N,I h:N,Q c:N,H Wx:I,4H Wh:Q,4H b:4H Wc:3H Wp:H,Q", _CLIPS),
        Case("lstm_block", f"x:T,N,I {_BLOCK} {_PEEPHOLES}", _CELL | {"max_length": 3}),
        Case("lstm_block_cell", f"x:N,I c:N,H h:N,H W:I+H,4H b:4H {_PEEPHOLES}", _CELL),
        Case("gru", "x:T,N,I h0:N,H Wx:I,3H Wh:H,3H b:3H"),
        Case("gru_cell", "x:N,I h:N,H Wru:I+H,2H Wc:I+H,H bru:2H bc:H"),
        Case("sru", "x:N,K,T W:3K,K b:2K c0:N,K mask:N,K"),
        Case("sru_cell", "x:N,K c:N,K W:K,3K b:2K"),
        Case("sru_bi", "x:T,N,2K W:2K,6K b:4K c0:N,2K mask:N,2K"),
        Case("static_rnn", f"x:T,N,I {_RNN} h0:N,H lengths:N"),
        Case("dynamic_rnn", f"x:N,T,I {_RNN} h0:N,H lengths:N"),
        Case("static_bidirectional_rnn", f"x:T,N,I {_BOTH} {_BOTH_STATES}"),
        Case("dynamic_bidirectional_rnn", f"x:N,T,I {_BOTH} {_BOTH_STATES}"),
    ]
}

CASES = FULL | {
    "lstm-plain": Case("lstm", _LSTM),
    "lstm-projection-only": Case("lstm", f"{_PROJECTED} Wp:H,Q"),
    "lstm-clips-without-projection": Case("lstm", f"{_LSTM} Wc:3H", _CLIPS),
    "lstm_block-plain": Case("lstm_block", f"x:T,N,I {_BLOCK}"),
    "lstm_block-NST": Case("lstm_block", f"x:N,I,T {_BLOCK} Wcf:H", {"data_format": "NST"}),
    "lstm_block-NTS": Case(
        "lstm_block", f"x:N,T,I {_BLOCK} Wci:H Wco:H", {"data_format": "NTS", "max_length": 2}
    ),
    "lstm_block-no-steps": Case("lstm_block", f"x:T,N,I {_BLOCK}", {"max_length": 0}),
    "lstm_block-long-limit": Case("lstm_block", f"x:T,N,I {_BLOCK}", {"max_length": 1000}),
    "sru-plain": Case("sru", "x:N,K,T W:3K,K b:1,2K c0:N,K"),
    "sru_cell-row": Case("sru_cell", "x:N,K c:N,K W:K,3K b:1,2K"),
    "sru_bi-plain": Case("sru_bi", "x:T,N,2K W:2K,6K b:1,4K c0:N,2K"),
    "static_rnn-plain": Case("static_rnn", f"x:T,N,I {_RNN}"),
    "dynamic_rnn-time-major": Case("dynamic_rnn", f"x:T,N,I {_RNN} h0:N,H", {"time_major": True}),
    "dynamic_bidirectional_rnn-time-major": Case(
        "dynamic_bidirectional_rnn", f"x:T,N,I {_BOTH}", {"time_major": True}
    ),
}
