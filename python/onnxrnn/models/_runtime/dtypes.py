"""Names the input whose dtype made a call fail.

Nothing is checked before a call. That would cost time, and many other dtypes work: under autocast,
before a Cast, or as indices.
"""

import json
from typing import Any

import torch
from torch import Tensor, fx


def wrong_dtype(module: fx.GraphModule, args: Any, kwargs: dict[str, Any]) -> str | None:
    """A message, if the call succeeds once its inputs have the expected dtypes."""
    names = [str(node.target) for node in module.graph.find_nodes(op="placeholder")]
    given = dict(zip(names, args, strict=False)) | kwargs
    declared = json.loads(getattr(module, "onnx_source", "") or "{}").get("input_dtypes", ())
    floats = {x.dtype for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()}
    problems = []
    for name, dtype_name in zip(names, declared, strict=False):
        if dtype_name and isinstance(x := given.get(name), Tensor):
            dtype = getattr(torch, dtype_name)
            if dtype.is_floating_point and len(floats) == 1:  # `.to(dtype)` may have moved it
                (dtype,) = floats
            if x.dtype != dtype:
                problems.append(f"input {name} must have dtype {dtype}, got {x.dtype}")
                given[name] = x.to(dtype)
    if not problems:
        return None
    try:
        with torch.no_grad():
            module.forward(**given)
    except Exception:  # something else is wrong, which the first error tells
        return None
    return "; ".join(problems)
