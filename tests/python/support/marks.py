import pytest
import torch

HAS_TORCHSCRIPT = all(
    hasattr(getattr(torch, "jit", None), name) for name in ("script", "trace", "save", "load")
)
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
