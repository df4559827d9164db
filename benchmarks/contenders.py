"""One row's layer in onnxrnn and in each peer, all on the same weights and inputs."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import onnxrnn
from rows import GATES, Row

Inputs = dict[str, torch.Tensor | None]
Call = Callable[[], object]
WEIGHTS = ("W", "R", "B")
_TORCH_GATE_ORDER = {"lstm": [0, 2, 3, 1], "gru": [1, 0, 2], "rnn": [0]}


def ours(row: Row, inputs: Inputs) -> Callable[[], tuple[torch.Tensor, ...]]:
    return partial(getattr(torch.ops.onnxrnn, row.kind), *inputs.values(), **row.attributes)


def prepacked(row: Row, inputs: Inputs, weights: torch.dtype = torch.float32) -> Call:
    layer = onnxrnn.prepack(row.kind, *map(inputs.get, WEIGHTS), weights=weights, **row.attributes)
    call = partial(layer, *(tensor for name, tensor in inputs.items() if name not in WEIGHTS))
    tolerance = {torch.float32: 1e-4, torch.int8: 5e-2}.get(weights, 1e-2)
    torch.testing.assert_close(call(), ours(row, inputs)(), atol=tolerance, rtol=0)
    return call


def torch_module(row: Row, inputs: Inputs) -> torch.nn.RNNBase:
    module = getattr(torch.nn, row.kind.upper())(row.I, row.H, bidirectional=row.bidirectional)
    for d, suffix in enumerate(["_l0", "_l0_reverse"][: row.directions]):
        sources = [inputs["W"][d], inputs["R"][d], *inputs["B"][d].chunk(2)]
        names = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        for name, source in zip(names, sources, strict=True):
            gates = source.detach().chunk(GATES[row.kind])
            reordered = torch.cat([gates[i] for i in _TORCH_GATE_ORDER[row.kind]])
            getattr(module, name + suffix).data.copy_(reordered)
    return module


def module_arguments(row: Row, inputs: Inputs) -> tuple[object, object]:
    """For a torch.nn layer. A ragged batch is packed here, outside the timed call."""
    x = inputs["X"]
    if row.ragged:
        x = pack_padded_sequence(x.detach(), inputs["sequence_lens"], enforce_sorted=False)
        x.data.requires_grad_(inputs["X"].requires_grad)
    h = inputs["initial_h"]
    return x, (h, inputs["initial_c"]) if row.kind == "lstm" else h


def torch_nn(row: Row, inputs: Inputs) -> Call:
    return partial(torch_module(row, inputs).eval(), *module_arguments(row, inputs))


def as_onnx_y(row: Row, output: torch.Tensor | PackedSequence) -> torch.Tensor:
    if isinstance(output, PackedSequence):
        output = pad_packed_sequence(output, total_length=row.T)[0]
    return output.view(row.T, row.N, row.directions, row.H).transpose(1, 2)


def with_backward(forward: Call, leaves: Sequence[torch.Tensor]) -> Call:
    """Also finds the gradients of `leaves`, from a fixed gradient of the first result."""

    def output() -> torch.Tensor:
        y = forward()[0]
        return y.data if isinstance(y, PackedSequence) else y

    seed = torch.ones_like(output())
    return lambda: torch.autograd.grad(output(), leaves, seed)


def _fed(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {name: t for name, t in inputs.items() if t is not None and name not in WEIGHTS}


def onnx_model(row: Row, inputs: Inputs) -> onnx.ModelProto:
    """The weights are initializers, so that a runtime can pack them once."""
    outputs = ["Y", "Y_h", "Y_c"][: 3 if row.kind == "lstm" else 2]
    names = [name if tensor is not None else "" for name, tensor in inputs.items()]
    node = helper.make_node(row.kind.upper(), names, outputs, hidden_size=row.H, **row.attributes)
    graph = helper.make_graph(
        [node],
        "layer",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype), tensor.shape
            )
            for name, tensor in _fed(inputs).items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(inputs[name].numpy(), name) for name in WEIGHTS],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)


def onnx_runtime(row: Row, inputs: Inputs) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        onnx_model(row, inputs).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return partial(session.run, None, {name: t.numpy() for name, t in _fed(inputs).items()})


def int8_session(model: onnx.ModelProto, **settings: object) -> onnxruntime.InferenceSession:
    """ONNX Runtime on what its quantiser makes of the model. That leaves a GRU in float32."""
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", "1")
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, path := f"{folder}/model.onnx", **settings)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime_int8(row: Row, inputs: Inputs, per_channel: bool = False) -> Call:
    session = int8_session(onnx_model(row, inputs), per_channel=per_channel)
    return partial(session.run, None, {name: t.numpy() for name, t in _fed(inputs).items()})


def torch_int8(row: Row, inputs: Inputs) -> Call:
    model = torch.nn.Sequential(torch_module(row, inputs).eval())
    return partial(torch.ao.quantization.quantize_dynamic(model)[0], *module_arguments(row, inputs))


def open_vino(row: Row, inputs: Inputs) -> Call:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the others run on too
    }
    model = core.read_model(onnx_model(row, inputs).SerializeToString())
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    feeds = {name: tensor.numpy() for name, tensor in _fed(inputs).items()}
    return partial(request.infer, feeds, share_inputs=True, share_outputs=True)


def stock_onnx2fx(row: Row, inputs: Inputs) -> Call:
    import onnx2fx

    return partial(onnx2fx.convert(onnx_model(row, inputs)), *_fed(inputs).values())


def checked(row: Row, inputs: Inputs) -> dict[str, Call]:
    """Ours and the two peers that it is held to, once it is seen to agree with both."""
    calls = {
        "onnxrnn": ours(row, inputs),
        "ONNX Runtime": onnx_runtime(row, inputs),
        "torch.nn": torch_nn(row, inputs),
    }
    results = calls["onnxrnn"]()
    expected = tuple(map(torch.from_numpy, calls["ONNX Runtime"]()))
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        results[0], as_onnx_y(row, calls["torch.nn"]()[0]), atol=1e-4, rtol=0
    )
    return calls


def speedup(times: dict[str, float], name: str = "onnxrnn") -> float:
    return min(times["ONNX Runtime"], times["torch.nn"]) / times[name]
