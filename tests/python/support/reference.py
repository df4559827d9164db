"""A plain float64 NumPy model of the three layers. It assumes valid arguments."""

import numpy as np

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
DEFAULT_ACTIVATIONS = {
    "lstm": ["Sigmoid", "Tanh", "Tanh"],
    "gru": ["Sigmoid", "Tanh"],
    "rnn": ["Tanh"],
}

# Each function, and the defaults of the parameters it takes: alpha, then beta. All keep NaN.
ACTIVATIONS = {
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "Affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "LeakyRelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    "ThresholdedRelu": (lambda x, a: np.where(x < a, 0, x), (1.0,)),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), (None, None)),
    "HardSigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "Elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "Softplus": (lambda x: np.logaddexp(x, 0), ()),
}
_BY_LOWER_CASE = {name.lower(): entry for name, entry in ACTIVATIONS.items()}


def _bind_activations(kind, directions, names, alphas, betas):
    """For each direction, its functions of x alone."""
    count = len(DEFAULT_ACTIVATIONS[kind])
    names = (names or DEFAULT_ACTIVATIONS[kind] * directions)[: count * directions]
    lists = (alphas or [], betas or [])
    queues = [iter(values) for values in lists]
    bound = []
    for position, name in enumerate(names):
        function, defaults = _BY_LOWER_CASE[name.lower()]
        parameters = [
            values[position]
            if kind == "rnn" and len(values) == directions
            else next(queue, default)
            for default, values, queue in zip(defaults, lists, queues, strict=False)
        ]
        bound.append(lambda x, function=function, parameters=parameters: function(x, *parameters))
    return [bound[d * count : (d + 1) * count] for d in range(directions)]


def _lstm_step(xw, states, r, rb, p, activations, bound, times, input_forget=False):
    (h, c), (f_act, g_act, h_act) = states, activations
    i, o, f, g = np.split(xw + times(h, r) + rb, 4, axis=1)
    if p is not None:
        i, f = i + p[0] * c, f + p[2] * c
    i = f_act(bound(i))
    f = 1 - i if input_forget else f_act(bound(f))
    c = f * c + i * g_act(bound(g))
    if p is not None:
        o = o + p[1] * c
    return f_act(bound(o)) * h_act(c), c


def _gru_step(xw, states, r, rb, p, activations, bound, times, linear_before_reset=False):
    (h,), (f_act, g_act) = states, activations
    xz, xr, xh = np.split(xw, 3, axis=1)
    (rz, rr, rh), (bz, br, bh) = np.split(r, 3), np.split(rb, 3)
    update = f_act(bound(xz + times(h, rz) + bz))
    reset = f_act(bound(xr + times(h, rr) + br))
    recurrent = reset * (times(h, rh) + bh) if linear_before_reset else times(reset * h, rh) + bh
    return ((1 - update) * g_act(bound(xh + recurrent)) + update * h,)


def _rnn_step(xw, states, r, rb, p, activations, bound, times):
    return (activations[0](bound(xw + times(states[0], r) + rb)),)


_STEPS = {"lstm": _lstm_step, "gru": _gru_step, "rnn": _rnn_step}


@np.errstate(all="ignore")
def run(
    kind,
    X,
    W,
    R,
    B=None,
    sequence_lens=None,
    initial_h=None,
    initial_c=None,
    P=None,
    *,
    hidden_size=None,
    direction="forward",
    layout=0,
    activations=None,
    activation_alpha=None,
    activation_beta=None,
    clip=None,
    return_sequences=True,
    nudge=0.0,
    rounds_h=False,
    **flags,
):
    """The outputs of layer `kind`, from the arguments of `onnxrnn.<kind>` as NumPy arrays.

    `nudge` is added to every gate's pre-activation, to find how much a call amplifies rounding.
    With `rounds_h`, h has bfloat16's 8 bits where it enters a product.
    """
    X, W, R, B, initial_h, initial_c, P = (
        None if a is None else np.asarray(a, np.float64)
        for a in (X, W, R, B, initial_h, initial_c, P)
    )
    initial = [initial_h, initial_c] if kind == "lstm" else [initial_h]
    if layout:
        X, *initial = (None if a is None else a.swapaxes(0, 1) for a in (X, *initial))
    (T, N, _), (D, rows, H) = X.shape, R.shape
    lengths = np.full(N, T) if sequence_lens is None else np.asarray(sequence_lens)
    functions = _bind_activations(kind, D, activations, activation_alpha, activation_beta)

    def bound(x):
        return x + nudge if clip is None else np.clip(x + nudge, -clip, clip)

    def times(h, r):
        fraction, exponent = np.frexp(h)
        return (np.ldexp(np.round(fraction * 256), exponent - 8) if rounds_h else h) @ r.T

    Y = np.zeros((T, D, N, H))
    states = [np.zeros((D, N, H)) if a is None else a.copy() for a in initial]
    for d in range(D):
        wb, rb = np.zeros((2, rows)) if B is None else np.split(B[d], 2)
        p = None if P is None else np.split(P[d], 3)
        backwards = direction == "reverse" or d == 1
        for t in reversed(range(T)) if backwards else range(T):
            live = t < lengths
            before = [state[d, live] for state in states]
            xw = X[t, live] @ W[d].T + wb
            after = _STEPS[kind](xw, before, R[d], rb, p, functions[d], bound, times, **flags)
            for state, value in zip(states, after, strict=True):
                state[d, live] = value
            Y[t, d, live] = after[0]
    for state in states:
        state[:, lengths == 0] = 0

    if not return_sequences:
        Y = Y[:0]
    if layout:
        return (Y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states))
    return (Y, *states)
