"""Times fused models, InferenceSession and the C runtime beside ONNX Runtime, on one thread."""

import collections
import json
import pickle
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import onnxrnn
from frame_models import MODELS
from loop_models import LOOP_MODELS, slanet
from models import made_up
from onnxrnn._program import format, passes
from timing import Report, microseconds, parser, race

HERE = Path(__file__).resolve().parent
DATA = HERE.parents[1] / "shared"
ONE_FRAME = ["silero_vad", "dtln_1", "dtln_aec_1", "gtcrn", "fastenhancer_t", "ulunas", "bsrnn_xxt"]
SEQUENCES = ["plc_nsnetv2", "ppocr_en_rec", "beatnet", "dfn3_enc", "pyannote_seg3"]
LOOPS = ["nakdimon", "cntk_scan_lstm", *LOOP_MODELS, "slanet"]
STREAMS = 32

# In a new process: seconds to import, seconds from there to the first result, and peak bytes.
FIRST_RESULT = """
import pickle, sys, time
feed, start = pickle.load(open(sys.argv[3], "rb")), time.perf_counter()
Session = __import__(sys.argv[1]).InferenceSession
imported = time.perf_counter()
session = Session(sys.argv[2])
session.run(None, feed)
first = time.perf_counter()
for _ in range(5):
    session.run(None, feed)
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(imported - start, first - imported, int(peak) * 1024)
"""


class Case:
    """A model's file and inputs, and ONNX Runtime's call on them."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.name, self.constants = name, {}
        if name in MODELS:
            self.path = folder / f"{name}.onnx"
            model = MODELS[name]().eval()
            self.inputs = tuple(0.3 * torch.randn(shape) for shape in model.SHAPES)
            names = [f"input_{index}" for index in range(len(self.inputs))]
            onnxrnn.to_onnx(model, self.inputs, self.path, input_names=names)
        elif name in LOOPS[2:]:
            self.path = folder / f"{name}.onnx"
            feed = (LOOP_MODELS | {"slanet": slanet})[name](self.path)
            names, self.inputs = list(feed), tuple(feed.values())
        else:
            entry = json.loads((DATA / "zoo" / "inputs.json").read_text())[name]
            self.path, self.constants = (
                next(DATA.glob(f"*/{name}.onnx")),
                entry.get("constants", {}),
            )
            names = list(entry["runs"][0])
            self.inputs = tuple(made_up(**how) for how in entry["runs"][0].values())
        self.feed = {key: np.array(x) for key, x in self.constants.items()}
        self.feed |= {key: x.numpy() for key, x in zip(names, self.inputs, strict=True)}
        self.options = onnxruntime.SessionOptions()
        self.options.intra_op_num_threads, self.options.log_severity_level = 1, 3
        self.peer = partial(
            onnxruntime.InferenceSession(self.path, self.options).run, None, self.feed
        )

    def fused(self):
        """Also the seconds that `fuse` took."""
        module, start = onnxrnn.convert(self.path, constants=self.constants), time.perf_counter()
        return onnxrnn.fuse(module, self.inputs), time.perf_counter() - start

    def check(self, results):
        for ours, theirs in zip(results, self.peer(), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-3, 1e-3, err_msg=self.name)


def speedups_table(report, title, columns, rows):
    """Each row is a name, its speed-ups and any further cells, after ONNX Runtime's seconds."""
    report.table(title, ["Model", "ONNX Runtime", *columns])
    all_speedups = []
    for name, seconds, speedups, *rest in rows:
        all_speedups.append(speedups)
        report.row([name, microseconds(seconds), *(f"{x:.2f}x" for x in speedups), *rest])
    means = (
        f"**{statistics.geometric_mean(each):.2f}x**" for each in zip(*all_speedups, strict=True)
    )
    report.row(["**Geometric mean**", "", *means])


def session_of(case):
    session = onnxrnn.InferenceSession(case.path, case.options)
    for _ in range(5):
        case.check(session.run(None, case.feed))
    return partial(session.run, None, case.feed)


