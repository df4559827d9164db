"""Hushes one thread, and leaves the others and the application's settings as they are.

`warnings.catch_warnings` and `logging.disable` act on all threads, and then put back whatever they
found, which undoes what another thread has set in the meantime.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_is_quiet = ContextVar("is_quiet", default=False)


class _InThisThread(threading.local):
    """Stands for a warning filter's pattern. In other threads it matches nothing."""

    pattern = "(?!)"
    match: Any = re.compile(pattern).match

    def __reduce__(self) -> Any:
        """joblib's users copy the filters to their workers."""
        return re.compile, (self.pattern,)


@contextmanager
def ignoring_warnings(pattern: str = "") -> Iterator[None]:
    """Those whose message starts with a match."""
    message = _InThisThread()
    message.match = re.compile(pattern).match
    entry = ("ignore", message, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        del message.match  # another thread's catch_warnings may have copied the entry
        with suppress(ValueError):
            filters.remove(entry)


def ignoring_torchscripts_warnings() -> Any:
    """The user asked for TorchScript, and can do nothing about these."""
    return ignoring_warnings(
        r"`torch\.jit\.\w+` is deprecated|The TorchScript type system doesn't support instance"
    )


def is_quiet() -> bool:
    return _is_quiet.get()


@contextmanager
def quietly() -> Iterator[None]:
    """For an attempt that may well fail, of which torch would write pages."""

    def is_from_elsewhere(_: logging.LogRecord) -> bool:
        return not is_quiet()

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch")]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    token = _is_quiet.set(True)
    for handler in handlers:
        handler.addFilter(is_from_elsewhere)
    try:
        with ignoring_warnings():
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_from_elsewhere)
        _is_quiet.reset(token)
