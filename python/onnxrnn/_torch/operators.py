"""Operators' classes and schemas, for which torch has no public names."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

Operator = torch._ops.OpOverloadPacket | torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator  # such as torch.cond's


def parameters_of(overload: Any) -> list[Any]:
    """Each has a `name`, a `type` and a `default_value`."""
    return overload._schema.arguments


def by_name(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives."""
    names = (each.name for each in parameters_of(overload))
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def written_by(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that a call writes to, with those in lists one by one."""
    if overload._schema.name in ("aten::native_batch_norm", "aten::batch_norm"):
        given = by_name(overload, args, kwargs)  # their schemas do not say so
        statistics = given["running_mean"], given["running_var"]
        return [x for x in statistics if x is not None and given["training"]]
    if not overload._schema.is_mutable:
        return []
    given = by_name(overload, args, kwargs)
    names = (x.name for x in parameters_of(overload) if x.alias_info and x.alias_info.is_write)
    values = (given[name] for name in names if given.get(name) is not None)
    return [x for each in values for x in (each if type(each) in (list, tuple) else [each])]


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    """The operator in terms of others, as torch's compilers have it."""
    if formula := decomposition_table.get(overload):
        return formula
    if overload.namespace == "prims":
        return below_modes(overload)
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key):
        return functools.partial(overload._op_dk, key)
    return None


def below_modes(overload: Any) -> Callable[..., Any]:
    """The operator's own kernel for any device. A dispatch mode sees only what that calls."""
    return functools.partial(overload._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)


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
