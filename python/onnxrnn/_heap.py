"""The C library's heap."""

import torch


def keep_freed_memory() -> None:
    """glibc keeps as much free memory as twice the largest block that it has freed, up to this.

    Otherwise it may return a model's buffers after each call, and fault them in again.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
