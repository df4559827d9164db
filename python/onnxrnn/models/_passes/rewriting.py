"""What the passes share."""

from typing import Any

from torch import fx

from .. import _runtime
from .._graph.values import IS_SIZE


def is_sole_input(node: Any, *targets: Any) -> bool:
    """Whether the node calls one of the targets, and just one other node reads its elements."""
    return (
        isinstance(node, fx.Node)
        and node.target in targets
        and sum(not user.meta.get(IS_SIZE) for user in node.users) == 1
    )


def absorb(producer: fx.Node, consumer: fx.Node) -> None:
    consumer.replace_all_uses_with(producer)
    consumer.graph.erase_node(consumer)


def remove_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_call = node.op.startswith("call_") and node.target is not _runtime.check_input
        if is_call and not node.users:
            graph.erase_node(node)
