"""Cheaper eager calls of the operators that run one frame at a time. Each takes all arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from onnxrnn import _C
from onnxrnn._torch.scripting import compile_as_operator


def _shortcut(name: str) -> Callable[..., Any]:
    """TorchScript and Dynamo cannot see into the compiled module, so they get the operator."""
    operator = getattr(torch.ops.onnxrnn, name)
    direct = _C.shortcut_to(operator.default)

    def call(*arguments: Any) -> Any:
        return operator(*arguments) if is_dynamo_compiling() else direct(*arguments)

    compile_as_operator(call, f"onnxrnn::{name}")
    return call


packed_lstm = _shortcut("_packed_lstm")
packed_rnn = _shortcut("_packed_rnn")
packed_feedforward = _shortcut("_packed_feedforward")
run_program = _shortcut("_run_program")
run_loop = _shortcut("_run_loop")
nn_lstm = _shortcut("nn_lstm")
nn_gru = _shortcut("nn_gru")
nn_rnn = _shortcut("nn_rnn")
nn_lstm_cell = _shortcut("nn_lstm_cell")
nn_gru_cell = _shortcut("nn_gru_cell")
nn_rnn_cell = _shortcut("nn_rnn_cell")
