"""AOTInductor, all of whose interface is private. It is slow to import."""

import io
import shlex
from pathlib import Path
from typing import Any

import torch


def compiler_names() -> list[str | None]:
    """The C++ compilers that it would try."""
    from torch._inductor import config

    return [config.cpp.cxx] if isinstance(config.cpp.cxx, str) else list(config.cpp.cxx)


def compile_package(
    program: torch.export.ExportedProgram,
    package: io.BytesIO,
    library: Path,
    shims: dict[Any, list[str]],
    metadata: dict[str, str],
) -> None:
    """`shims` declares, for each operator, the C function in `library` that runs it."""
    from torch._inductor import aoti_compile_and_package

    # It has no setting for the folder, but writes this into the linker's command after -l.
    linked = f"{library.stem.removeprefix('lib')} -L{shlex.quote(str(library.parent))}"
    settings = {
        "aot_inductor.metadata": metadata,
        "aot_inductor.custom_ops_to_c_shims": shims,
        "aot_inductor.custom_op_libs": [linked],
        "always_keep_tensor_constants": True,  # it fails on a slice of one that it has inlined
        "cpp.threads": 1,  # or today's number is compiled in, and every small loop forks
    }
    aoti_compile_and_package(program, package_path=package, inductor_configs=settings)


def open_package(path: Path) -> Any:
    """The loader behind `aoti_load_package`, whose wrapper costs more than a frame does."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
