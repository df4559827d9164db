"""`to_aoti` and `load`. Compiling is slow, so the tests share few packages."""

import json
import re
import sys
import threading
import zipfile

import onnx
import pytest
import torch
from torch import nn
from torch._inductor import config

import onnxrnn
from onnxrnn import _cli
from support.comparison import assert_same
from support.forms import assert_agrees, floats, parse
from support.marks import IS_OLDEST_TORCH, needs_torchscript
from support.shared_data import shared_path

SILERO = "models", "silero_vad.onnx"


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(3, 8, 3, stride=2), nn.Linear(4, 2)
        self.lstm, self.gru = nn.LSTM(8, 5), onnxrnn.nn.GRU(5, 4)
        self.W, self.R = nn.Parameter(torch.rand(1, 5, 5)), nn.Parameter(torch.rand(1, 5, 5) / 5)

    def forward(self, x, state, lengths, gain):
        y, state = self.lstm(self.conv(x).relu().permute(2, 0, 1), state)
        y = onnxrnn.rnn(y, self.W, self.R)[0].squeeze(1)  # an operator that stays unpacked
        scores = gain * self.head(self.gru(y, None, lengths)[0])
        return {
            "scores": scores,
            "state": state,
            "share": lengths.div(lengths, rounding_mode="trunc"),
        }


def inputs_for(batch, length):
    state = torch.randn(1, batch, 5), torch.randn(1, batch, 5)
    return torch.randn(batch, 3, length), state, torch.ones(batch, dtype=torch.int64), 2


@pytest.fixture(scope="module")
def streaming(tmp_path_factory):
    model, path = Streaming().eval(), tmp_path_factory.mktemp("a folder") / "model.pt2"
    N, T = torch.export.Dim("N", max=50), torch.export.Dim.DYNAMIC
    shapes = {0: N, 2: T}, ({1: N}, {1: N}), {0: N}, None
    onnxrnn.to_aoti(model, inputs_for(2, 9), path, shapes)
    return model, path, onnxrnn.load(path)


@pytest.mark.parametrize(("batch", "length"), [(2, 9), (1, 9), (7, 300), (3, 4), (1, 3)])
def test_free_sizes_and_nested_values(streaming, batch, length):
    model, _, package = streaming
    x, state, lengths, gain = inputs_for(batch, length)
    expected = model(x, state, lengths, gain)
    assert type(model.lstm) is nn.LSTM
    assert package(x, state, lengths, gain).keys() == expected.keys()
    assert_same(package(x.mT.contiguous().mT, state, gain=gain, lengths=lengths), expected)
    assert_same(package(torch._neg_view(-x), state, lengths, gain), expected)


def test_wrong_inputs_are_refused_by_name(streaming, capfd):
    package, (x, (h, c), lengths, gain) = streaming[2], inputs_for(2, 9)
    good = {"x": x, "state": (h, c), "lengths": lengths, "gain": gain}
    for change, message in [
        ({"x": x.double()}, "input 'x' must have dtype torch.float32, got torch.float64"),
        ({"x": x[0]}, r"input 'x' must have shape \[-1, 3, -1\].*got \[3, 9\]"),
        ({"x": x[:, :2]}, r"input 'x' must have shape"),
        ({"x": x[..., :0]}, "any size above 0"),
        ({"x": x[..., :2]}, r"x\.shape\[2\] = 2|size of at least 3"),
        ({"x": x.numpy()}, "input 'x' must be a tensor, got ndarray"),
        ({"x": x.to("meta")}, "on the CPU"),
        ({"x": x.to_sparse()}, "dense"),
        ({"state": (h, c[..., :4])}, r"input 'state\[1\]' must have shape"),
        ({"state": (h, c[:, :1])}, r"got .*state\[1\]\.shape\[1\] = 1"),
        ({"state": h}, "nested as the examples were"),
        ({"lengths": lengths + 9}, "must be in"),
        ({"lengths": lengths * 0}, "division or modulo by zero"),
        ({"gain": 3}, "input 'gain' was compiled as 2, got 3"),
        ({"other": 1}, "takes the arguments"),
    ]:
        package(**good)
        with pytest.raises((TypeError, ValueError, RuntimeError)) as refusal:
            package(**good | change)
        printed = capfd.readouterr().err if IS_OLDEST_TORCH else ""
        assert re.search(message, f"{refusal.value}{printed}")
    with pytest.raises(ValueError, match=r"<= 50, got .* = 51"):
        package(*inputs_for(51, 9))


