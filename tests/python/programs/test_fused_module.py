"""What `fuse` takes and refuses, and what its module does beyond computing."""

import collections
import copy
import io
import pickle
import random
import struct
import threading

import numpy as np
import pytest
import torch
from torch import nn

import onnxrnn
from onnxrnn._program.format import seal
from programs.fusing import Calling, assert_close, fuse
from support.marks import needs_torchscript
from support.processes import run_python

Pair = collections.namedtuple("Pair", "h c")


class Streaming(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(5, width), nn.Linear(width, width)

    def forward(self, x, state, gain):
        h, c = self.cell(x, state)
        return gain * self.head(h).tanh(), (h, c)


def inputs_for(*streams, width=8):
    x, h, c = (torch.randn(*streams, 1, size) for size in (5, width, width))
    return x, (h, c), 2


@pytest.fixture
def pair():
    model = Streaming().requires_grad_(False)
    return model, onnxrnn.fuse(model, inputs_for())


def test_arguments_and_results_keep_their_nesting():
    def function(a, named, flag):
        return {"sum": [a + named["b"][0], None], "pair": Pair(a, named["c"].h * 2), "n": 3}

    def draw():
        return torch.randn(2), {"b": [torch.randn(2)], "c": Pair(torch.randn(3), None)}, True

    inputs = draw()
    result = fuse(function, *draw())(*inputs)
    assert_close(result, function(*inputs))
    assert result["pair"].c is result["pair"][1]


def test_arguments_may_be_named(pair):
    (model, fused), (x, state, gain) = pair, inputs_for()
    assert_close(fused(x, gain=gain, state=list(state)), model(x, state, gain))


def test_the_module_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.BatchNorm1d(3))
    before, x, generator = copy.deepcopy(model), torch.randn(4, 3), torch.get_rng_state()
    fused = onnxrnn.fuse(model, x)
    assert model.training and type(model[0]) is nn.Linear
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(model.state_dict(), before.state_dict(), 0)
    assert_close(fused(x), before.eval()(x))


def test_wrong_inputs_are_refused_by_name(pair):
    fused, (x, (h, c), _) = pair[1], inputs_for()
    for inputs, error, message in [
        ((x[0], (h, c), 2), RuntimeError, r"input 'x' must have shape \[1, 5\], got \[5\]"),
        ((x, (h, c[:, 1:]), 2), RuntimeError, r"'state\[1\]' must have shape \[1, 8\], got \[1, 7"),
        ((x.double(), (h, c), 2), RuntimeError, "'x' must have dtype float32, got float64"),
        ((x, (h.to("meta"), c), 2), RuntimeError, r"'state\[0\]' must be a dense .* on meta"),
        ((x.to_sparse(), (h, c), 2), RuntimeError, "'x' must be a dense tensor"),
        ((x.numpy(), (h, c), 2), TypeError, "'x' must be a tensor, got ndarray"),
        ((x, h, 2), TypeError, "'state' must be a tuple, got Tensor"),
        ((x, (h,), 2), ValueError, "'state' must have 2 items, got 1"),
        ((x, (h, c), 3), ValueError, "'gain' was fused as 2, got 3"),
        ((x, (h, c)), TypeError, r"takes the arguments \['x', 'state', 'gain'\]"),
        ((x.clone().requires_grad_(), (h, c), 2), RuntimeError, "has no gradients"),
    ]:
        with pytest.raises(error, match=message):
            fused(*inputs)
    with pytest.raises(TypeError, match="'input_0' must be a tensor, got list"):
        fuse(torch.neg, x)([1.0])


def test_inputs_may_lie_anyhow_and_results_are_the_callers():
    fused = fuse(lambda x: (x, x, torch.ones(2), x + 1), torch.zeros(3, 4))
    unaligned = torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1).view(3, 4)
    imaginary = torch.randn(3, 4, dtype=torch.complex64).conj().imag  # with a lazy sign
    for x in (torch.randn(4, 6).t()[::2], torch.randn(4).expand(3, 4), unaligned, imaginary):
        first, kept = fused(x), x.clone()
        for each in first:
            each.fill_(7)
        assert_close(fused(x), (kept, kept, torch.ones(2), kept + 1), 0)


