"""`to_torchscript`."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._process.quiet import ignoring_torchscripts_warnings
from ..._program.module import Fused
from ..._torch.scripting import has_torchscript
from .. import _runtime
from .._copying import memo_for
from .._over_time import OverTime
from .arguments import read_arguments
from .kept_state import refuse_kept_state, run_a_copy
from .scriptable import annotation_of, export_as_scriptable


def to_torchscript(
    module: nn.Module, example_inputs: Sequence[Any], dynamic_shapes: Any = None
) -> "torch.jit.ScriptModule":
    """Compile a module to TorchScript, without tracing it.

    A module from `convert` that TorchScript can compile as it is, as most are, keeps all its
    control flow and takes every size that it took before. Any other module goes through
    `torch.export`, and the result refuses sizes that `dynamic_shapes` does not allow.

    Args:
        module: The module. The result shares its weights.
        example_inputs: A tuple of arguments for the module: tensors, or tuples of them.
        dynamic_shapes: As in `torch.export.export`.

    Raises:
        RuntimeError: This PyTorch has no TorchScript, or the module cannot be compiled.
    """
    require_torchscript()
    inputs, dynamic_shapes = read_arguments(module, example_inputs, dynamic_shapes)

    with ignoring_torchscripts_warnings():
        if isinstance(module, Fused):
            return torch.jit.script(module)
        refusal = None
        if any(isinstance(each, _runtime.ConvertedModule) for each in module.modules()):
            try:
                with torch.no_grad():
                    scripted = _script(module, inputs)
                    copy.deepcopy(scripted)(*inputs)  # a call may change the buffers that it shares
                return scripted
            except Exception as error:  # the compiler has no one type of error
                refusal = error
        annotation_of(tuple(inputs))  # refuses other types before the module meets them
        refuse_kept_state(module, inputs, buffers_carry=True)
        try:
            return torch.jit.script(export_as_scriptable(module, inputs, dynamic_shapes))
        except Exception as error:
            if refusal is None:
                raise
            failure = error
        run_a_copy(module, inputs)  # if the examples are at fault, the module says so best
        raise RuntimeError(
            f"TorchScript cannot compile the module as it is: {str(refusal).strip()}\n\n"
            f"The way through torch.export fails too: {failure}"
        ) from failure


def _script(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    if not any(isinstance(each, OverTime) for each in module.modules()):
        return torch.jit.script(module)
    # Those are compiled for the sizes of their last call, and torch puts the result in their place.
    own = copy.deepcopy(module, memo_for(module) | {id(x): x for x in module.parameters()})
    own(*inputs)
    own.load_state_dict(module.state_dict(keep_vars=True), assign=True)
    return torch.jit.script(own)


def require_torchscript() -> None:
    if not has_torchscript():
        raise RuntimeError(
            f"torch {torch.__version__} has no TorchScript, which ended with 2.15; "
            "use torch.export and a .pt2 file instead"
        )
