"""Tells a recurrent layer whose Y nobody reads not to write it."""

import operator

import torch
from torch import fx

from .._graph.builder import Builder

TARGETS = (torch.ops.onnxrnn.lstm, torch.ops.onnxrnn.gru, torch.ops.onnxrnn.rnn)


def rewrite(b: Builder, node: fx.Node) -> None:
    if all(user.target is operator.getitem and user.args[1] != 0 for user in node.users):
        node.update_kwarg("return_sequences", False)
