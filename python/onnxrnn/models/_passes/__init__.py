"""Rewrites that replace calls, and runs of calls, by cheaper or safer ones.

A pass is a file with `TARGETS`, the calls that it looks at, and `rewrite(builder, node)`. What a
pass folds goes into the module's state dict, so a change here can break users' saved ones.
"""

from .._graph.builder import Builder
from . import (
    batch_norm_into_convolution,
    bias_into_product,
    hard_swish,
    phase_of_zero,
    product_without_flattening,
    quantised_layers,
    short_convolution_as_product,
    skip_unused_sequence,
)
from .rewriting import remove_unused

# In order. Those in one tuple share a walk through the graph, so each sees the others' results.
PASSES = (
    (
        batch_norm_into_convolution,
        product_without_flattening,
        bias_into_product,
        hard_swish,
        skip_unused_sequence,
        phase_of_zero,
    ),
    (short_convolution_as_product, quantised_layers),
)


def run_passes(b: Builder) -> None:
    """Rewrites a graph that has its output."""
    remove_unused(b.graph)
    for walk in PASSES:
        rewrites = {target: each.rewrite for each in walk for target in each.TARGETS}
        for node in list(b.graph.nodes):
            if node.op in ("call_function", "call_method") and node.target in rewrites:
                with b.inserting_before(node):
                    rewrites[node.target](b, node)
    remove_unused(b.graph)
