"""Inputs of enormous shapes that take no memory, because they are expanded."""

import torch

from support.cases import ONE_FOR_EACH_OP

EVERY_OP = (*ONE_FOR_EACH_OP, "inference_lstm")


def stretched(case, steps, grad=()):
    """The inputs of a one-step case, with that step repeated."""
    tensors = case.without_lengths().tensors(grad=grad)
    sizes = [steps if axis == "T" else -1 for axis in case.axes[case.x_name]]
    return tensors | {case.x_name: tensors[case.x_name].expand(sizes)}


def with_rows(case, rows):
    """The inputs of a one-row case, with that row repeated."""
    return {
        key: tensor.expand([rows if axis == "N" else -1 for axis in case.axes[key]])
        for key, tensor in case.tensors().items()
    }


def widened(case, factor):
    """Zero inputs with I and H multiplied. The case's other sizes must be the only ones below 5."""
    return {
        key: torch.zeros(()).expand([size if size < 5 else size * factor for size in tensor.shape])
        for key, tensor in case.without_lengths().inputs.items()
    }
