"""The table of handlers."""

from collections.abc import Callable
from typing import Any

from ..._graph.builder import Builder
from ..._graph.operation import Operation

Handler = Callable[[Builder, Operation], Any]

# By the operator's name, with its domain in front unless that is ONNX's own.
HANDLERS: dict[str, Handler] = {}
# For these, a handler that the user has registered with onnx2fx comes first.
AFTER_USERS: set[str] = set()


def handles(*names: str, after_users: bool = False) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        AFTER_USERS.update(names if after_users else ())
        return handler

    return register
