"""What each attribute, half type and ragged batch costs, as a multiple of the default call."""

from dataclasses import replace

import torch

import contenders
from rows import Row
from timing import Contenders, Report, in_words, parser, race

ROWS = [
    Row("lstm", 1, 1, 128, 128),
    Row("lstm", 100, 1, 64, 64),
    Row("lstm", 100, 1, 256, 256),
    Row("lstm", 50, 32, 256, 256),
    Row("gru", 100, 1, 256, 256),
    Row("gru", 50, 32, 256, 256),
]
# A cheap set, and the dearest.
ACTIVATIONS = {
    "HardSigmoid": ["HardSigmoid", "Softsign", "Relu"],
    "Softplus": ["Sigmoid", "Softplus", "Elu"],
}
COLUMNS = ["clip", *ACTIVATIONS, "P", "no lbr", "layout", "float16", "bfloat16", "ragged"]


def variants(row: Row) -> Contenders:
    inputs = row.inputs()

    def call(tensors: contenders.Inputs = inputs, **attributes: object) -> contenders.Call:
        return contenders.ours(replace(row, overrides=attributes), tensors)

    def changed(change, names) -> contenders.Inputs:
        return inputs | {n: change(inputs[n]) for n in names if inputs.get(n) is not None}

    calls = {"default": call(), "clip": call(clip=3.0)}
    for name, functions in ACTIVATIONS.items():
        calls[name] = call(activations=",".join(functions[: 3 if row.kind == "lstm" else 2]))
    if row.kind == "lstm":
        calls["P"] = call(inputs | {"P": torch.randn(1, 3 * row.H) / 10})
    else:
        calls["no lbr"] = call(linear_before_reset=False)
    moved = changed(lambda t: t.transpose(0, 1).contiguous(), ["X", "initial_h", "initial_c"])
    calls["layout"] = call(moved, layout=1)
    calls["float16"] = call(changed(torch.Tensor.half, inputs))
    calls["bfloat16"] = call(changed(torch.Tensor.bfloat16, inputs))
    if row.N > 1:
        calls["ragged"] = call(replace(row, ragged=True).inputs())
    return calls


@torch.inference_mode()
def main() -> None:
    command = parser(__doc__)
    command.set_defaults(threads=[1])
    options = command.parse_args()
    report = Report(options.output, "variants")
    for threads in options.threads:
        torch.set_num_threads(threads)
        report.table(
            f"Time over the default call's, {in_words(threads)}; ragged is for each real step.",
            ["T, N, I, H", *COLUMNS],
        )
        for row in (row for row in ROWS if options.only in str(row)):
            times = race(variants(row), options.rounds)
            if "ragged" in times:
                times["ragged"] *= row.real_steps / replace(row, ragged=True).real_steps
            costs = {name: f"{time / times['default']:.2f}" for name, time in times.items()}
            report.row([row, *(costs.get(name, "") for name in COLUMNS)])


if __name__ == "__main__":
    main()