def test_modes_change_nothing(pair):
    (model, fused), inputs = pair, inputs_for()
    with torch.autocast("cpu"), torch.inference_mode():
        results = fused(*inputs), onnxrnn.fuse(model, inputs)(*inputs)
    assert_close(results, (fused(*inputs),) * 2, 0)
    assert torch.tensor(1e-40) * 1 > 0  # denormals are back


def counting():
    calls = iter(range(99))
    return lambda x: x + next(calls)


def delaying():
    line = collections.deque(torch.zeros(2) for _ in range(50))
    return lambda x: (line.append(x), line.popleft() + x)[1]


def test_a_draw_from_pythons_generator_gets_a_warning():
    with pytest.warns(UserWarning, match="random generator. The fused module does not draw again"):
        fuse(lambda x: x + 1 if random.random() < 2 else x, torch.ones(2))


KEPT = torch.zeros(2)
REFUSED = {
    "branch": (
        lambda x: x if x.sum() > 0 else -x,
        r"at .*test_fused_module.py:\d+ .*x.sum\(\) > 0",
    ),
    "item": (lambda x: x * x[0].item(), r"an \.item\(\) depends on an input"),
    "size": (lambda x: torch.arange(x[0].long()), "depends? on an input"),
    "mask": (lambda x: x[x > 0], "the size of what a mask selects"),
    "nonzero": (lambda x: x.nonzero(), "aten.nonzero.*the size of its result"),
    "tolist": (lambda x: x * x.tolist()[0], "tolist.*into Python"),
    "numpy": (lambda x: torch.from_numpy(np.sin(x.numpy())), "numpy.*into Python"),
    "list of tensors": (lambda x: torch.tensor([x[0], x[1]]), "tensor.*into Python"),
    "legacy constructor": (lambda x: torch.Tensor([x[0], x[1]]), "into Python"),
    "split": (lambda x: KEPT.tensor_split(x.long())[0] + x.sum(), "tensor_split.*into Python"),
    "unknown": (lambda x: x.sort().values, "aten.sort.*has no instruction"),
    "half": (lambda x: x.half().float(), "no values of torch.float16"),
    "bits": (lambda x: x.view(torch.int32) + 1, "reads torch.float32 as torch.int32"),
    "buffer": (lambda x: KEPT.mul_(1) + x, "writes to a tensor that outlasts the call"),
    "input": (lambda x: x.add_(1) * 2, "writes to its input 'input_0'"),
    "counter": (counting(), "calls differ from one to the next"),
    "delay line": (delaying(), "calls differ from one to the next"),
    "generator": (lambda x: x + torch.rand(2, generator=torch.Generator()), "generator of its own"),
    "large integer": (lambda x: x.long() + 2**60, r"2\^53"),
    "around torch": (
        lambda x: (y := torch.zeros(2), y.numpy().fill(1), y + x)[2],
        "does not follow",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_follows_from_data_is_refused_by_name(name):
    function, message = REFUSED[name]
    with pytest.raises(RuntimeError, match=f"fuse cannot hold .*{message}"):
        fuse(function, torch.ones(2))


class Keeping(nn.Module):
    h = None

    def forward(self, x):
        self.h = x if self.h is None else self.h * 0.5 + x
        return self.h


class Caching(nn.Module):
    window = None

    def forward(self, x):
        if self.window is None:
            self.window = torch.hann_window(len(x))
        return x * self.window * self.window[1].item()


def test_kept_state_is_refused_and_a_cache_is_not():
    with pytest.raises(RuntimeError, match="keeps state"):
        fuse(Keeping(), torch.zeros(4))
    x = torch.randn(4)
    assert_close(fuse(Caching(), torch.zeros(4))(x), Caching()(x))


def test_an_input_that_is_written_and_returned_stays_as_it_was():
    cache = torch.zeros(3)
    assert fuse(lambda x: x.add_(1), cache)(cache).tolist() == [1, 1, 1] and not cache.any()


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        (lambda n: torch.ones(3)[n], 3, "in range for an axis of size 3"),
        (lambda n: torch.ones(3).index_select(0, n), -1, "in range for an axis of size 3"),
        (lambda n: nn.functional.one_hot(n, 4), 4, "in range for an axis of size 4"),
        (lambda n: 7 // n, 0, "divided by zero"),
        (lambda n: n * n % 7, 2**30, r"below 2\^53"),
        (lambda n: n > 0, 2**62, r"below 2\^53"),
        (lambda n: onnxrnn.rnn(*torch.ones(3, 1, 1, 1), sequence_lens=n)[1], 2, "sequence_lens"),
    ],
)
def test_bad_data_raises(function, value, message):
    good = torch.tensor([1])
    fused = fuse(function, good)
    with pytest.raises(RuntimeError, match=message):
        fused(torch.tensor([value]))
    assert_close(fused(good), function(good))


def test_vmap_with_any_axes_and_any_number_of_streams(pair):
    model, fused = pair
    x, (h, c), _ = inputs_for(2, 3)

    def nested(module):
        inner = torch.vmap(lambda x, h: module(x, (h, c[0, 0]), 2), (0, 1), 1)
        return torch.vmap(inner)(x, h.transpose(1, 2))

    assert_close(nested(fused), nested(onnxrnn.freeze(model)))
    assert torch.vmap(fused, (0, 0, None))(*inputs_for(0))[0].shape == (0, 1, 8)
    with pytest.raises(RuntimeError, match=r"'x' must have shape \[1, 5\], got \[3, 1, 5\]"):
        torch.vmap(fused, (0, 0, None))(*inputs_for(2, 3))


def test_each_stream_draws_its_own_numbers():
    fused, x = fuse(torch.rand_like, torch.zeros(9)), torch.zeros(2, 9)
    assert not torch.equal(*torch.vmap(fused, randomness="different")(x))
    assert torch.equal(*torch.vmap(fused, randomness="same")(x))


@pytest.mark.parametrize(("width", "streams"), [(64, 300), (700, 1)])
def test_the_bits_do_not_depend_on_torchs_threads(width, streams, set_threads):
    fused = torch.vmap(onnxrnn.fuse(Streaming(width), inputs_for(width=width)), (0, 0, None))
    inputs, results = inputs_for(streams, width=width), []
    for count in (1, 2, 3):
        set_threads(count)
        results.append(fused(*inputs))
    assert_close(results[1:], results[:1] * 2, 0)


def test_threads_share_a_module(pair):
    (model, fused), calls, results = pair, [inputs_for() for _ in range(8)], {}

    def run(index):
        results[index] = [fused(*calls[index]) for _ in range(300)][-1]

    threads = [threading.Thread(target=run, args=(index,)) for index in range(8)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_close([results[index] for index in range(8)], [model(*each) for each in calls])


_IDLE_THREADS = """
import threading, torch, onnxrnn
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
torch.set_num_threads(1)
x = torch.zeros(1, 128)
fused, barrier = onnxrnn.fuse(torch.nn.LSTMCell(128, 128), x), threading.Barrier(201)
def serve():
    fused(x), fused(x), barrier.wait(), barrier.wait()
before = resident()
for _ in range(200):
    threading.Thread(target=serve).start()
barrier.wait(), print(resident() - before), barrier.wait()
"""


@pytest.mark.slow
def test_idle_threads_keep_little_memory():
    assert int(run_python("-c", _IDLE_THREADS)) < 25e6


def through(save, load, module):
    save(module, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def test_copies_and_files(pair, tmp_path):
    (model, fused), inputs = pair, inputs_for()
    fused.note = "kept"
    fused.save(tmp_path / "model.bin")
    copies = [copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)), onnxrnn.freeze(fused)]
    assert [each.note for each in copies] == ["kept"] * 3
    for each in (*copies, onnxrnn.load(tmp_path / "model.bin")):
        assert_close(each(*inputs), model(*inputs))


def test_a_state_dict_of_the_same_ports_loads(pair):
    (model, fused), inputs = pair, inputs_for()
    other = onnxrnn.fuse(Streaming(), inputs, weights=torch.float16)
    other(*inputs)
    other.load_state_dict(through(torch.save, torch.load, fused.state_dict()))
    assert_close(other(*inputs), model(*inputs))
    with pytest.raises(RuntimeError, match=r"must be a program with .*\[1, 9\]"):
        other.load_state_dict(onnxrnn.fuse(Streaming(9), inputs_for(width=9)).state_dict())


@needs_torchscript
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript(pair):
    (model, fused), inputs = pair, inputs_for()
    for scripted in (torch.jit.script(fused), onnxrnn.to_torchscript(fused, inputs)):
        assert_close(through(torch.jit.save, torch.jit.load, scripted)(*inputs), model(*inputs))
    with pytest.raises(torch.jit.Error, match="gain was fused as 2"):
        torch.jit.script(fused)(*inputs[:2], 3)
    outer, x = (
        nn.Sequential(fuse(lambda x: x.exp() + 0 * torch.rand(1), torch.zeros(3))),
        torch.randn(3),
    )
    for form in (torch.jit.trace(outer, x, check_trace=False), torch.jit.script(outer)):
        assert_close(form(-x), (-x).exp())


def test_export_and_compile(pair):
    (model, fused), inputs = pair, inputs_for()
    program = through(
        torch.export.save, torch.export.load, torch.export.export(fused, inputs_for())
    )
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_close([program.module()(*inputs), compiled(*inputs)], [model(*inputs)] * 2)
    x, streams = torch.randn(5, 3), torch.vmap(fuse(torch.exp, torch.zeros(3)))
    assert_close(torch.compile(streams, fullgraph=True, backend="aot_eager")(x), x.exp())


def test_onnx_is_refused(tmp_path):
    with pytest.raises(NotImplementedError, match="export the module that was given to fuse"):
        onnxrnn.to_onnx(fuse(torch.exp, torch.zeros(3)), (torch.zeros(3),), tmp_path / "out.onnx")


@pytest.mark.slow
def test_inductor(pair):
    (model, fused), inputs = pair, inputs_for()
    assert_close(torch.compile(fused, fullgraph=True)(*inputs), model(*inputs))


@pytest.mark.parametrize("weights", ["float32", "float16", "bfloat16", "int8"])
def test_weights_are_stored_as_freeze_stores_them(weights):
    model, inputs, dtype = Streaming(128), inputs_for(width=128), getattr(torch, weights)
    fused = onnxrnn.fuse(model, inputs, weights=dtype)
    assert_close(fused(*inputs), onnxrnn.freeze(model, weights=dtype)(*inputs))
    hidden = fuse(lambda x: model.head(x), inputs[1][0], weights=dtype)  # which `freeze` cannot see
    assert f"linear 128 to 128: {weights}" in str(hidden)
    for line in (
        "inputs: x float32[1, 5], state[0] float32[1, 128]",
        "instructions: ",
        f"1 x LSTM 5 to 128: {weights}",
        f"1 x linear 128 to 128: {weights}",
        "bytes for each stream",
    ):
        assert line in str(fused)


def resealed(content, offset, number):
    struct.pack_into("<q", content, offset, number)
    seal(content)
    return content


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-8], "truncated or damaged"),
        (lambda x: x[:50], "truncated, damaged or something else"),
        (lambda x: x[:300] + bytes([x[300] ^ 1]) + x[301:], "checksum is wrong"),
        (lambda x: resealed(x, 8, 2), "format version 2.*upgrade"),
        (
            lambda x: resealed(x, 128 + struct.unpack_from("<q", x, 16)[0], 0),
            "damaged after . instr",
        ),
    ],
)
def test_a_damaged_or_newer_file_is_refused(damage, message, pair, tmp_path):
    (tmp_path / "model").write_bytes(damage(bytearray(pair[1].packed.numpy())))
    with pytest.raises(ValueError, match=message):
        onnxrnn.load(tmp_path / "model")


def test_a_program_is_checked_again_once_it_is_written_to(pair):
    pair[1](*inputs_for())
    pair[1].packed[200] += 1
    with pytest.raises(RuntimeError, match="checksum is wrong"):
        pair[1](*inputs_for())


def test_bad_arguments_are_named(pair):
    x = torch.zeros(2)
    for arguments, options, error, message in [
        ((abs, x), {}, TypeError, "module must be a torch.nn.Module"),
        ((Calling(abs), None), {}, TypeError, "example_inputs must be a tuple"),
        ((Calling(abs), (x.numpy(),)), {}, TypeError, "input_0 must be a tensor.*got ndarray"),
        ((Calling(abs), x.to("meta")), {}, ValueError, "must be on the CPU, got input_0 on meta"),
        ((Calling(abs), x), {"weights": "int8"}, ValueError, "weights must be one of"),
        ((Calling(lambda x: {1: x}), x), {}, TypeError, "output must be a tensor"),
        ((pair[1], inputs_for()), {}, TypeError, "fused already"),
    ]:
        with pytest.raises(error, match=message):
            onnxrnn.fuse(*arguments, **options)
