"""Python's and NumPy's global random generators, whose draws no recording of operators can see."""

import pickle
import random

import numpy as np


def generator_states() -> bytes:
    """They change with each draw, by any thread. Reading them takes a tenth of a millisecond."""
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
