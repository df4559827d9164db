"""Writes to the terminal. Text from a model is escaped on the way."""

import io
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import TextIO

from .._process.quiet import quietly
from ..models._read.names import printable

_SECONDS_BETWEEN_SIGNS_OF_LIFE = 5


def show(line: str = "") -> None:
    """A line of the result."""
    _write(line, sys.stdout)


def tell(line: str) -> None:
    """A line of progress, or an error."""
    _write(line, sys.stderr)


@contextmanager
def step(activity: str) -> Iterator[None]:
    """Announces a step, and again every few seconds while it lasts."""
    start, done = time.monotonic(), threading.Event()
    stream = sys.stderr  # the step may redirect it

    def remind() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS_OF_LIFE):
            _write(f"{activity}... {time.monotonic() - start:.0f} s", stream)

    tell(f"{activity}...")
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def silence() -> Iterator[None]:
    """PyTorch prints a whole graph when it fails, which would bury the message."""
    with quietly(), redirect_stderr(io.StringIO()):  # the process is the command's own
        yield


def in_short(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    message = str(error).strip() or type(error).__name__
    first, *rest = message.splitlines()
    return f"{first} (--traceback shows more)" if rest else first


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)
