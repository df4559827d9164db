"""The AVX2 kernels beside torch.nn under the same cap, which run.py sets."""

import sys

import torch

import contenders
import onnxrnn
import rows
from timing import Report, in_words, parser


@torch.inference_mode()
def main() -> None:
    command = parser(__doc__)
    command.set_defaults(threads=[1])
    options = command.parse_args()
    if (found := onnxrnn.build_info()["instruction_set"]) != "avx2":
        print(f"Nothing was timed: the kernels in use are {found}.", file=sys.stderr)
        return
    report = Report(options.output, "avx2")
    for threads in options.threads:
        torch.set_num_threads(threads)
        calls = (
            (row, contenders.checked(row, row.inputs()))
            for row in rows.ALL
            if options.only in str(row)
        )
        cases = ((row, {name: by[name] for name in ("onnxrnn", "torch.nn")}) for row, by in calls)
        report.duels(f"Capped at AVX2, {in_words(threads)}, in µs.", cases, options.rounds)


if __name__ == "__main__":
    main()
