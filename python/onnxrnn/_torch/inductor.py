"""AOTInductor, all of whose interface is private. It is slow to import."""

import functools
import io
import operator
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx

_aten, _prims = torch.ops.aten, torch.ops.prims
_DIVISIONS = (_aten.div, _aten.floor_divide, _aten.fmod, _aten.remainder)
_BY_ZERO = "ZeroDivisionError: integer division or modulo by zero"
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
        "post_grad_custom_post_pass": _guard_divisions,
        "_pre_fusion_custom_pass": _exclude_autocast,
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


def _exclude_autocast(nodes: Any) -> Any:
    """A package reads each operator's result as the type that it was compiled for.

    Only a pass of the scheduler runs when the package's function can be written to.
    """
    from torch._inductor.virtualized import V

    if not hasattr(V.graph, "parent"):  # a subgraph runs within its parent's function
        code = V.graph.wrapper_code
        code.header.writeline("#include <c10/core/impl/LocalDispatchKeySet.h>")
        code.writeline(
            "const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);"
        )
    return nodes


def _guard_divisions(graph: fx.Graph) -> None:
    """Inductor divides integers as C does, and the processor traps on 0 and on an overflow."""
    for node in list(graph.nodes):
        result, is_of_sizes = node.meta.get("val"), node.target in (operator.floordiv, operator.mod)
        with graph.inserting_before(node):
            if is_of_sizes and isinstance(node.args[1], fx.Node):
                is_valid = _call(graph, operator.ne, node.args[1], 0)
                graph.call_function(_aten._assert_scalar.default, (is_valid, _BY_ZERO))
            elif (
                getattr(node.target, "overloadpacket", None) in _DIVISIONS
                and isinstance(result, torch.Tensor)
                and not (result.is_floating_point() or result.is_complex())
            ):
                with result.fake_mode:  # type: ignore[attr-defined]
                    node.replace_all_uses_with(_guarded(node, result.dtype))
                graph.erase_node(node)


def _guarded(node: fx.Node, dtype: torch.dtype) -> fx.Node:
    call = functools.partial(_call, node.graph)
    a, b = (
        call(_prims.convert_element_type.default, x, dtype)
        if isinstance(x, fx.Node) and isinstance(x.meta["val"], torch.Tensor)
        else call(_aten.full.default, [], x, dtype=dtype, device=torch.device("cpu"))
        for x in node.args
    )
    b = call(_aten.add.Tensor, b, call(_aten.mul.Tensor, a, 0))  # an empty result divides nothing
    is_zero = call(_aten.eq.Scalar, b, 0)
    is_valid = call(_aten.logical_not.default, call(_aten.any.default, is_zero))
    node.graph.call_function(_aten._assert_async.msg, (is_valid, _BY_ZERO))
    negates = call(_aten.eq.Scalar, b, -1 if dtype.is_signed else 0)
    one = call(_aten.full.default, [], 1, dtype=dtype, device=torch.device("cpu"))
    b = call(_aten.where.self, call(_aten.logical_or.default, is_zero, negates), one, b)
    packet = node.target.overloadpacket  # type: ignore[union-attr]
    if packet is _aten.remainder:
        return call(_aten.remainder.Tensor, a, b)
    mode = node.kwargs.get("rounding_mode", "floor" if packet is _aten.floor_divide else "trunc")
    quotient = call(_aten.div.Tensor_mode, a, b, rounding_mode=mode)
    if packet is _aten.fmod:  # Inductor's own goes through float64, and loses digits
        return call(_aten.sub.Tensor, a, call(_aten.mul.Tensor, quotient, b))
    return call(_aten.where.self, negates, call(_aten.neg.default, a), quotient)


def _call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Inductor reads each node's type from its fake value."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fx.map_arg(args, lambda x: x.meta["val"]), **kwargs)
    return node
