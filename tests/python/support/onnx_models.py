"""Builds small ONNX models, and runs models in ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from .samples import INPUTS, OUTPUTS

# onnx writes its own newest IR version by default, which ONNX Runtime may not know yet.
_IR_VERSION = 10


def make_node(call, outputs=None):
    """The node for a call. Inputs and outputs have ONNX's names, and absent inputs are blank."""
    inputs = [name if name in call.inputs else "" for name in INPUTS[call.kind]]
    while not inputs[-1]:
        inputs.pop()
    attributes = {"hidden_size": call.inputs["R"].shape[2]} | call.attributes
    attributes.pop("return_sequences", None)
    if not attributes.get("layout"):
        attributes.pop("layout", None)  # it does not exist before opset 14
    outputs = OUTPUTS[call.kind] if outputs is None else outputs
    return helper.make_node(call.kind.upper(), inputs, outputs, **attributes)


def make_graph(nodes, inputs, outputs, initializers=None, dtype=np.float32):
    """`inputs` and `initializers` map names to arrays; inputs get their rank, with free sizes."""

    def describe(name, dtype, shape):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    return helper.make_graph(
        nodes,
        "graph",
        [describe(name, array.dtype, [None] * array.ndim) for name, array in inputs.items()],
        [describe(name, dtype, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (initializers or {}).items()],
    )


def make_model(graph, opset=14):
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=_IR_VERSION
    )


def onnx_inputs(call, dtype=np.float32):
    """A call's inputs in the types that ONNX wants, in the operator's order."""
    return {
        name: call.inputs[name].astype(np.int32 if name == "sequence_lens" else dtype)
        for name in INPUTS[call.kind]
        if name in call.inputs
    }


def single_node_model(
    call, opset=14, *, outputs=None, dtype=np.float32, stored=("W", "R", "B", "P")
):
    """A model of one node, and its feeds. The inputs named in `stored` are initializers."""
    node = make_node(call, outputs)
    feeds = onnx_inputs(call, dtype)
    initializers = {name: feeds.pop(name) for name in stored if name in feeds}
    graph = make_graph([node], feeds, [name for name in node.output if name], initializers, dtype)
    return make_model(graph, opset), feeds


def ort_session(model):
    """A one-thread session for a `ModelProto` or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_ort(model, feeds):
    return ort_session(model).run(None, feeds)


def run_call_in_ort(call):
    """ONNX Runtime's outputs for a call. It refuses `layout=1`, so that is transposed around it."""
    if not call.attributes.get("layout"):
        return run_ort(*single_node_model(call))
    swapped = {
        name: call.inputs[name].swapaxes(0, 1).copy()
        for name in ("X", "initial_h", "initial_c")
        if name in call.inputs
    }
    Y, *states = run_call_in_ort(call.with_inputs(**swapped).with_attributes(layout=0))
    return [Y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
