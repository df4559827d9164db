import warnings

import pytest


@pytest.fixture(autouse=True)
def _small_tensors_and_quiet_deprecations(set_threads):
    set_threads(1)
    warnings.filterwarnings("ignore", r".*torch\.jit\.\w+` is deprecated")
