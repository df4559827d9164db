"""Compares two differentiable functions: every result, and the gradient of every input."""

import torch
from torch.utils._pytree import tree_leaves

# Error allowed, as a share of a tensor's largest magnitude (or of 1). For float32 that is some 200
# roundings; the half types compute in float32 and round their inputs' gradients and results.
_ERROR = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def float_leaves(results):
    leaves = tree_leaves(results)
    return [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]


def gradients_of(results, inputs):
    """The inputs' gradients, given seeded random ones for the results that every dtype holds."""
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randint(-8, 9, r.shape, generator=generator).to(r) / 8 for r in results]
    return list(torch.autograd.grad(results, inputs, seeds, materialize_grads=True))


def results_and_gradients(function, inputs):
    """The results of function(**inputs), then the gradients of its floating-point inputs."""
    inputs = {k: v.detach().requires_grad_(v.is_floating_point()) for k, v in inputs.items()}
    results = float_leaves(function(**inputs))
    return results + gradients_of(results, float_leaves(inputs))


def assert_same(actual, expected, dtype=torch.float32):
    """Asserts that the floating-point tensors in `actual` are of `dtype`, and as expected."""
    pairs = list(zip(float_leaves(actual), float_leaves(expected), strict=True))
    assert pairs
    for index, (got, wanted) in enumerate(pairs):
        assert got.dtype == dtype, f"tensor {index}"
        scale = max(1.0, wanted.detach().abs().max().item()) if wanted.numel() else 1.0
        torch.testing.assert_close(
            got.double(),
            wanted.double(),
            rtol=0,
            atol=_ERROR[dtype] * scale,
            msg=lambda text, index=index: f"tensor {index}: {text}",
        )