def compile_a_squeeze_without_axes(rows, path):
    module = onnxrnn.convert(parse("(float[N, 3] x) => (y) { y = Squeeze(x) }"))
    onnxrnn.to_aoti(module, (torch.ones(rows, 3),), path, ({0: torch.export.Dim("N")},))


def test_an_example_whose_free_size_is_squeezed_away_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="squeezes without axes"):
        compile_a_squeeze_without_axes(1, tmp_path / "model.pt2")


@pytest.mark.slow
def test_a_squeeze_without_axes_refuses_the_size_that_changes_its_rank(tmp_path):
    compile_a_squeeze_without_axes(2, tmp_path / "model.pt2")
    with pytest.raises(ValueError, match=r"x\.shape\[0\] != 1"):
        onnxrnn.load(tmp_path / "model.pt2")(torch.ones(1, 3))


def test_threads_share_a_package(streaming):
    model, _, package = streaming
    calls, results = [inputs_for(n, 40) for n in range(1, 5)], {}

    def run(index):
        x, state, lengths, gain = calls[index]
        for _ in range(30):
            with pytest.raises(RuntimeError):  # the others must still get their turn
                package(x, state, lengths + 99, gain)
            results[index] = package(*calls[index])

    threads = [threading.Thread(target=run, args=(index,)) for index in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for index, inputs in enumerate(calls):
        assert_same(results[index], model(*inputs))


def test_other_threads_run_during_a_call(streaming):
    x, state, lengths, _ = inputs_for(1, 3000)
    go, ran, kept = threading.Event(), [], []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so this thread loses the GIL only where it gives it up
    try:
        other.start()
        go.set()
        while not ran and len(kept) < 1000:  # freeing a result would give it up too
            kept.append(streaming[2]._loader.run([x, *state, lengths]))
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_autocast_changes_nothing(streaming):
    model, path, package = streaming
    x, state, lengths, _ = inputs = inputs_for(2, 9)
    expected = model(*inputs)
    as_in_cpp = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    with torch.autocast("cpu"):
        results = package(*inputs), as_in_cpp.run([x, *state, lengths])[0]
        assert torch.is_autocast_enabled("cpu")
    assert_same(results, (expected, expected["scores"]))


class Divisions(nn.Module):
    def forward(self, a, b, count):
        in_branches = torch.cond(a[0] > 0, lambda a, b: a // b, lambda a, b: a % b, (a, b))
        of_sizes = torch.full([1], a.size(0) % count.item())
        return a.div(b, rounding_mode="trunc"), a // b, a % b, a.fmod(b), in_branches, of_sizes


@pytest.mark.slow
def test_no_integer_division_ends_the_process(tmp_path):
    lowest, large = -(2**63), 2**60 + 1
    a, b, count = torch.tensor([7, -7, large, lowest]), torch.tensor([2, 2, 4, -1]), torch.tensor(3)
    onnxrnn.to_aoti(Divisions(), (a, b.abs(), count), tmp_path / "model.pt2")
    package = onnxrnn.load(tmp_path / "model.pt2")
    truncated, floored = [3, -3, 2**58, lowest], [3, -4, 2**58, lowest]
    expected = [truncated, floored, [1, 1, 1, 0], [1, -1, 1, 0], floored, [1]]
    assert [each.tolist() for each in package(a, b, count)] == expected
    for inputs in ((a, b - 2, count), (a, b, count - 3)):
        with pytest.raises(RuntimeError):
            package(*inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torch": "2.3"}, "compiled for torch 2.3, and this is"),
        ({"platform": "Linux riscv64"}, "compiled for platform Linux riscv64"),
        ({"extensions": ["avx9"]}, "a processor with avx9, which this one lacks"),
        ({"version": 2}, "format 2, .* upgrade"),
        (None, "does not say which inputs"),
    ],
)
def test_a_package_for_another_machine_is_refused(streaming, change, message, tmp_path):
    with zipfile.ZipFile(streaming[1]) as old, zipfile.ZipFile(tmp_path / "new.pt2", "w") as new:
        for name in old.namelist():
            if not name.endswith("onnxrnn.json"):
                new.writestr(name, old.read(name))
            elif change:
                new.writestr(name, json.dumps(json.loads(old.read(name)) | change))
    with pytest.raises((RuntimeError, ValueError), match=message):
        onnxrnn.load(tmp_path / "new.pt2")


def test_damaged_and_foreign_files_are_refused(streaming, tmp_path):
    content, path = bytearray(streaming[1].read_bytes()), tmp_path / "file"
    content[len(content) // 2] ^= 1
    for write, message in [
        (lambda: path.write_bytes(content), "is damaged"),
        (lambda: path.write_bytes(content[:5000]), "not a zip file"),
        (lambda: path.write_bytes(shared_path(*SILERO).read_bytes()), "onnxrnn.convert"),
        (lambda: torch.save({}, path), "torch.load"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            onnxrnn.load(path)
    with pytest.raises(FileNotFoundError):
        onnxrnn.load(tmp_path / "absent.pt2")


@pytest.mark.parametrize("form", [pytest.param("script", marks=needs_torchscript), "program"])
def test_load_reads_the_other_forms_under_any_name(form, tmp_path):
    layer, x = onnxrnn.freeze(nn.GRU(3, 4)), torch.rand(5, 2, 3)
    with (tmp_path / "file").open("wb") as file:
        if form == "script":
            torch.jit.save(torch.jit.script(layer), file)
        else:
            torch.export.save(torch.export.export(layer, (x,)), file)
    assert_same(onnxrnn.load(tmp_path / "file")(x), layer(x))


def test_no_compiler_and_kept_state(tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            return x + self.total.add_(1)

    arguments = Counting(), (torch.rand(1),), tmp_path / "out.pt2"
    with config.patch({"cpp.cxx": (None, "absent++")}), pytest.raises(RuntimeError, match="CXX"):
        onnxrnn.to_aoti(*arguments)
    with pytest.raises(RuntimeError, match="keeps state in 'total'"):
        onnxrnn.to_aoti(*arguments)
    with pytest.raises(RuntimeError, match=r"writes to example_inputs\[0\]"):
        onnxrnn.to_aoti(nn.ReLU(inplace=True), *arguments[1:])
    assert not list(tmp_path.iterdir())


def test_silero_streams_as_in_onnx_runtime(tmp_path, compiling_once):
    path, (x, state) = shared_path(*SILERO), (torch.zeros(1, 576), torch.zeros(2, 1, 128))
    onnxrnn.to_aoti(onnxrnn.convert(path, constants={"sr": 16000}), (x, state), tmp_path / "vad")
    vad = onnxrnn.load(tmp_path / "vad")
    for _ in range(2):
        x = torch.rand(1, 576)
        assert onnxrnn.verify(path, vad, (x, state))
        state = vad(x, state)[1]
    with pytest.raises(ValueError, match=r"input 'input' must have shape \[1, 576\], got \[3, 576"):
        vad(x.repeat(3, 1), state)
    with pytest.raises(TypeError, match="takes the arguments"):
        vad(x)


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    text = """(float[N, 3, T] x) => (y) {
        c = Conv<pads = [2, 0]>(x, K) r = Relu(c) t = Transpose<perm = [2, 0, 1]>(r)
        g = GRU<hidden_size = 4>(t, W, R) y = Softmax(g) }"""
    model = parse(text, K=floats(5, 3, 3), W=floats(1, 12, 5), R=floats(1, 12, 4))
    onnx.save(model, source := tmp_path / "model.onnx")
    assert _cli.main(["convert", str(source), "-o", str(tmp_path / "out.pt2"), "--aot"]) == 0
    output, progress = capsys.readouterr()
    assert "agrees with ONNX Runtime" in output and "refuses" not in output
    assert "Compiling with AOTInductor..." in progress
    samples = ([floats(n, 3, t)] for n, t in ((1, 1), (1, 40), (5, 1), (33, 7)))
    assert_agrees(model, onnxrnn.load(tmp_path / "out.pt2"), *samples)
