"""The operators on a GPU beside torch.nn, which runs cuDNN there: forward, and with backward."""

from collections.abc import Sequence
from dataclasses import replace

import torch

import contenders
import rows
from timing import Report, in_words, parser


def timed(forward: contenders.Call, leaves: Sequence[torch.Tensor], device: torch.device):
    """A call that also finds the gradients of `leaves`, if any, and waits for the device."""
    work = contenders.with_backward(forward, leaves) if leaves else torch.no_grad()(forward)

    def call() -> None:
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    return call


def calls_for(row: rows.Row, device: torch.device, backward: bool) -> dict[str, contenders.Call]:
    inputs = {
        name: tensor if name == "sequence_lens" else tensor.to(device)  # torch.nn's stay on the CPU
        for name, tensor in row.inputs().items()
    }
    weights = [inputs[name].requires_grad_() for name in contenders.WEIGHTS]
    module = contenders.torch_module(row, inputs).to(device).train(backward)
    arguments = contenders.module_arguments(row, inputs)
    ours = contenders.ours(row, inputs)
    with torch.no_grad():
        expected = contenders.as_onnx_y(row, module(*arguments)[0])
        torch.testing.assert_close(ours()[0], expected, atol=1e-4, rtol=0)

    # ATen has no clip, so a bound that nothing reaches shows the portable loop on the same layer.
    clipped = contenders.ours(replace(row, overrides={"clip": 1e4}), inputs)
    parameters = list(module.parameters())
    return {
        "onnxrnn": timed(ours, weights if backward else [], device),
        "torch.nn": timed(lambda: module(*arguments), parameters if backward else [], device),
        "onnxrnn with clip": timed(clipped, weights if backward else [], device),
    }


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--device", type=torch.device, default="cuda")
    command.set_defaults(threads=[1])
    options = command.parse_args()
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        print("No GPU: nothing was timed. Pass --device cpu to try this script.")
        return
    torch.backends.cudnn.allow_tf32 = False  # every contender computes in float32
    report = Report(options.output, "gpu")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    for threads in options.threads:
        torch.set_num_threads(threads)
        for mode, backward in (("forward", False), ("with backward", True)):
            chosen = (row for row in rows.ALL if options.only in str(row))
            report.duels(
                f"{name}, {in_words(threads)}, {mode}, in µs.",
                ((row, calls_for(row, device, backward)) for row in chosen),
                options.rounds,
            )


if __name__ == "__main__":
    main()
