"""Quantised models whose layers ran in exact integers up to version 0.2.0.

saved/0.2.0/exact_layers holds that version's state dicts for seed 0, so add a case; change none.
"""

import numpy as np

from support.forms import parse

_PRODUCT = """q{n}, s{n}, z{n} = DynamicQuantizeLinear({x}) m{n} = Mul(s{n}, M{w}_scale)
    i{n} = MatMulInteger(q{n}, M{w}, z{n}, M{w}_zero) f{n} = Cast<to = 1>(i{n})
    p{n} = Mul(f{n}, m{n})"""

# As quantize_dynamic writes it: a large product, two small ones with one weight, and a float one.
_GRU = f"""(float[T, N, 600] x) => (y) {{
    {_PRODUCT.format(n=1, w=1, x="x")} a = Add(p1, bias) r = Relu(a)
    "", h = GRU<hidden_size = 4>(r, W, R) g = MatMul(h, F)
    {_PRODUCT.format(n=2, w=2, x="g")} t = Tanh(p2)
    {_PRODUCT.format(n=3, w=2, x="t")} y = Mul(p3, gain) }}"""

# As early quantisers wrote it, with biases in whole steps. The last convolution has none.
_INTEGER_BIAS = """(float[N, 3, T] x) => (y) {
    q, s, z = DynamicQuantizeLinear(x) step = Mul(s, K_scale) d = Div(bias, step) w = Floor(d)
    b = Cast<to = 6>(w) column = Constant<value_ints = [1, -1, 1]>() rb = Reshape(b, column)
    i = ConvInteger<pads = [2, 1], strides = [2]>(q, K, z, K_zero) a = Add(i, rb)
    f = Cast<to = 1>(a) m = Mul(s, K_scale) c = Mul(f, m) gate = Sigmoid(c) u = Mul(c, gate)
    q2, s2, z2 = DynamicQuantizeLinear(u) i2 = ConvInteger(q2, L, z2, L_zero)
    f2 = Cast<to = 1>(i2) m2 = Mul(s2, L_scale) c2 = Mul(f2, m2)
    frames = Transpose<perm = [2, 0, 1]>(c2) h = GRU<hidden_size = 4>(frames, W, R)
    q3, s3, z3 = DynamicQuantizeLinear(h) m3 = Mul(M_scale, s3) d3 = Div(bias, m3) w3 = Floor(d3)
    b3 = Cast<to = 6>(w3) i3 = MatMulInteger(q3, M, z3) a3 = Add(b3, i3)
    f3 = Cast<to = 1>(a3) y = Mul(m3, f3) }"""

CASES = {
    "gru": (_GRU, {"M1": (600, 28), "M2": (4, 4)}, (5, 2, 600)),
    "integer_bias": (_INTEGER_BIAS, {"K": (28, 3, 3), "L": (28, 28, 1), "M": (4, 28)}, (2, 3, 40)),
}
_FLOATS = {"bias": (28,), "gain": (4,), "F": (4, 4), "W": (1, 12, 28), "R": (1, 12, 4)}


def model_and_input(case, seed):
    text, quantised, shape = CASES[case]
    rng, stored = np.random.default_rng(seed), {}
    for name, sizes in _FLOATS.items():
        stored[name] = rng.uniform(-0.5, 0.5, sizes).astype(np.float32)
    for name, sizes in quantised.items():
        dtype, middle = (np.uint8, 128) if len(sizes) == 3 else (np.int8, 0)
        stored[name] = (middle + rng.integers(-128, 128, sizes)).astype(dtype)
        stored[f"{name}_scale"] = np.float32(rng.uniform(1, 2) / 128 / max(sizes) ** 0.5)
        stored[f"{name}_zero"] = dtype(middle + rng.integers(-9, 9))
    return parse(text, **stored), rng.uniform(-1, 1, shape).astype(np.float32)
