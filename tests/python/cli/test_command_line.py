"""The `onnxrnn` command."""

import sys

import numpy as np
import onnx
import pytest
import torch

from onnxrnn import _cli
from onnxrnn.models._translate.handlers import HANDLERS
from onnxrnn.models._translate.handlers.recurrent import recurrent
from support.forms import assert_agrees, floats, parse
from support.marks import needs_torchscript
from support.processes import run_python
from support.shared_data import shared_path

SMALL = "(float[T, N, 3] x) => (y) { y = RNN<hidden_size = 4, clip = 1.5>(x, W, R) }"
SUFFIXES = [pytest.param(".pt", marks=needs_torchscript), ".pt2"]


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs the command in an empty folder that holds small.onnx: the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(SMALL, W=floats(1, 4, 3), R=floats(1, 4, 4)), "small.onnx")

    def run(*arguments):
        try:
            status = _cli.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


def load(name):
    return torch.jit.load(name) if name.endswith(".pt") else torch.export.load(name).module()


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.slow
def test_runs_as_a_module():
    output = run_python("-m", "onnxrnn", "inspect", shared_path("models", "silero_vad.onnx"))
    for line in ("state: float32 [2, ?, 128]", "Recurrent nodes: 4", "Unsupported operators: none"):
        assert line in output
    assert output.count("W [1, 512, 128]") == 4


def test_inspect(command):
    status, output, _ = command("inspect", "small.onnx", "--shape", "x=7,batch,3")
    assert status == 0
    assert "attributes: hidden_size=4 clip=1.5" in output
    assert "inputs: X [7, batch, 3], W [1, 4, 3], R [1, 4, 4]" in output
    assert "outputs: Y [7, 1, batch, 4]" in output


