"""Operators' classes and schemas, for which torch has no public names."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Operator = torch._ops.OpOverloadPacket | torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator  # such as torch.cond's


def parameters_of(overload: Any) -> list[Any]:
    """Each has a `name`, a `type` and a `default_value`."""
    return overload._schema.arguments


def by_name(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives."""
    names = (each.name for each in parameters_of(overload))
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@functools.cache
def fastest_spelling(overload: Any) -> Any:
    """A function of torch's where there is one, as `torch.ops` is slow to match arguments.

    It must be the plain binding of the operator, not Python code of the same name.
    """
    name = overload.overloadpacket.__name__
    function = getattr(torch._C._VariableFunctions, name, None)
    takes_none = "Tensor?[]" in str(overload._schema)  # which torch's functions refuse
    is_public = function is not None and function is getattr(torch, name, None)
    if overload.namespace == "aten" and is_public and not takes_none:
        return function
    return overload.overloadpacket


def writes_to(x: Tensor) -> int:
    """How often the tensor has been written in place. One from inference mode keeps no count."""
    return 0 if x.is_inference() else x._version
