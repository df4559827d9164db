"""Ends the command at once on Ctrl-C or SIGTERM. Exceptions would not: PyTorch swallows some.

This is the package's first import, as loading torch takes seconds.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# What must be undone if the command ends now.
cleanups: set[Callable[[], object]] = set()


def _is_the_command() -> bool:
    program = Path(sys.argv[0]).name if sys.argv else ""
    if program == "-m":  # Python has not yet found the module, whose name precedes its arguments
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return program == "onnxrnn" and threading.current_thread() is threading.main_thread()


def _end(number: int, _: object) -> None:
    for cleanup in list(cleanups):
        with suppress(OSError):
            cleanup()
    with suppress(OSError):
        os.write(2, b"onnxrnn: interrupted\n")
    os._exit(128 + number)


if _is_the_command():
    for _number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(_number) is not signal.SIG_IGN:  # as it is for a background job
            signal.signal(_number, _end)
