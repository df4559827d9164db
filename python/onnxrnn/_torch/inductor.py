"""AOTInductor, all of whose interface is private. It is slow to import."""

import io
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

_compiling = threading.Lock()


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
    with _views_of_any_size():
        aoti_compile_and_package(program, package_path=package, inductor_configs=settings)


@contextmanager
def _views_of_any_size() -> Iterator[None]:
    """Inductor would rule out a free size of 1 wherever it views a permuted tensor.

    No setting reaches that choice, and the one way around it copies the tensor of every view.
    So its helper is replaced while we compile, by one that is unchanged for other threads.
    """
    from torch._subclasses import fake_impls

    def for_this_thread(sizes: Any, strides: Any, shape: Any, size_oblivious: bool = False) -> Any:
        return original(sizes, strides, shape, size_oblivious or threading.get_ident() == thread)

    with _compiling:
        original, thread = fake_impls._compute_stride, threading.get_ident()
        with mock.patch.object(fake_impls, "_compute_stride", for_this_thread):
            yield


def open_package(path: Path) -> Any:
    """The loader behind `aoti_load_package`, whose wrapper costs more than a frame does."""
    return torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
