"""onnxrnn.nn's layers beside torch.nn's, both under bfloat16 autocast, on batches of 10 or more."""

import copy
from functools import partial

import torch

import contenders
import onnxrnn
import rows
from timing import Report, in_words, parser

ROWS = [row for row in (*rows.ALL, *rows.SMALL_BATCHES) if row.N >= 10]
ROWS += [rows.Row("lstm", 35, 64, 512, 512)]


def run(module, arguments, trains):
    with torch.set_grad_enabled(trains), torch.autocast("cpu", torch.bfloat16):
        y = module(*arguments)[0]
    y = y if isinstance(y, torch.Tensor) else y.data
    return torch.autograd.grad(y.sum(), list(module.parameters())) if trains else y.float()


def checked(row, trains):
    inputs = row.inputs()
    stock = contenders.torch_module(row, inputs)
    modules = {"onnxrnn.nn": onnxrnn.accelerate(copy.deepcopy(stock)), "torch.nn": stock}
    arguments = contenders.module_arguments(row, inputs)
    results = (run(module, arguments, False) for module in modules.values())
    torch.testing.assert_close(*results, atol=0.05, rtol=0)
    return {name: partial(run, module, arguments, trains) for name, module in modules.items()}


def main():
    command = parser(__doc__)
    command.set_defaults(threads=[1])
    options = command.parse_args()
    report = Report(options.output, "autocast")
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        return report.line("This processor has no AVX512-BF16, without which torch is very slow.")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for trains, title in enumerate(("Inference", "Training")):
            cases = ((row, checked(row, bool(trains))) for row in ROWS if options.only in str(row))
            report.duels(f"{title}, {in_words(threads)}, in µs.", cases, options.rounds)


if __name__ == "__main__":
    main()
