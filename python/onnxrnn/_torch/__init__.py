"""Every use of PyTorch's private or retiring API, each with the reason for it.

tests/python/package/test_torch_internals.py checks each one against the installed torch, and
fails if another part of the package reaches for such a name.
"""

# torch has no public way to walk nested tuples, lists and dicts as its own exporter does.
from torch.utils import _pytree as pytree

__all__ = ["pytree"]
