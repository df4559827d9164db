"""The Meta kernels, with plain and with symbolic sizes."""

import pytest
import torch
from hypothesis import given
from torch.fx.experimental.proxy_tensor import make_fx

from support.samples import DTYPES, KINDS, make_busy_call, make_call
from support.strategies import calls


def assert_meta_describes_cpu(call, dtype=torch.float32):
    on_meta = call.apply(call.tensors(dtype, device="meta"))
    for meta, real, expected in zip(on_meta, call.run(dtype), call.expected(), strict=True):
        assert meta.is_meta
        assert (meta.shape, meta.dtype, meta.stride()) == (expected.shape, dtype, real.stride())


@given(calls())
def test_meta_outputs_describe_the_real_ones(call):
    assert_meta_describes_cpu(call)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("empty", "TNIH")
def test_meta_with_an_empty_dimension(kind, dtype, empty):
    assert_meta_describes_cpu(make_call(kind, **{empty: 0}), dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [0, 1])
def test_steps_and_batch_stay_symbolic(kind, layout):
    call = make_busy_call(kind, 11, 13, layout=layout)
    graph = make_fx(lambda tensors: call.apply(tensors), tracing_mode="symbolic")(
        call.tensors()
    ).graph
    X = graph.find_nodes(op="placeholder")[0].meta["val"]
    (node,) = graph.find_nodes(op="call_function", target=getattr(torch.ops.onnxrnn, kind).default)

    def sizes(tensor):
        return [size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape]

    first, second, _ = sizes(X)
    assert first.is_symbol and second.is_symbol
    Y, *states = map(sizes, node.meta["val"])
    assert Y[:3] == ([first, second, 2] if layout else [first, 2, second])
    assert all(state[:2] == ([first, 2] if layout else [2, second]) for state in states)


@pytest.mark.parametrize("kind", KINDS)
def test_opcheck(kind):
    call = make_busy_call(kind)
    arguments = tuple(call.tensors().values())
    torch.library.opcheck(getattr(torch.ops.onnxrnn, kind).default, arguments, call.op_attributes())
