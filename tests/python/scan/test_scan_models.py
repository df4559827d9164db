"""A model that calls `scan`, in torch's tools and ours."""

import re

import onnx
import onnxruntime
import pytest
import torch
from looping import fused, leaf, loop, loss_of, shared_cells, with_gradients
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import onnxrnn
from support.marks import needs_torchscript
from support.processes import run_python


class Model(nn.Module):
    def __init__(self, name="LayerNormLSTM", reverse=False):
        super().__init__()
        self.cell, self.head = getattr(shared_cells(), name)(4, 8).eval(), nn.Linear(8, 2)
        self.name, self.reverse, self.run = name, reverse, fused
        self.least = 2 if name == "SLSTM" else 1  # torch exports einsum for either 1 or more
        self.free = ({0: Dim("steps"), 1: Dim("batch", min=self.least)},)

    def forward(self, x):
        h = x.new_zeros(x.size(1), 8)
        state = {"WorldModelGRU": h, "SLSTM": (h, h, h + 1, h)}.get(self.name, (h, h))
        xs = (x, x[..., 0] > 1) if self.name == "WorldModelGRU" else x
        ys, state = self.run(self.cell, xs, state, reverse=self.reverse)
        return self.head(ys[-1] if isinstance(ys, tuple) else ys), state

    def as_loop(self, x):
        self.run = loop
        try:
            return self(x)
        finally:
            self.run = fused


@pytest.fixture(params=["LayerNormLSTM", "WorldModelGRU", "ZoneoutLSTM", "SLSTM", "Spiking"])
def model(request):
    torch.set_default_dtype(torch.float32)
    return Model(request.param, reverse=request.param == "WorldModelGRU")


def assert_takes_any_size(model, other):
    for steps, batch in [(5, 3), (1, model.least), (9, 2)]:
        x = torch.randn(steps, batch, 4)
        torch.testing.assert_close(other(x), model.as_loop(x), rtol=1e-4, atol=1e-4)


@pytest.mark.quick("LayerNormLSTM")
def test_export(model, tmp_path):
    program = torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=model.free)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_takes_any_size(model, onnxrnn.load(tmp_path / "model.pt2"))


@pytest.mark.slow
def test_an_exported_program_trains_or_warns(recwarn):
    model, x = Model(), leaf(5, 3, 4)
    exported = torch.export.export(model, (x.detach(),)).module()
    has_warned = any("wrong gradients" in str(each.message) for each in recwarn)
    assert has_warned == (torch.__version__ < "2.15")
    if not has_warned:
        expected = with_gradients(model.as_loop(x), [x])
        torch.testing.assert_close(with_gradients(exported(x), [x]), expected, rtol=1e-3, atol=1e-3)


@needs_torchscript
@pytest.mark.quick("WorldModelGRU")
def test_torchscript(model, tmp_path):
    onnxrnn.to_torchscript(model, (torch.randn(5, 3, 4),), model.free).save(tmp_path / "model.pt")
    assert_takes_any_size(model, onnxrnn.load(tmp_path / "model.pt"))


@pytest.mark.quick("WorldModelGRU")
def test_onnx(model, tmp_path):
    onnxrnn.to_onnx(model, (torch.randn(5, 3, 4),), path := tmp_path / "model.onnx", model.free)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Scan") == 1
    session = onnxruntime.InferenceSession(path)

    def run(x):
        y, *state = map(torch.from_numpy, session.run(None, {"x": x.numpy()}))
        return y, tuple(state) if len(state) > 1 else state[0]

    assert_takes_any_size(model, run)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.quick("LayerNormLSTM-False", "Spiking-True")
def test_compile(model, fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=fullgraph)
    if fullgraph and torch.__version__ < "2.15":
        with pytest.raises(RuntimeError, match="wrong gradients"):
            compiled(leaf(5, 3, 4))
        with torch.no_grad():
            return assert_takes_any_size(model, compiled)
    for i, (steps, batch) in enumerate([(5, 3), (9, 6)]):
        x = leaf(steps, batch, 4)
        leaves = [x, *model.parameters()]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = compiled(x)
        actual = results, torch.autograd.grad(loss_of(results), leaves)
        expected = with_gradients(model.as_loop(x), leaves)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.quick("SLSTM")
def test_fuse(model):
    x = torch.randn(5, 3, 4)
    torch.testing.assert_close(
        onnxrnn.fuse(model, (-x,))(x), model.as_loop(x), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant):
    model, x = Model("ZoneoutLSTM").train(), leaf(7, 2 + reentrant, 4)
    gradients = []
    for wrap in (lambda f, x: checkpoint(f, x, use_reentrant=reentrant), lambda f, x: f(x)):
        model.zero_grad()
        torch.manual_seed(1)
        wrap(lambda x: model(x)[0], x).sum().backward()
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_distributed_data_parallel(tmp_path):
    model, x = Model(), torch.randn(6, 2, 4)
    expected = torch.autograd.grad(model.as_loop(x)[0].sum(), list(model.parameters()))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        parallel = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            model.zero_grad()
            parallel(x)[0].sum().backward()
            torch.testing.assert_close([each.grad for each in model.parameters()], list(expected))
    finally:
        torch.distributed.destroy_process_group()


def test_the_flop_counter_sees_every_step():
    model, counts = Model(), []
    for run in (model, model.as_loop):
        with FlopCounterMode(display=False) as counter:
            run(torch.randn(6, 2, 4))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
def test_the_example_learns():
    def losses(batches):
        output = run_python("examples/train_layer_norm_lstm.py", "--batches", batches)
        loop_loss, scan_loss = map(float, re.findall(r"loss ([\d.]+)", output))
        return loop_loss, scan_loss

    # Training is chaotic: one changed bit moves the loop's own loss by 0.01 in five batches.
    loop_loss, scan_loss = losses("2")
    assert scan_loss == pytest.approx(loop_loss, abs=0.002)
    assert max(losses("100")) < 2.7  # of a uniform guess, it is about 4.6
