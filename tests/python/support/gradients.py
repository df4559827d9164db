"""Gradients of a `Case`, what they should be, and the comparison."""

import torch

from support.cases import route

# As a share of a tensor's largest magnitude (or of 1). The half types add one final rounding.
_ARITHMETIC_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5}


def seed_for(output):
    """A fixed, uneven gradient for an output, exact in every dtype."""
    index = torch.arange(output.numel(), device=output.device)
    return ((index * 7919 % 61 - 30) / 32).reshape(output.shape).to(output.dtype)


def loss_of(outputs, used=None):
    """A scalar whose gradient is `seed_for` each of the outputs numbered in `used`."""
    used = range(len(outputs)) if used is None else used
    return sum((outputs[index] * seed_for(outputs[index])).sum() for index in used)


def gradients_of(outputs, tensors, used=None, **options):
    """The gradient of `loss_of` for each tensor that requires one, by name."""
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    found = torch.autograd.grad(
        loss_of(outputs, used), list(leaves.values()), materialize_grads=True, **options
    )
    return dict(zip(leaves, found, strict=True))


def gradients(case, dtype=torch.float32, used=None, needed=True, device="cpu"):
    tensors = case.tensors(dtype, device, grad=needed)
    return gradients_of(case.apply(tensors), tensors, used)


def expected_gradients(case, used=None):
    """From torch's autograd over ATen operators in float64: no part of the fused backward."""
    with route("portable"):
        return gradients(case, torch.float64, used)


def assert_near(actual, expected, dtype=None):
    """Assert that tensors, in two lists or dicts, agree as closely as `dtype` or theirs allows."""
    assert len(actual) == len(expected)
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        found, wanted = actual[key].detach().cpu(), expected[key].detach().cpu().double()
        precision = dtype or found.dtype
        is_half = precision not in _ARITHMETIC_ERROR
        magnitude = max(1.0, wanted.abs().max().item()) if wanted.numel() else 1.0
        torch.testing.assert_close(
            found.double(),
            wanted,
            rtol=torch.finfo(precision).eps / 2 if is_half else 0,
            atol=_ARITHMETIC_ERROR[torch.float32 if is_half else precision] * magnitude,
            msg=lambda message, key=key: f"{key}: {message}",
        )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def operators_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return [event.name for event in profile.events()]
