"""What `convert` accepts, and what it does with broken or oversized models and odd names."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import onnxrnn
from support.forms import (
    assert_agrees,
    assert_all_forms_agree,
    back_in_onnx,
    floats,
    parse,
    tensors,
)
from support.onnx_models import make_graph, make_model
from support.shared_data import model_feeds, model_names, shared_path

RECURRENT = "(float[T, N, 3] x) => (y) { y = RNN<hidden_size = 4>(x, W, R) }"
WEIGHTS = {"W": floats(1, 4, 3), "R": floats(1, 4, 4)}
SAMPLE = [floats(5, 2, 3)]


def saved_with_external_data(folder):
    path = folder / "model.onnx"
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(parse(RECURRENT, **WEIGHTS), path, **options)
    return path


def test_takes_str_path_and_proto_and_leaves_the_proto_alone(tmp_path):
    model, path = parse(RECURRENT, **WEIGHTS), saved_with_external_data(tmp_path)
    before = model.SerializeToString()
    for source in (model, path, str(path)):
        assert_agrees(model, onnxrnn.convert(source), SAMPLE)
    assert model.SerializeToString() == before


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, tmp_path):
    model = onnx.load(saved_with_external_data(tmp_path), load_external_data=False)
    (inner := tmp_path / "inner").mkdir()
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    location = {
        "relative": "../weights.bin",
        "absolute": tmp_path / "weights.bin",
        "link": "link.bin",
    }
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(location[way])
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        onnxrnn.convert(inner / "model.onnx")


def test_external_data_that_is_unloaded_short_or_missing(tmp_path):
    path = saved_with_external_data(tmp_path)
    with pytest.raises(ValueError, match="pass the model's path"):
        onnxrnn.convert(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").write_bytes(b"1234")
    with pytest.raises(ValueError, match=r"tensor 'W'.* cannot be read"):
        onnxrnn.convert(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"'weights\.bin', is missing"):
        onnxrnn.convert(path)


def test_bfloat16_weights():
    weights = {name: array.astype(ml_dtypes.bfloat16) for name, array in WEIGHTS.items()}
    module = onnxrnn.convert(parse(RECURRENT.replace("float", "bfloat16"), 22, **weights))
    assert {buffer.dtype for buffer in module.buffers()} == {torch.bfloat16}
    widened = parse(RECURRENT, **{name: w.astype(np.float32) for name, w in weights.items()})
    assert_agrees(widened, module.float(), SAMPLE)


def test_batch_first_layer_without_hidden_size_reports_its_shape():
    text = "(float[2, 5, 3] x) => (y) { h = RNN<layout = 1>(x, W, R) y = Shape(h) }"
    assert onnxrnn.convert(parse(text, **WEIGHTS))(torch.zeros(2, 5, 3)).tolist() == [2, 5, 1, 4]


def test_functions_and_misordered_nodes():
    text = """(float[N] x) => (y) { y = Relu(t) t = local.Twice(x) }
        <domain: "local", opset_import: ["": 18]> Twice(a) => (b) { b = Add(a, a) }"""
    model = parse(text)
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert onnxrnn.convert(model)(torch.tensor([-1.0, 2.0])).tolist() == [0, 4]


@pytest.mark.parametrize(
    "innermost, message", [("Neg", "over 1,000,000 nodes"), ("local.F0", "call themselves")]
)
def test_functions_that_expand_without_bound(innermost, message):
    text = "(float[N] x) => (y) { y = local.F0(x) }"
    for level in range(30):
        callee = f"local.F{level + 1}" if level < 29 else innermost
        text += f"""<domain: "local", opset_import: ["": 18, "local": 1]>
            F{level}(a) => (c) {{ b = {callee}(a) c = {callee}(b) }}"""
    with pytest.raises(ValueError, match=message):
        onnxrnn.convert(parse(text))


def test_a_default_input_can_be_overridden():
    model = parse("(float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    assert onnxrnn.convert(model)(torch.ones(2)).tolist() == [2, 3]
    assert onnxrnn.convert(model, constants={"w": [4, 5]})(torch.ones(2)).tolist() == [4, 5]


def test_changing_an_output_does_not_change_the_module():
    model = parse(
        "(float[N] x) => (y, z) { s = Shape(x) y = ConstantOfShape(s) z = Neg(w) }", w=[1]
    )
    module = onnxrnn.convert(model)
    for output in module(torch.zeros(2)):
        output.add_(1)
    assert [output.tolist() for output in module(torch.zeros(2))] == [[0, 0], [-1]]


def nested_ifs(depth):
    def branch(node):
        return make_graph([node], {}, list(node.output))

    node = helper.make_node("Neg", ["x"], ["y0"])
    for level in range(1, depth + 1):
        other = branch(helper.make_node("Identity", ["x"], [f"z{level}"]))
        node = helper.make_node(
            "If", ["c"], [f"y{level}"], then_branch=branch(node), else_branch=other
        )
    return make_model(make_graph([node], {"x": floats(2), "c": np.array(True)}, list(node.output)))


def test_nesting_limit():
    assert onnxrnn.convert(nested_ifs(16))(torch.ones(1), torch.tensor(True)).item() == -1
    with pytest.raises(ValueError, match="nested more than 16 deep"):
        onnxrnn.convert(nested_ifs(17))


@pytest.mark.parametrize(
    "nodes",
    [
        "big = ConstantOfShape(size)",
        "big = Tile(w, size)",
        "n = ReduceProd<keepdims = 0>(size) big = Range(zero, n, one)",
        "column = Unsqueeze(w, last) a = Expand(column, tall) b = Transpose(a) big = MatMul(a, b)",
    ],
)
def test_a_huge_constant_is_not_folded(nodes):
    stored = {"size": [2**40], "tall": [2**20, 1], "last": [-1], "zero": 0, "one": 1}
    model = parse(f"() => (y) {{ {nodes} y = Neg(big) }}", w=floats(1), **stored)
    module = onnxrnn.convert(model)
    assert sum(buffer.numel() for buffer in module.buffers()) < 2**22
    assert module.to("meta")().numel() == 2**40


ODD_NAMES = [
    ["a.b", "a_b", "a/b", "a b"],
    ["input", "input_1", "X", "x"],
    ["class", "self", "torch", "None"],
    ["it's", 'say "hi"', "line\nbreak", "back\\slash"],
    ["größe", "入力", "1st", "__class__"],
    ["forward", "training", "graph", "code"],
    ["check_input", "sub", "getitem", "slice"],
    ["inf", "len", "_if_0", "onnxrnn_models__runtime_check_input"],
]


@pytest.mark.parametrize("role", ["inputs", "weights"])
@pytest.mark.parametrize("names", ODD_NAMES, ids=lambda names: ascii(names[0]))
def test_names_stay_data(names, role):
    values = {name: floats(2, seed=i) for i, name in enumerate(names)}
    steps = [helper.make_node("Sub", [names[0], "given"], ["t0"], name=names[0])]
    for i, name in enumerate(names[1:]):  # each value gets its own factor, so a mix-up shows
        steps.append(helper.make_node("Sum", [f"t{i}", f"t{i}", name], [f"t{i + 1}"], name=name))
    inputs = {"given": floats(2, seed=9)} | (values if role == "inputs" else {})
    model = make_model(make_graph(steps, inputs, ["t3"], values if role == "weights" else {}))
    module = assert_all_forms_agree(model, list(inputs.values()))
    assert module.code.isascii()
    assert len(module.state_dict()) == (len(names) if role == "weights" else 0)


def test_weights_with_names_that_the_onnx_exporter_also_makes_up():
    names = [f"val_{i}" for i in range(8)]
    text = f"""(float[N, 2] x) => (y) {{
        total = Sum(x, {", ".join(names)}) part = Slice(total, a, b, a) y = Reshape(part, flat)
    }}"""
    weights = {name: floats(2, seed=i) for i, name in enumerate(names)}
    model, samples = parse(text, a=[1], b=[2], flat=[-1], **weights), [[floats(3, 2)]]
    assert_agrees(model, back_in_onnx(onnxrnn.convert(model), *samples), *samples)


@pytest.mark.parametrize(
    "node",
    [
        helper.make_node("Einsum", ["x"], ["y"], equation="ij'\n"),
        helper.make_node("Pad", ["x", "p"], ["y"], mode="edge'\n"),
        helper.make_node("RNN", ["x", "W", "R"], ["y"], direction="forward'\n"),
    ],
    ids=lambda node: node.op_type,
)
def test_odd_attribute_strings_are_refused(node):
    graph = make_graph([node], {"x": SAMPLE[0]}, ["y"], WEIGHTS | {"p": np.zeros(6, np.int64)})
    with pytest.raises(ValueError, match=f"{node.op_type} node") as raised:
        onnxrnn.convert(make_model(graph))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "model, error, message",
    [
        (3, TypeError, "model must be a path or an onnx.ModelProto, got int"),
        (onnx.ModelProto(), ValueError, "not a complete ONNX model"),
        (parse("(float[2] x) => (y) { y = Relu(x) }", 6), ValueError, "opset 6, expected 7"),
        (parse("(float[2] x) => (y) { y = Relu(z) }"), ValueError, "Relu node .* the value 'z'"),
        (parse("(float[2] x) => (y) { y = Relu(z) z = Relu(y) }"), ValueError, "has a cycle"),
        (parse("(float[2] x) => (y) { y = Odd(x) }"), NotImplementedError, "Odd node .* not supp"),
        (parse("(string[2] x) => (y) { y = Identity(x) }"), NotImplementedError, "input 'x'"),
    ],
)
def test_invalid_models(model, error, message):
    with pytest.raises(error, match=message):
        onnxrnn.convert(model)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"constants": {"rate": 1}}, ValueError, r"constants names 'rate'.*\['x', 'sr'\]"),
        ({"constants": {"sr": 1.5}}, ValueError, r"constants\['sr'\] must hold int64"),
        ({"constants": {"sr": [1, 2]}}, ValueError, r"must have shape \[\], got \[2\]"),
        ({"constants": {"sr": "fast"}}, TypeError, r"constants\['sr'\] must be a number"),
        ({"constants": [16000]}, TypeError, "constants must be a dict"),
        ({"input_shapes": {"z": (1,)}}, ValueError, "input_shapes names 'z'"),
        ({"input_shapes": {"x": (1,)}}, ValueError, r"fit the model's shape \['N', 3\], got \[1\]"),
        ({"input_shapes": {"x": (1, 4)}}, ValueError, "must fit the model's shape"),
        ({"input_shapes": {"x": (-1, 3)}}, ValueError, "sizes of 0 or more"),
        ({"input_shapes": {"x": "N,3"}}, TypeError, "must be a sequence"),
        ({"trainable": "no"}, TypeError, "trainable must be a bool"),
    ],
)
def test_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        onnxrnn.convert(parse("(float[N, 3] x, int64 sr) => (y) { y = Relu(x) }"), **options)


def test_module_names_the_input_that_is_wrong():
    module = onnxrnn.convert(parse(RECURRENT, **WEIGHTS))
    with pytest.raises(ValueError, match=r"input x must have shape \[-1, -1, 3\].* got \[2, 3\]"):
        module(tensors(SAMPLE)[0][0])
    with pytest.raises(TypeError, match="input x must be a tensor, got ndarray"):
        module(*SAMPLE)


def test_a_hugging_face_cache_is_read_within_its_own_repository(tmp_path):
    (snapshot := tmp_path / "repository/snapshots/abc/onnx").mkdir(parents=True)
    (blobs := tmp_path / "repository/blobs").mkdir()
    path = saved_with_external_data(snapshot)
    for file in list(snapshot.iterdir()):
        file.symlink_to(file.rename(blobs / file.stem))
    assert_agrees(parse(RECURRENT, **WEIGHTS), onnxrnn.convert(path), SAMPLE)
    (blobs / "weights").symlink_to((blobs / "weights").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="outside the model's folder"):
        onnxrnn.convert(path)


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_a_git_lfs_pointer_is_called_that(name, tmp_path):
    path = saved_with_external_data(tmp_path)
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}"
    )
    with pytest.raises(ValueError, match=f"{name}'.* is a Git LFS pointer"):
        onnxrnn.convert(path)


def optimised_by_onnx_runtime(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    onnxruntime.InferenceSession(source, options)
    return target


def test_an_ort_file_is_called_that(tmp_path):
    path = optimised_by_onnx_runtime(shared_path("models", "cntk_rnn.onnx"), tmp_path / "m.ort")
    with pytest.raises(ValueError, match="ONNX Runtime's own ORT format"):
        onnxrnn.convert(path)


# For CNTK's old IR version it writes a file with inputs that it cannot run without either.
@pytest.mark.parametrize("name", [name for name in model_names() if name != "cntk_rnn"])
def test_a_file_that_onnx_runtime_optimised(name, tmp_path):
    original = shared_path("models", f"{name}.onnx")
    module = onnxrnn.convert(optimised_by_onnx_runtime(original, tmp_path / "fused.onnx"))
    assert_agrees(original, module, list(model_feeds(name).values()), tolerance=1e-4)
