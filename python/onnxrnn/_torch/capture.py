"""`torch.export`, `torch.compile` and their symbolic sizes.

Most of this is slow to import, so each function imports what it needs.
"""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.compiler import is_dynamo_compiling

from onnxrnn._process.imports import when_imported

# Operators that an exported graph has for its own checks.
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
check_symbolic = torch._check  # a condition on sizes, which a captured graph keeps


def is_compiling() -> bool:
    """Whether this thread is being captured. torch's own answer holds for all threads at once."""
    return is_dynamo_compiling() or TracingContext.try_get() is not None


def is_exporting() -> bool:
    # In torch 2.11, torch.compiler.is_exporting() is also true under torch.compile. In 2.16 it is
    # right, and the flag is gone.
    flag = getattr(torch.compiler, "_is_exporting_flag", True)
    return is_compiling() and torch.compiler.is_exporting() and flag


def needs_whole_graph() -> bool:
    """For code that Dynamo is tracing: whether a graph break would be an error."""
    from torch._dynamo import config, symbolic_convert

    tracer = symbolic_convert.InstructionTranslator.current_tx()
    if not (tracer.one_graph or tracer.output.export or not tracer.output.is_root_tracer()):
        return False
    # torch's scan refuses the symbolic floats of `dynamic=True`. This lasts to the trace's end.
    setting = contextlib.ExitStack()
    setting.enter_context(config.patch(specialize_float=True))  # type: ignore[attr-defined]
    tracer.output.add_cleanup_hook(setting.close)
    return True


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
needs_whole_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def outside_graph(function: Any) -> Any:
    return torch.compiler.disable(function)


# In torch 2.11, no gradient flows through a state whose first value needs none. 2.15 is the oldest
# that was checked to be right.
SCAN_HAS_GRADIENTS = torch.__version__ >= "2.15"


def higher_order_scan(step: Any, state: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
    """The one loop that torch can capture with its gradients, and write as ONNX's Scan."""
    return torch._higher_order_ops.scan(step, state, xs, reverse=reverse)


def is_export_at_its_root() -> bool:
    """Whether torch.export is tracing this thread, and has yet to enter a module of the user's."""
    if not is_exporting() or is_dynamo_compiling():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    mode = get_proxy_mode()
    return mode is not None and len(mode.tracer.module_stack) == 1  # its own wrapper


class _OnlyForOurLayers(int):
    """A value of `allow_rnn` that is false while Dynamo asks it about a layer that is not ours.

    Traced, torch's own layers are unrolled for each length, and an LSTM fails to train. If the
    code that asks ever changes, this is simply true.
    """

    def __bool__(self) -> bool:
        asker = sys._getframe(1)
        layer = asker.f_locals.get("value") if asker.f_code.co_name == "wrap_module" else None
        classes = type(layer).__mro__
        return layer is None or any(cls.__module__.startswith("onnxrnn.") for cls in classes)


@functools.cache
def let_dynamo_trace_recurrent_layers() -> None:
    """It refuses any instance of torch.nn's LSTM, GRU or RNN unless `allow_rnn` is on.

    An assignment would hold for one thread only, so this changes the setting's default.
    """

    def switch_on(config: Any) -> None:
        config._config["allow_rnn"].default = _OnlyForOurLayers(True)

    when_imported("torch._dynamo.config", switch_on)


def without_assumptions() -> Any:
    """A context in which torch lets a free size be 0 or 1, and takes the general way if it can."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def is_fixed(size: int) -> bool:
    """Unlike a comparison, this adds no condition on the size."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(size)


def has_size_from_data(x: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols(x)


def is_surely_contiguous(x: Tensor) -> bool:
    """Unlike `is_contiguous`, this adds no condition on the sizes."""
    from torch._prims_common import is_contiguous_or_false

    return is_contiguous_or_false(x)


def is_branch_on_data(error: BaseException) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode)


def is_conflict_with_dynamic_shapes(error: BaseException) -> bool:
    from torch._dynamo.exc import UserError

    return isinstance(error, UserError)


def expression_of(size: torch.SymInt) -> Any:
    """As a SymPy expression, which is how a program's `range_constraints` name it."""
    return size.node.expr


def example_of(size: Any) -> int:
    """Unlike `int`, this does not fix the size."""
    return size.node.hint


def conditions_on(sizes: Sequence[Any]) -> str:
    """All that was assumed about the sizes, as a Python expression in t0, t1 and so on.

    A program states only their ranges, and leaves out what Inductor assumed.
    """
    with without_assumptions():
        text = sizes[0].node.shape_env.produce_guards_expression(sizes, ignore_static=False)
    return (text or "").replace("L['", "").replace("']", "")
