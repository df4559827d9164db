"""`to_aoti`."""

import ast
import inspect
import io
import json
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._operators.library import library_path
from ..._packed import storage_types_of
from ..._process.files import draft_of, writable
from ..._torch import pytree
from ..._torch.capture import conditions_on, without_assumptions
from ..._torch.inductor import compile_package, compiler_names
from ..._torch.operators import writes_to
from ..._torch.rehearsal import Rehearsal
from .._freeze import frozen_copy
from .._load import package
from .arguments import read_arguments
from .kept_state import refuse_kept_state
from .program import export_loosely, squeezed_free_sizes

# The parameters of the library's C functions, which skip Inductor's proxy and the dispatcher.
_IN, _OPTIONAL, _OUT = "AtenTensorHandle", "AtenTensorHandle*", "AtenTensorHandle*"
_RECURRENT = [_IN, *[_OPTIONAL] * 3, _IN, *["int64_t"] * 4, "int32_t", _OPTIONAL, _OPTIONAL]
_SHIMS = {
    "_packed_lstm": [*_RECURRENT, _OUT, _OUT, _OUT],
    "_packed_rnn": [*_RECURRENT, _OUT, _OUT],
    "_packed_feedforward": [_IN, _IN, "const int64_t*", "int64_t", _OUT],
}


def to_aoti(
    module: nn.Module,
    example_inputs: Sequence[Any],
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
) -> None:
    """Freeze a module and compile it to an AOTInductor package, whose sizes may be free.

    This needs a C++ compiler, and takes from some seconds to a few minutes. `onnxrnn.load` runs
    the package, with the same minor version of torch and on a processor that has this one's
    instructions.

    Args:
        module: A module that `freeze` takes, or one that it returned. It is not changed.
        example_inputs: A tuple of arguments for the module: tensors, or tuples of them.
        path: The file to write, by custom a .pt2. It is written whole or not at all.
        dynamic_shapes: As in `torch.export.export`. All other sizes are fixed.

    Raises:
        RuntimeError: There is no compiler, or the module cannot be exported.
    """
    target = writable(path)
    inputs, dynamic_shapes = read_arguments(module, example_inputs, dynamic_shapes)
    require_compiler()
    module = frozen_copy(module, torch.float32, keeps_packed=True)
    refuse_kept_state(module, inputs, buffers_carry=False)
    _refuse_written_inputs(module, inputs)
    with torch.no_grad():
        program = export_loosely(module, inputs, dynamic_shapes)
    # Asking makes each answer one of the package's conditions.
    if any(size == 1 for size in squeezed_free_sizes(program)):
        raise RuntimeError(
            "the module squeezes without axes, so a free size of 1 changes a rank: fix that size, "
            "or give example_inputs in which it is larger"
        )
    with draft_of(target) as draft:
        write_package(module, program, draft)


def _refuse_written_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """A package gets a copy of an input with other strides, so the caller's would not change."""
    with torch.inference_mode(False), torch.no_grad(), Rehearsal():
        copies = pytree.tree_map_only(Tensor, Tensor.clone, inputs)
        module(*copies)
    for keys, x in pytree.tree_leaves_with_path(copies):
        if isinstance(x, Tensor) and writes_to(x) > 0:
            raise RuntimeError(
                f"the module writes to example_inputs{pytree.keystr(keys)}, which a package cannot "
                "do. Return the new value instead."
            )


def require_compiler() -> None:
    names = compiler_names()
    if not any(name and shutil.which(name) for name in names):
        raise RuntimeError(
            f"AOTInductor needs a C++ compiler, and {names[-1]!r} was not found. Install it, or "
            "name another in the environment variable CXX."
        )


def write_package(module: nn.Module, program: torch.export.ExportedProgram, path: Path) -> None:
    shims = {
        getattr(torch.ops.onnxrnn, name).default: [
            f"AOTITorchError aoti_torch_cpu_{name}({', '.join(parameters)})"
        ]
        for name, parameters in _SHIMS.items()
    }
    tensors = sum(isinstance(x, Tensor) for x in pytree.tree_leaves(program.example_inputs))
    metadata = {"onnxrnn.inputs": str(tensors)}  # for C++, which cannot ask
    content = io.BytesIO()  # as torch's zip writer aborts the process when the disk is full
    with torch.no_grad(), without_assumptions():
        compile_package(program, content, Path(library_path()), shims, metadata)
    with zipfile.ZipFile(content, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(f"{root}/{package.MANIFEST}", json.dumps(_manifest(module, program)))
    path.write_bytes(content.getbuffer())


def _manifest(module: nn.Module, program: torch.export.ExportedProgram) -> dict[str, Any]:
    """After compiling, so that it has Inductor's assumptions about the sizes too."""
    examples = program.example_inputs[0]
    arguments = list(inspect.signature(module.forward).bind(*examples).arguments)
    if len(arguments) != len(examples):  # forward takes *args
        arguments = [f"input_{index}" for index in range(len(examples))]
    source = getattr(module, "onnx_source", "")
    names = json.loads(source or "{}").get("input_names", arguments)
    leaves: list[Any] = pytree.tree_leaves_with_path(examples)
    fed = program.graph.find_nodes(op="placeholder")[-len(leaves) :] if leaves else []
    inputs: list[dict[str, Any]] = []
    free: list[torch.SymInt] = []
    for (keys, example), node in zip(leaves, fed, strict=True):
        entry: dict[str, Any] = {"name": names[keys[0].idx] + pytree.keystr(keys[1:])}
        if not isinstance(example, Tensor):
            if isinstance(node.meta.get("val"), torch.SymInt):
                raise ValueError(f"dynamic_shapes must free only tensors, got {entry['name']!r}")
            inputs.append(entry | {"value": example})
            continue
        entry |= {"dtype": str(example.dtype), "shape": []}
        for size in node.meta["val"].shape:
            entry["shape"].append(size if isinstance(size, int) else f"t{len(free)}")
            free += [] if isinstance(size, int) else [size]
        inputs.append(entry)
    return {
        "version": package.VERSION,
        **package.this_machine(),
        "onnx_source": source,
        "weights": sorted(str(x).removeprefix("torch.") for x in storage_types_of(module)),
        "arguments": arguments,
        "inputs": inputs,
        "conditions": _each_condition_on(free),
    }


def _each_condition_on(sizes: list[torch.SymInt]) -> list[str]:
    """Python expressions, in which the sizes are t0, t1 and so on."""
    if not sizes or not (text := conditions_on(sizes)):
        return []
    whole = ast.parse(text, mode="eval").body
    is_list = isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And)
    return [*dict.fromkeys(map(ast.unparse, whole.values if is_list else [whole]))]  # type: ignore[attr-defined]
