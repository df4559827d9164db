"""onnxrnn.nn's layers beside torch.nn's, module against module."""

import copy
from functools import partial

import torch

import contenders
import onnxrnn
import rows
from timing import Contenders, Report, in_words, parser


def checked(row: rows.Row) -> Contenders:
    inputs = row.inputs()
    stock = contenders.torch_module(row, inputs).eval()
    modules = {"onnxrnn.nn": onnxrnn.accelerate(copy.deepcopy(stock)), "torch.nn": stock}
    arguments = contenders.module_arguments(row, inputs)
    calls = {name: partial(module, *arguments) for name, module in modules.items()}
    torch.testing.assert_close(*(call() for call in calls.values()), atol=1e-4, rtol=0)
    return calls


@torch.no_grad()
def main() -> None:
    command = parser(__doc__)
    command.set_defaults(threads=[1])
    options = command.parse_args()
    report = Report(options.output, "layers")
    for threads in options.threads:
        torch.set_num_threads(threads)
        cases = ((row, checked(row)) for row in rows.ALL if options.only in str(row))
        report.duels(f"Modules, {in_words(threads)}, in µs.", cases, options.rounds)


if __name__ == "__main__":
    main()
