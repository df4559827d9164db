"""libnd4j's equations, step by step in plain torch. Run in float64, they are the tests' oracle."""

import torch
from torch import cat, sigmoid, stack, tanh


def _clip(value, bound):
    return value.clamp(-bound, bound) if bound else value


def _scan(step, x, *states):
    """Stacks the results of step(x[t], *states), which returns (results, new states)."""
    history = []
    for frame in x:
        results, states = step(frame, *states)
        history.append(results)
    return tuple(stack(values) for values in zip(*history, strict=True))


def _lstm_gates(i, f, z, o, c, peepholes, forget_bias, cell_clip):
    peep_i, peep_f, peep_o = (0 if p is None else p for p in peepholes)
    i, f, z = sigmoid(i + peep_i * c), sigmoid(f + peep_f * c + forget_bias), tanh(z)
    c = _clip(f * c + i * z, cell_clip)
    o = sigmoid(o + peep_o * c)
    return i, c, f, o, z, tanh(c), o * tanh(c)


def lstm_cell(x, h, c, Wx, Wh, b, Wc=None, Wp=None, cell_clip=0, proj_clip=0, forget_bias=0):
    i, f, z, o = (x @ Wx + h @ Wh + b).chunk(4, 1)
    peepholes = [None] * 3 if Wc is None else Wc.chunk(3)
    _, c, *_, h = _lstm_gates(i, f, z, o, c, peepholes, forget_bias, cell_clip)
    return h if Wp is None else _clip(h @ Wp, proj_clip), c


def lstm(x, h0, c0, **weights):
    return _scan(lambda *inputs: (lstm_cell(*inputs, **weights),) * 2, x, h0, c0)


def lstm_block_cell(x, c, h, W, b, Wci=None, Wcf=None, Wco=None, forget_bias=0, cell_clip=0):
    i, z, f, o = (cat([x, h], 1) @ W + b).chunk(4, 1)
    return _lstm_gates(i, f, z, o, c, (Wci, Wcf, Wco), forget_bias, cell_clip)


def lstm_block(x, c0, h0, max_length=None, data_format="TNS", **weights):
    def step(*inputs):
        results = lstm_block_cell(*inputs, **weights)
        return results, (results[1], results[6])

    x = torch.einsum(f"{data_format}->TNS", x)
    live = torch.arange(len(x)).view(-1, 1, 1) < (len(x) if max_length is None else max_length)
    results = _scan(step, x, c0, h0)
    return tuple(torch.einsum(f"TNS->{data_format}", y.where(live, 0)) for y in results)


def gru_cell(x, h, Wru, Wc, bru, bc):
    r, u = sigmoid(cat([x, h], 1) @ Wru + bru).chunk(2, 1)
    c = tanh(cat([x, r * h], 1) @ Wc + bc)
    return r, u, c, u * h + (1 - u) * c


def gru(x, h0, Wx, Wh, b):
    W, split = cat([Wx, Wh]), 2 * len(Wh)
    weights = W[:, :split], W[:, split:], b[:split], b[split:]
    return _scan(lambda *inputs: (gru_cell(*inputs, *weights)[3:],) * 2, x, h0)[0]


def _sru_step(x, c, z, f, r, bf, br, cell_mask=1):
    f, r = sigmoid(f + bf), sigmoid(r + br)
    c = f * c + (1 - f) * z
    return r * tanh(c) * cell_mask + (1 - r) * x, c


def sru_cell(x, c, W, b):
    return _sru_step(x, c, *(x @ W).chunk(3, 1), *b.flatten().chunk(2))


def sru(x, W, b, c0, mask=None):
    def step(frame, c):
        h, c = sru_cell(frame if mask is None else frame * mask, c, W.t(), b)
        return (h, c), (c,)

    return tuple(y.movedim(0, 2) for y in _scan(step, x.movedim(2, 0), c0))


def sru_bi(x, W, b, c0, mask=None):
    mask = 1 if mask is None else mask

    def step(frame, c):
        product = (frame * mask) @ W
        parts = product[:, 0::3], product[:, 1::3], product[:, 2::3]
        h, c = _sru_step(frame * mask, c, *parts, *b.flatten().chunk(2), mask)
        return (h, c), (c,)

    # Units do not see each other's state, so run all of them both ways and keep half of each.
    K = x.size(2) // 2
    both = zip(_scan(step, x, c0), _scan(step, x.flip(0), c0), strict=True)
    return tuple(cat([ahead[..., :K], back.flip(0)[..., K:]], 2) for ahead, back in both)


def _rnn(x, Wx, Wh, b, h0, lengths, time_major, backward):
    x = x if time_major else x.transpose(0, 1)
    (T, N, _), H = x.shape, len(Wh)
    lengths = (torch.full([N], T) if lengths is None else lengths).unsqueeze(1)
    h = x.new_zeros(N, H) if h0 is None else h0
    outputs = [None] * T
    for t in reversed(range(T)) if backward else range(T):
        h = torch.where(t < lengths, tanh(x[t] @ Wx + h @ Wh + b[:H] + b[H:]), h)
        outputs[t] = h * (t < lengths)
    return stack(outputs, 0 if time_major else 1), h * (lengths > 0)


def dynamic_rnn(x, Wx, Wh, b, h0=None, lengths=None, time_major=False):
    return _rnn(x, Wx, Wh, b, h0, lengths, time_major, backward=False)


def static_rnn(**inputs):
    return dynamic_rnn(**inputs, time_major=True)


def dynamic_bidirectional_rnn(x, lengths=None, time_major=False, **weights):
    def run(suffix):
        own = [weights.get(f"{name}_{suffix}") for name in ("Wx", "Wh", "b", "h0")]
        return _rnn(x, *own, lengths, time_major, backward=suffix == "bw")

    (h_fw, final_fw), (h_bw, final_bw) = run("fw"), run("bw")
    return h_fw, h_bw, final_fw, final_bw


def static_bidirectional_rnn(**inputs):
    h_fw, h_bw, *finals = dynamic_bidirectional_rnn(**inputs, time_major=True)
    return cat([h_fw, h_bw], 2), *finals
