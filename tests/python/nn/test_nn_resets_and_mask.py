"""`resets` and `mask` in the layers, and through the compilers and ONNX."""

import onnx
import pytest
import torch
from torch import nn

import onnxrnn
from support.comparison import assert_same, results_and_gradients
from support.forms import compiled, expected_outputs, exported, listed, tensors, varying_axes
from support.marks import HAS_TORCHSCRIPT
from support.processes import run_python
from support.samples import KINDS, make_busy_call


def sample(T, N, batch_first=False):
    torch.manual_seed(T)
    shape = (N, T) if batch_first else (T, N)
    lengths = torch.tensor([T, 0, T - 2, 1, T][:N])
    return torch.randn(*shape, 3), lengths, torch.rand(shape) < 0.25, torch.rand(shape) < 0.7


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {"proj_size": 2}), ("GRU", {}), ("RNN", {})]
)
def test_a_stack_runs_each_segments_kept_steps_as_torch_does(kind, options):
    stock = getattr(nn, kind)(3, 4, 2, bidirectional=True, batch_first=True, **options)
    ours = getattr(onnxrnn.nn, kind)(3, 4, 2, bidirectional=True, batch_first=True, **options)
    ours.load_state_dict(stock.state_dict())
    x, resets, mask = torch.randn(9, 3), torch.arange(9) == 4, torch.arange(9) % 3 != 1

    def by_torch(x):
        return torch.cat(
            [
                stock(part[kept])[0]
                for part, kept in zip(x.split([4, 5]), mask.split([4, 5]), strict=True)
            ]
        )

    expected = results_and_gradients(by_torch, {"x": x})
    assert_same(
        results_and_gradients(lambda x: ours(x, resets=resets, mask=mask)[0][mask], {"x": x}),
        expected,
    )
    assert_same(
        onnxrnn.freeze(ours)(x[None], None, None, resets[None], mask[None])[0][0, mask], expected[0]
    )
    with pytest.raises(ValueError, match="must be None for a PackedSequence"):
        ours(nn.utils.rnn.pack_sequence([x]), mask=mask)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = onnxrnn.nn.LSTM(3, 4, batch_first=True)

    def forward(self, x, lengths, resets, mask):
        y, (h, c) = self.lstm(x, resets=resets)
        return y, h, c, self.lstm(x, lengths=lengths, mask=mask)[0]


class Operator(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.call = make_busy_call(kind, 1, 1, 3, 4, optional=["B", "P", "initial_h"])
        self.weights = nn.ParameterDict({k: x for k, x in self.call.tensors().items() if k != "X"})

    def forward(self, x, lengths, resets, mask):
        given = {"X": x, "sequence_lens": lengths, "resets": resets, "mask": mask}
        first = self.weights["initial_h"].expand(x.shape[0], -1, -1)
        return self.call.apply({**self.weights, **given, "initial_h": first})


def test_compiled_and_saved_forms():
    model, samples = (
        Layer(),
        [[x.numpy() for x in sample(*sizes, True)] for sizes in ((6, 3), (9, 5))],
    )
    inputs = dict(zip(("x", "lengths", "resets", "mask"), tensors(samples[1]), strict=True))
    forms = [exported(model, *samples), compiled(model, backend="aot_eager")]
    for form in forms + ([torch.jit.script(model)] if HAS_TORCHSCRIPT else []):
        assert_same(
            results_and_gradients(lambda form=form, **x: form(*x.values()), inputs),
            results_and_gradients(model, inputs),
        )


@pytest.mark.parametrize("kind", [*KINDS, "layer"])
@pytest.mark.quick("layer")
def test_onnx_runs_a_scan_which_converts_to_one_call_again(kind, tmp_path):
    model = Layer() if kind == "layer" else Operator(kind)
    samples = [[x.numpy() for x in sample(*sizes, True)] for sizes in ((6, 3), (9, 5))]
    onnxrnn.to_onnx(model, tensors(samples[0]), tmp_path / "out.onnx", varying_axes(*samples))
    proto = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert [len(node.input) <= 5 for node in proto.graph.node if node.op_type == "Scan"] == [
        True
    ] * 2
    again = onnxrnn.convert(proto)
    assert "_loop" not in again.code
    for arrays in samples:
        expected = listed(model(*tensors(arrays)))
        assert_same(expected_outputs(proto, arrays), expected)
        assert_same(again(*tensors(arrays)), expected)


@pytest.mark.slow
def test_the_policy_example_learns():
    output = run_python("examples/train_recurrent_policy.py")
    rewards = [float(line.split()[-1]) for line in output.splitlines()]
    assert rewards[0] < 0.7 and rewards[-1] > 0.9
