"""Writes files whole or not at all."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from . import signals


def writable(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}")
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path must name a file, got the folder {os.fspath(path)!r}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path must lie in an existing folder, got {os.fspath(path)!r}")
    return target


@contextmanager
def draft_of(target: Path) -> Iterator[Path]:
    """A path to write to. It, and any file beside it, moves to the target's folder on success."""
    folder = target.with_name(f".onnxrnn-{uuid.uuid4().hex}")
    remove = partial(shutil.rmtree, folder, ignore_errors=True)
    signals.cleanups.add(remove)
    try:
        folder.mkdir()
        yield folder / target.name
        for written in sorted(folder.iterdir(), reverse=True):  # a model's weights come first
            if target.exists():
                shutil.copymode(target, written)
            written.replace(target.with_name(written.name))
    except OSError as error:
        if error.errno is None or not str(error.filename or folder).startswith(str(folder)):
            raise
        raise OSError(error.errno, error.strerror, str(target)) from error
    finally:
        remove()
        signals.cleanups.discard(remove)


def write_archive(save: Callable[[Any, io.BytesIO], object], saved: Any, path: Path) -> None:
    """Through memory, as PyTorch's zip writer aborts the process when the disk is full."""
    content = io.BytesIO()
    save(saved, content)
    path.write_bytes(content.getbuffer())
