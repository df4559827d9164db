import pytest
import torch

HAS_TORCHSCRIPT = all(
    hasattr(getattr(torch, "jit", None), name) for name in ("script", "trace", "save", "load")
)
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
IS_OLDEST_TORCH = torch.__version__ < "2.12"  # its limits are in docs/installation.md


def skip_if_export_restricts_pooling():
    if IS_OLDEST_TORCH:
        pytest.skip("torch.export keeps the remainder of a pooled size")
