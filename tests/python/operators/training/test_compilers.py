"""Training under torch.compile, and models with trainable parameters under torch.export."""

import pytest
import torch

import onnxrnn
from support.cases import ONE_FOR_EACH_OP, each_trainable_op, make_case
from support.gradients import assert_near, expected_gradients, gradients_of

# No two sizes of the first call are equal, or the compiler would assume that they always are.
SIZES = [(11, 6), (2, 2), (40, 3), (5, 17)]
# These import a part of torch that warns about its own use of deprecated functions.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Layer(torch.nn.Module):
    """Holds a case's weights as parameters, and takes its other inputs."""

    def __init__(self, name):
        super().__init__()
        self.name = name
        case = make_case(name)
        tensors = case.tensors()
        self.weights = torch.nn.ParameterList(tensors[key] for key in case.weight_names)
        self.weight_names = case.weight_names
        self.operator = getattr(torch.ops.onnxrnn, case.op)
        self.attributes = case.attributes

    def forward(self, data):
        weights = dict(zip(self.weight_names, self.weights, strict=True))
        return self.operator(**data, **weights, **self.attributes)

    def example(self, T, N, grad=()):
        """A case of this size on the layer's weights, and the argument for `forward`."""
        own = make_case(self.name).inputs
        case = make_case(self.name, T, N, seed=T)
        case = case.with_inputs(**{key: own[key] for key in self.weight_names})
        tensors = case.tensors(grad=grad)
        return case, {key: tensors[key] for key in tensors if key not in self.weight_names}

    def export(self):
        case, data = self.example(*SIZES[0])
        dims = {"T": torch.export.Dim("T"), "N": torch.export.Dim("N")}
        shapes = {key: [dims.get(letter) for letter in case.axes[key]] for key in data}
        return torch.export.export(self, (data,), dynamic_shapes=(shapes,))


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()


def assert_trains_at_every_size(layer, module, sizes=SIZES):
    for size in sizes:
        case, data = layer.example(*size, grad=True)
        outputs = module(data)
        assert_near(outputs, case.run(torch.float64))
        weights = dict(zip(layer.weight_names, module.parameters(), strict=True))
        assert_near(gradients_of(outputs, data | weights), expected_gradients(case))


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "aot_eager") for name in ONE_FOR_EACH_OP), ("lstm-busy", "inductor")],
)
@pytest.mark.quick("lstm-busy-*", "nn_gru-*")
def test_one_compilation_trains_at_every_size(name, backend):
    layer = Layer(name)
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    assert_trains_at_every_size(layer, compiled, SIZES[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_at_every_size(layer, compiled, SIZES[1:])


def test_compiled_autocast():
    layer = Layer("lstm-peepholes")
    case, data = layer.example(*SIZES[0], grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = torch.compile(layer, backend="aot_eager", fullgraph=True)(data)
    found = gradients_of(outputs, data | dict(zip(layer.weight_names, layer.weights, strict=True)))
    assert_near(found, expected_gradients(case.rounded(torch.bfloat16)), torch.bfloat16)


@pytest.mark.slow
def test_compiled_torch_func_grad():
    case = make_case("gru", T=3)
    tensors, attributes = case.tensors(), case.attributes

    def loss(W):
        return torch.ops.onnxrnn.gru(**(tensors | {"W": W}), **attributes)[0].square().sum()

    compiled = torch.compile(torch.func.grad(loss), backend="aot_eager", fullgraph=True)
    W = tensors["W"].clone().requires_grad_()
    assert_near([compiled(tensors["W"])], torch.autograd.grad(loss(W), W))


@each_trainable_op
@pytest.mark.quick("lstm-busy", "nn_gru", "sru*")
def test_export_keeps_one_node_that_still_trains(name):
    layer = Layer(name)
    exported = layer.export()
    for program in (exported, exported.run_decompositions()):
        targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
        operators = [target for target in targets if isinstance(target, torch._ops.OpOverload)]
        assert operators == [layer.operator.default]
        assert_trains_at_every_size(layer, program.module(), [(1, 1), (40, 3)])


@pytest.mark.slow
def test_an_aotinductor_package_loads_and_runs(tmp_path):
    layer = Layer("lstm-busy")
    path = torch._inductor.aoti_compile_and_package(
        layer.export(), package_path=str(tmp_path / "layer.pt2")
    )
    package = torch._inductor.aoti_load_package(path)
    for size in SIZES:
        case, data = layer.example(*size)
        assert_near(package(data), case.run(torch.float64))


@pytest.mark.slow
def test_compiled_autograd_tells_lists_of_attributes_apart():
    X, W, R = torch.randn(1, 2, 3), torch.randn(1, 4, 3, requires_grad=True), torch.randn(1, 4, 4)
    for alphas, betas, slope in [([0.25], [0.5], 0.25), ([0.75], [0.5], 0.75), ([], [], 1.0)]:
        lists = {"activation_alpha": alphas, "activation_beta": betas}
        loss, W.grad = onnxrnn.rnn(X, W, R, activations=["Affine"], **lists)[0].sum(), None
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        torch.testing.assert_close(W.grad, slope * X.sum(1).expand(1, 4, 3))