def test_unsupported_operators_and_odd_names(command):
    model = parse("(float[N] x) => (y) { a = Odd(x) b = Odd(a) y = vendor.Other(b) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "x\x1b[2J\nForged: é"
    model.graph.node[0].name = model.producer_name = "\x1b]0;title\x07"
    onnx.save(model, "odd.onnx")
    status, output, _ = command("inspect", "odd.onnx")
    assert status == 0
    assert "  Odd (2)\n  vendor.Other (1)\n" in output
    assert r"  x\x1b[2J\nForged: é: float32 [N]" in output
    status, _, errors = command("convert", "odd.onnx", "-o", "out.pt2")
    assert status == 1
    assert "Odd node" in errors
    assert "\x1b" not in output + errors


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_convert_silero(command, suffix, tmp_path):
    path = shared_path("models", "silero_vad.onnx")
    options = "--constant", "sr=16000", "--shape", "input=batch,576"
    status, output, errors = command("convert", path, "-o", f"vad{suffix}", *options)
    assert status == 0
    assert "agrees with ONNX Runtime" in output
    assert "Verifying..." in errors
    assert files_in(tmp_path) == ["small.onnx", f"vad{suffix}"]
    module = load(f"vad{suffix}")
    samples = ([floats(n, 576), floats(2, n, 128), np.array(16000)] for n in (1, 7))
    assert_agrees(path, lambda x, state, _: module(x, state), *samples, tolerance=1e-4)


@pytest.mark.parametrize("end", ["p = MatMul(h, m) y = Add(p, bias)", "y = Reshape(h, rows)"])
def test_size_one_works_or_is_reported(command, end):
    text = f"""(float[T, N, 3] x) => (y) {{
        half = Slice(x, start, end, start, step) all = RNN<hidden_size = 4>(half, W, R)
        h = Squeeze(all, one) {end}
    }}"""
    stored = {"W": floats(1, 4, 3), "R": floats(1, 4, 4), "m": floats(4, 2), "bias": floats(2)}
    stored |= {"start": [0], "end": [2**62], "step": [2], "one": [1], "rows": [-1, 4]}
    onnx.save(parse(text, **stored), "half.onnx")
    status, output, _ = command("convert", "half.onnx", "-o", "out.pt2")
    assert status == 0
    module = load("out.pt2")
    assert_agrees("half.onnx", module, [floats(9, 1, 3)])
    if "The file refuses size 1 for axis T" in output:
        with pytest.raises((AssertionError, RuntimeError)):
            module(torch.zeros(1, 2, 3))
    else:
        assert_agrees("half.onnx", module, [floats(1, 2, 3)])


def test_a_file_that_is_wrong_at_size_one_is_not_written(command):
    onnx.save(parse("(float[N, 3] x) => (y) { s = Squeeze(x) y = Shape(s) }"), "rank.onnx")
    status, output, _ = command("convert", "rank.onnx", "-o", "out.pt2")
    assert status == 1
    assert "DIFFERS" in output


def test_convert_without_onnx_runtime(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        status, output, _ = command("convert", "small.onnx", "-o", "out.pt2")
    assert status == 0
    assert "Not verified: ONNX Runtime is not installed" in output
    assert_agrees("small.onnx", load("out.pt2"), [floats(5, 2, 3)], [floats(1, 1, 3)])


def test_a_result_that_differs_is_not_written(command, tmp_path, monkeypatch):
    monkeypatch.setitem(HANDLERS, "RNN", lambda b, op: b.emit(torch.neg, recurrent(b, op)[0]))
    (tmp_path / "out.pt2").write_text("earlier")
    status, output, errors = command("convert", "small.onnx", "-o", "out.pt2")
    assert (status, (tmp_path / "out.pt2").read_text()) == (1, "earlier")
    assert "DIFFERS" in output
    assert "out.pt2 was not written" in errors
    assert files_in(tmp_path) == ["out.pt2", "small.onnx"]
    assert command("convert", "small.onnx", "-o", "out.pt2", "--no-verify")[0] == 0


def test_an_interrupted_write_leaves_nothing(command, tmp_path, monkeypatch):
    def interrupt(file):
        assert file.read(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.export, "load", interrupt)
    assert command("convert", "small.onnx", "-o", "out.pt2")[0] == 130
    assert files_in(tmp_path) == ["small.onnx"]


def test_an_undecided_if_gets_a_short_message(command):
    text = """(float[N, 3] x, bool c) => (y) { ["If_0"] y = If<
        then_branch = a () => (a) { a = Neg(x) },
        else_branch = b () => (b) { b = ReduceSum<keepdims = 0>(x) }
    >(c) }"""
    onnx.save(parse(text), "if.onnx")
    status, _, errors = command("convert", "if.onnx", "-o", "out.pt2")
    assert status == 1
    assert "If node 'If_0' cannot be exported" in errors.splitlines()[-1]
    assert all("..." in line for line in errors.splitlines()[:-1])


def test_bench_times_the_forms_that_it_can_make(command):
    from torch._inductor import config

    with config.patch({"cpp.cxx": (None, "absent++")}):
        status, output, _ = command("bench", "small.onnx", "--shape", "x=10,1,3")
    assert status == 0
    inputs, _, *rows, note = output.splitlines()
    assert "x [10, 1, 3]" in inputs
    assert note.startswith("Not timed, AOTInductor: AOTInductor needs a C++ compiler")
    times = {line[:24].strip(): line[24:].split() for line in rows}
    assert {"onnxrnn, eager", "onnxrnn, frozen", "ONNX Runtime"} <= times.keys()
    assert all(0 < float(row[0]) <= float(row[2]) and row[1] == "ms" for row in times.values())


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("inspect absent.onnx", "absent.onnx: No such file"),
        ("inspect .", "Is a directory"),
        ("inspect cut.onnx", "truncated"),
        ("bench text.onnx", "another format"),
        ("convert empty.onnx -o out.pt2", "not a complete ONNX model"),
        ("convert small.onnx", "-o/--output"),
        ("convert small.onnx -o out.pt --aot", "--aot needs an output that ends in .pt2"),
        ("convert small.onnx -o out.bin", "ending in .onnxrnn, .pt or .pt2"),
        ("convert small.onnx -o absent/out.pt2", "folder 'absent' does not exist"),
        ("convert small.onnx -o out.pt2 --constant sr", "expected INPUT=VALUE"),
        ("convert small.onnx -o out.pt2 --constant x=fast", "expected a number"),
        ("convert small.onnx -o out.pt2 --constant sr=1", "names 'sr', expected one of the inputs"),
        ("convert small.onnx -o out.pt2 --shape x=1,-2,3", "expected a size, a name or ?"),
        ("convert small.onnx -o out.pt2 --shape x=1,2", "must fit the model's shape"),
        ("inspect small.onnx --shape x=1,2,3 --shape x=2,2,3", "twice"),
        ("bench small.onnx --threads 0", "1 or more"),
        ("train small.onnx", "invalid choice"),
        ("", "required"),
    ],
)
def test_one_line_names_the_cause(command, tmp_path, arguments, cause):
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "small.onnx").read_bytes()[:150])
    (tmp_path / "text.onnx").write_text("<html>Not found</html>\n")
    (tmp_path / "empty.onnx").touch()
    status, output, errors = command(*arguments.split())
    assert status in (1, 2)
    assert not output
    (line,) = errors.splitlines()
    assert cause in line
    assert not (tmp_path / "out.pt2").exists()


def test_inspect_lists_weights_and_values_on_request(command):
    text = "(float[N, 3] x) => (y) { inner = MatMul(x, W)  y = Unique(inner) }"
    onnx.save(parse(text, W=floats(3, 5)), "cut.onnx")
    assert "Values" not in command("inspect", "cut.onnx")[1]
    assert "  inner: float32 [N, 5] from MatMul\n" in command("inspect", "cut.onnx", "--values")[1]
    status, output, _ = command("inspect", "cut.onnx", "--weights", "--output-value", "inner")
    assert status == 0
    assert output.endswith("Weights:\n  W: float32 [3, 5]\n")

    status, output, _ = command("convert", "cut.onnx", "--out", "m.pt2", "--output-value", "inner")
    assert status == 0
    assert "agrees with ONNX Runtime" in output
    x = floats(4, 3)
    np.testing.assert_allclose(load("m.pt2")(torch.tensor(x)), x @ floats(3, 5), atol=1e-6)
