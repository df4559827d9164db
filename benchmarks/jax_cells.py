"""Three of the shared cells for `jax.lax.scan`. Each takes the cell's weights by their names."""

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid


def _norm(x, weights, name, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + eps)
    return centred * scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm_lstm(w, state, x):
    h, c = state
    gates = _norm(x @ w["from_x.weight"].T, w, "norm_x")
    i, f, g, o = jnp.split(gates + _norm(h @ w["from_h.weight"].T, w, "norm_h"), 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(_norm(c, w, "norm_c"))
    return (h, c), h


def world_model_gru(w, h, inputs):
    x, first = inputs
    h = jnp.where(first[:, None], jnp.tanh(w["start"]), h)
    gates = _norm(jnp.concatenate([x, h], 1) @ w["gates.0.weight"].T, w, "gates.1", 1e-3)
    reset, fresh, update = jnp.split(gates, 3, 1)
    update = sigmoid(update - 1)
    h = update * jnp.tanh(sigmoid(reset) * fresh) + (1 - update) * h
    return h, h


def slstm(w, state, x):
    h, c, n, m = state
    mixed = jnp.einsum("nkd,kdge->ngke", h.reshape(len(h), len(w["R"]), -1), w["R"])
    gates = x @ w["from_x.weight"].T + w["from_x.bias"] + mixed.reshape(len(h), -1)
    i, f, z, o = jnp.split(gates, 4, 1)
    top = jnp.maximum(log_sigmoid(f) + m, i)
    i, f = jnp.exp(i - top), jnp.exp(log_sigmoid(f) + m - top)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    h = sigmoid(o) * c / n
    return (h, c, n, top), h


STEPS = {each.__name__: each for each in (layer_norm_lstm, world_model_gru, slstm)}


def calls_for(name, cell, xs, state):
    """Compiled calls that give the ys, and the gradients of their sum."""

    def ys_of(weights, xs, state):
        return jax.lax.scan(lambda state, x: STEPS[name](weights, state, x), state, xs)[1]

    given = dict(cell.named_parameters()), xs, state
    arrays = jax.tree.map(lambda x: jnp.asarray(x.detach().numpy()), given)
    infer = jax.jit(ys_of)
    train = jax.jit(jax.grad(lambda *all: ys_of(*all).sum(), (0, 1, 2), allow_int=True))
    return (lambda call=call: jax.block_until_ready(call(*arrays)) for call in (infer, train))
