"""A module whose program has every instruction, function and reduction.

From tests/python, `python -m compatibility.saved_programs` records it for a version that lacks it.
Inputs and results are also saved as raw bytes, for the C++ tests. The results are eager PyTorch's.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import onnxrnn
from compatibility.record import write_torchscript
from compatibility.saved_modules import SAVED
from onnxrnn._program.code import FLOAT
from onnxrnn._program.rules.products import multiply
from onnxrnn._program.rules.registry import lowers

STREAMS = 3
UNARY = "floor round sqrt exp expm1 log log1p sigmoid tanh sin cos erf"
BINARY = "add sub mul div minimum maximum eq ne lt le copysign pow atan2 fmod"


@torch.library.custom_op("onnxrnn_sample::sums", mutates_args=())
def sums(x: torch.Tensor) -> torch.Tensor:
    return 2 * x + x @ x.t() @ x


@lowers("onnxrnn_sample::sums")
def _by_instructions_that_only_loops_use(lowering, out, x):
    b, value = lowering.builder, lowering.value(x)[None]
    square, whole = (
        multiply(value, value.at(value.places.swapaxes(1, 2))),
        b.view(value.places, FLOAT),
    )
    left = b.view(square.places, FLOAT)
    places, target = b.result(value.shape, FLOAT, [whole])
    b.write(value.places, target.buffer)
    flat = target._replace(strides=(1,))
    b.add("add", [FLOAT, (x.numel(),), whole._replace(strides=(1,)), flat], flat)
    b.add("add_product", [FLOAT, value.shape, target, (len(x),), left, whole], target)
    return places[0]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.conv = nn.Embedding(7, 6), nn.Conv1d(6, 6, 3, padding=1, groups=2)
        self.lstm, self.head = onnxrnn.nn.LSTM(6, 3, bidirectional=True), nn.Linear(6, 5)
        self.gru = onnxrnn.prepack("gru", torch.randn(1, 12, 6), torch.randn(1, 12, 4))

    def forward(self, x, tokens, keep):
        y = self.conv((x + self.words(tokens % 7)).t()).relu().t()[:, None]
        y, (h, _) = self.lstm(y, resets=~keep[:, None])
        last = self.gru(y, tokens[:1] % 5)[1]
        attended = F.layer_norm((x @ x.t()).softmax(-1) @ y[:, 0], [6], x[0], x[1])
        size, shuffled = x.abs() + 0.5, x.flatten()[torch.arange(90) ** 3 % 23]
        maps = [getattr(torch, name)(size) for name in UNARY.split()]
        maps += [getattr(torch, name)(size, x.flip(0) * 2).float() for name in BINARY.split()]
        maps += [F.softplus(x), x.where(keep[:, None], 0 * torch.rand(6))]
        maps += [torch.ops.aten.sigmoid_backward(x, size), torch.ops.aten.tanh_backward(x, size)]
        maps += [sums(x), x.index_add(0, tokens % 4, size)]
        wide = x.double()
        folds = wide.prod(1) + wide.amin(1) + (wide @ wide.t())[0]
        return self.head(attended), h, last, torch.stack(maps), shuffled, folds.float()


def make_inputs():
    shape = STREAMS, 4
    return (
        torch.randn(*shape, 6),
        torch.randint(1, 99, shape, dtype=torch.int32),
        torch.rand(shape) < 0.7,
    )


def record(folder):
    torch.manual_seed(0)
    module, inputs = Everything().requires_grad_(False), make_inputs()
    results = tuple(map(torch.stack, zip(*map(module, *inputs), strict=True)))
    example = tuple(x[0] for x in inputs)
    fused = onnxrnn.fuse(module, example)
    folder.mkdir(parents=True)
    fused.save(folder / "model.onnxrnn")
    torch.save((inputs, results), folder / "streams.pth")
    (folder / "streams.bin").write_bytes(b"".join(x.numpy().tobytes() for x in inputs + results))
    torch.save(fused, folder / "fused.pth")
    torch.save(fused.state_dict(), folder / "fused_state.pth")
    write_torchscript(fused, example, folder / "fused.pt")
    program = torch.export.export(fused, example)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds the sources' paths
    torch.export.save(program, folder / "fused.pt2")


if __name__ == "__main__":
    record(SAVED / (sys.argv[1] if sys.argv[1:] else onnxrnn.__version__) / "fused")