def frame_row(case, rounds):
    fused, seconds = case.fused()
    streams = [x.expand(STREAMS, *x.shape).contiguous() for x in case.inputs]
    calls = {"peer": case.peer, "one": partial(fused, *case.inputs)}
    calls |= {"many": partial(torch.vmap(fused), *streams), "session": session_of(case)}
    case.check(calls["one"]())
    case.check([y[-1] for y in calls["many"]()])
    peer, one, many, session = race(calls, rounds).values()
    return case.name, peer, [peer / one, peer * STREAMS / many, peer / session], f"{seconds:.2f} s"


def sequence_row(case, rounds):
    peer, ours = race({"peer": case.peer, "session": session_of(case)}, rounds).values()
    return case.name, peer, [peer / ours]


def peer_frames(case):
    """The median and the 99.9th percentile, from Python, whose call adds a few microseconds."""
    times = []
    for _ in range(2000):
        start = time.perf_counter()
        case.peer()
        times.append(time.perf_counter() - start)
    return [*np.percentile(times, [50, 99.9])]


def deployment_row(case, folder):
    """The two take turns, and each gives the turn with its lowest median."""
    case.fused()[0].save(folder / "model.onnxrnn")
    (folder / "feed").write_bytes(pickle.dumps(case.feed))
    command = folder / "frames", folder / "model.onnxrnn"
    turns = [(peer_frames(case), [*numbers_from(*command)]) for _ in range(7)]
    peer, (*ours, opening, memory) = map(min, zip(*turns, strict=True))
    cells = [f"{microseconds(median)} ({microseconds(tail)})" for median, tail in (peer, ours)]
    for package in ("onnxruntime", "onnxrnn"):
        command = sys.executable, "-c", FIRST_RESULT, package, case.path, folder / "feed"
        importing, first, peak = numbers_from(*command)
        cells.append(f"{importing:.2f} + {first:.2f} s, {peak / 1e6:.0f} MB")
    return [case.name, *cells, f"{opening:.3f} s, {memory / 1e6:.0f} MB"]


def numbers_from(*command):
    return map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())


def profile(case):
    """Prints where a frame's time goes. The instructions are caught on their way to the bytes."""
    code, plan_arena = [], passes.plan_arena
    format.passes.plan_arena = lambda given, *rest: code.extend(given) or plan_arena(given, *rest)
    program = case.fused()[0].packed
    format.passes.plan_arena = plan_arena
    runs = [torch.ops.onnxrnn._time_program(program, case.inputs, 0) for _ in range(300)]
    seconds = collections.Counter()
    for each, taken in zip(code, np.median(runs, 0), strict=True):
        seconds[f"{each.name} {[list(x) for x in each.fields if type(x) is tuple]}"] += taken
    print(f"\n{case.name}: {microseconds(seconds.total())} us")
    for label, taken in seconds.most_common(15):
        print(f"{microseconds(taken):>8}  {label}")


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--profile", action="store_true", help="time each instruction instead")
    options = arguments.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    report, folder, rounds = Report(options.output, "programs"), options.output, options.rounds

    def cases(names):
        return [Case(name, folder) for name in names if options.only in name]

    frames = cases([*ONE_FRAME, *MODELS])
    if options.profile:
        return [*map(profile, frames)]
    columns = ["`fuse`", f"{STREAMS} streams", "`InferenceSession`", "Time to fuse"]
    with torch.no_grad():
        speedups_table(report, "One frame", columns, (frame_row(x, rounds) for x in frames))
    for title, names in (("Sequences", SEQUENCES), ("Loops", LOOPS)):
        speedups_table(report, title, columns[2:3], (sequence_row(x, rounds) for x in cases(names)))

    package = Path(onnxrnn.runtime_path()).parents[1]
    link = [onnxrnn.runtime_path(), f"-Wl,-rpath,{package / 'lib'}", f"-I{package / 'include'}"]
    subprocess.run(
        ["c++", "-O2", "-std=c++20", HERE / "frames.cpp", "-o", folder / "frames", *link],
        check=True,
    )
    report.table(
        "A frame's median (99.9th percentile); time to import + to a first result, and peak memory",
        ["Model", "ONNX Runtime", "C", "ONNX Runtime", "`InferenceSession`", "C"],
    )
    for case in frames[: len(ONE_FRAME)]:
        report.row(deployment_row(case, folder))


if __name__ == "__main__":
    main()
