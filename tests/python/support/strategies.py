"""Hypothesis strategies for valid calls, over every input and attribute."""

import numpy as np
from hypothesis import strategies as st

from .reference import ACTIVATIONS, DEFAULT_ACTIVATIONS
from .samples import DIRECTIONS, FLAGS, INPUTS, KINDS, make_call

# Either side of each vector width, and of the tiles made from them.
ODD_SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 13, 15, 16, 17, 23, 31, 32, 33, 47, 65])
# Exact in float32, which is what an ONNX attribute holds.
_PARAMETERS = st.sampled_from([0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 1.25, -0.25])


@st.composite
def _activation_attributes(draw, kind, directions, names):
    count = len(DEFAULT_ACTIVATIONS[kind]) * directions
    chosen = draw(st.lists(st.sampled_from(names), min_size=count, max_size=count))
    spell = draw(st.sampled_from([str, str.lower, str.upper]))
    attributes = {"activations": [spell(name) for name in chosen]}
    for position, key in enumerate(("activation_alpha", "activation_beta")):
        takers = sum(len(ACTIVATIONS[name][1]) > position for name in chosen)
        fewest = takers if "ScaledTanh" in chosen else 0  # it has no defaults to fall to
        values = draw(st.lists(_PARAMETERS, min_size=fewest, max_size=takers + 1))
        if values:
            attributes[key] = values
    return attributes


@st.composite
def calls(draw, kinds=KINDS, *, steps=9, batch=14, sizes=ODD_SIZES, activations=tuple(ACTIVATIONS)):
    """Any valid call with 1 to `steps` steps and 1 to `batch` rows.

    Some are chaotic or sit on a threshold: `assume(call.is_well_conditioned(dtype))`.
    """
    kind = draw(st.sampled_from(kinds))
    T, N = draw(st.integers(1, steps)), draw(st.integers(1, batch))
    I, H = draw(sizes), draw(sizes)
    attributes = {
        "direction": draw(st.sampled_from(DIRECTIONS)),
        "layout": draw(st.sampled_from([0, 1])),
        "return_sequences": draw(st.sampled_from([True, True, True, False])),
    }
    if kind in FLAGS:
        attributes[FLAGS[kind]] = draw(st.booleans())
    if draw(st.booleans()):
        attributes["hidden_size"] = H
    if draw(st.booleans()):
        attributes["clip"] = draw(st.sampled_from([0.3125, 0.875, 2.0, 50.0]))
    if draw(st.booleans()):
        directions = 2 if attributes["direction"] == "bidirectional" else 1
        attributes |= draw(_activation_attributes(kind, directions, activations))

    optional = [name for name in INPUTS[kind][3:] if draw(st.booleans())]
    seed = draw(st.integers(0, 2**16))
    call = make_call(kind, T, N, I, H, optional=optional, seed=seed, **attributes)
    if "sequence_lens" in optional:
        lengths = draw(st.lists(st.integers(0, T), min_size=N, max_size=N))
        dtype = draw(st.sampled_from([np.int32, np.int64]))
        call = call.with_inputs(sequence_lens=np.array(lengths, dtype))
    return call
