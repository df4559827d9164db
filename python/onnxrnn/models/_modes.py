"""A file holds a module as it is in eval mode, so that is how it is exported and verified."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def in_eval_mode(module: Any) -> Iterator[None]:
    modules = module.modules() if isinstance(module, nn.Module) else ()
    training = [each for each in modules if getattr(each, "training", False)]  # frozen ones lack it
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True
