"""One-frame models over a recording and over many streams, beside loops, on one thread."""

import statistics
from functools import partial

import onnxruntime
import torch

import onnxrnn
from models import GROUPS, REPOSITORY, workload
from timing import Report, microseconds, parser, race

FRAMES, TRAINED_FRAMES, STREAMS = 300, 100, 32


def looped(step, recording, states):
    """`step` maps inputs by name to outputs by name."""
    given, results = dict(recording), []
    for t in range(len(next(x for name, x in recording.items() if name not in states))):
        made = step({name: x if name in states else x[t] for name, x in given.items()})
        given |= {name: made[output] for name, output in states.items()}
        results.append(next(iter(made.values())))
    return results


def ratios(name, options):
    path, entry, frame = workload(REPOSITORY.parent / "shared", name)
    states, constants = entry["states"], entry.get("constants", {})
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    outputs = [port.name for port in session.get_outputs()]
    fixed = {key: torch.tensor(value).numpy() for key, value in constants.items()}

    def in_runtime(feeds):
        return dict(zip(outputs, session.run(None, feeds | fixed), strict=True))

    def many(count, kept=states):
        return {k: x if k in kept else x * torch.randn(count, *x.shape) for k, x in frame.items()}

    module = onnxrnn.convert(path, constants=constants)
    forms = {"plain": module, "frozen": onnxrnn.freeze(module)}
    recording, streams = many(FRAMES), many(STREAMS, ())
    arrays, rows = ({k: x.numpy() for k, x in each.items()} for each in (recording, streams))
    calls = {
        k: partial(onnxrnn.over_time(m, states), *recording.values()) for k, m in forms.items()
    }
    calls["loop"] = partial(looped, in_runtime, arrays, states)
    calls |= {f"{k} streams": partial(torch.vmap(m), *streams.values()) for k, m in forms.items()}
    calls["each stream"] = partial(looped, in_runtime, rows, {})
    expected = torch.stack([*map(torch.from_numpy, calls["loop"]())])
    for form in forms:
        torch.testing.assert_close(calls[form]()[0], expected, rtol=1e-4, atol=1e-4)

    trainable, short = (
        onnxrnn.convert(path, constants=constants, trainable=True),
        many(TRAINED_FRAMES),
    )
    whole = onnxrnn.over_time(trainable, states)

    def in_torch(feeds):
        return dict(zip(outputs, trainable(*feeds.values()), strict=True))

    calls["training"] = lambda: whole(*short.values())[0].sum().backward()
    calls["training loop"] = lambda: torch.stack(looped(in_torch, short, states)).sum().backward()
    times = race(calls, max(options.rounds // 3, 1))
    return times["loop"] / FRAMES, [
        *(times["loop"] / times[form] for form in forms),
        *(times["each stream"] / times[f"{form} streams"] for form in forms),
        times["training loop"] / times["training"],
    ]


def main():
    options = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    report, table = Report(options.output, "over_time"), []
    columns = ["ONNX Runtime", "`over_time`", "Frozen", "`vmap`", "Frozen", "Training"]
    report.table("A frame's time, and speed-ups.", ["Model", *columns])
    for name in (name for name in GROUPS["One frame"] if options.only in name):
        seconds, row = ratios(name, options)
        table.append(row)
        report.row([name, microseconds(seconds), *(f"{ratio:.1f}x" for ratio in row)])
    means = (f"**{statistics.geometric_mean(each):.1f}x**" for each in zip(*table, strict=True))
    report.row(["**Geometric mean**", "", *means])


if __name__ == "__main__":
    main()
