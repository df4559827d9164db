"""Gives counting loops their number of steps, and replaces loops over a cell by one call.

This runs on the assembled module and removes no member, so state dicts keep their keys.
"""

from torch import fx

from .._passes.rewriting import remove_unused
from .._runtime import Loop
from .calls import LoopCall
from .counting import count_steps
from .fusion import fuse


def simplify_loops(root: fx.GraphModule) -> None:
    for module in reversed([each for each in root.modules() if isinstance(each, fx.GraphModule)]):
        loops = {name: each for name, each in module.named_children() if isinstance(each, Loop)}
        for node in [node for node in module.graph.nodes if node.op == "call_module"]:
            if node.target in loops:
                with module.graph.inserting_before(node):
                    call = LoopCall(node, loops[node.target])
                    if count_steps(call) and fuse(call):
                        delattr(module, node.target)
        if loops:
            remove_unused(module.graph)
            for node in module.graph.find_nodes(op="get_attr"):
                if not node.users:
                    module.graph.erase_node(node)
            module.recompile()
