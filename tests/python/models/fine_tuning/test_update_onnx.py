"""`update_onnx`, judged by ONNX Runtime and by what else the file holds."""

import json
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import onnxrnn
from support.forms import assert_agrees, floats, listed, parse, tensors
from support.onnx_models import ort_session
from support.shared_data import SHARED, model_feeds, model_names, shared_path, zoo_entry

LINEAR = "(float[N, 3] x) => (y) { p = MatMul(x, W)  y = Add(p, b) }"
X = [floats(2, 3)]
ZOO = sorted(path.stem for path in SHARED.glob("zoo/*.onnx") if "_q8" not in path.stem)


def linear(text=LINEAR):
    return parse(text, W=floats(3, 3), b=floats(3))


@torch.no_grad()
def changed(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.mul_(1 + 0.02 * torch.randn_like(weight))
    return module


def tuned(model, trainable=True, **options):
    return changed(onnxrnn.convert(model, trainable=trainable, **options))


def without_floats(message):
    """In place."""
    if isinstance(message, onnx.TensorProto) and message.data_type in (1, 10):
        for field in ("raw_data", "float_data", "int32_data"):
            message.ClearField(field)
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "ListFields") else value:
                without_floats(each)
    return message


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new.onnx"


@pytest.mark.parametrize("name", [*model_names(), *ZOO])
@pytest.mark.quick("cntk*", "dtln_1", "silero_vad", "beatnet", "unity*")
def test_real_models_differ_only_in_their_weights(name, path):
    source = shared_path("zoo" if name in ZOO else "models", f"{name}.onnx")
    feeds = zoo_entry(name)[1][-1] if name in ZOO else model_feeds(name)
    module = tuned(source)
    onnxrnn.update_onnx(source, module, path)
    assert without_floats(onnx.load(path)) == without_floats(onnx.load(source))
    session = ort_session(path)
    results = listed(module(*tensors(feeds[port.name] for port in session.get_inputs())))
    new, old = (tensors(each.run(None, feeds)) for each in (session, ort_session(source)))
    kept = [i for i, port in enumerate(session.get_outputs()) if port.name != "discrete_actions"]
    for i in kept:
        torch.testing.assert_close(results[i], new[i], rtol=1e-4, atol=1e-4)
    assert not all(torch.allclose(new[i], old[i], 1e-4, 1e-4) for i in kept)


def test_a_branch_that_was_left_out_keeps_its_weights_and_can_follow(path):
    source = shared_path("models", "silero_vad.onnx")
    inputs = {
        rate: [floats(2, rate * 576 // 16000), floats(2, 2, 128), np.array(rate)]
        for rate in (16000, 8000)
    }
    wide, narrow = (tuned(source, ["*decoder*"], constants={"sr": rate}) for rate in inputs)
    onnxrnn.update_onnx(source, onnxrnn.over_time(wide, {"state": "stateN"}), path)
    assert_agrees(path, onnxrnn.convert(source), inputs[8000])
    onnxrnn.update_onnx(path, narrow, path)
    for module, arrays in zip((wide, narrow), inputs.values(), strict=True):
        assert_agrees(path, lambda x, state, _, module=module: module(x, state), arrays)


def test_an_unchanged_module_gives_the_same_bytes(path):
    model = linear()
    onnxrnn.update_onnx(model, onnxrnn.convert(model, trainable=True).half(), path)
    assert path.read_bytes() == model.SerializeToString()


def test_constants_subgraphs_functions_and_tied_weights(path):
    model = parse(
        """(float[N, 3] x) => (float[N, 3] y) {
            listed = Constant<value_floats = [1.0, 2.0, 3.0]>()
            a = Mul(x, listed)
            b = MatMul(a, tied)
            c = local.scale<by = [3.0, 1.0, 2.0]>(b)
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value_float = 0.0>()
            positive = Greater(total, zero)
            d = If(positive) <
                then_branch = yes () => (r) { w = Constant<value = float[3] {1, 2, 4}>()
                                              r = Mul(c, w) },
                else_branch = no () => (r) <float[3] w = {5, 6, 7}> { r = Add(c, w) }>
            e = MatMul(d, sparse)
            y = Gemm<transB = 1>(e, tied)
        }
        <domain: "local", opset_import: ["": 18]> scale <by> (v) => (z) {
            own = Constant<value = float[3] {0.5, 0.25, 2}>()
            given = Constant<value_floats: floats = @by>()
            u = Mul(v, own)
            z = Add(u, given)
        }""",
        tied=floats(3, 3),
    )
    model.opset_import.add(domain="local", version=1)
    parts = numpy_helper.from_array(floats(2), "sparse"), numpy_helper.from_array(np.array([0, 4]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3, 3]))
    before, module = model.SerializeToString(), tuned(model)
    assert len(list(module.parameters())) == 7
    module.sparse.data += 0.1
    onnxrnn.update_onnx(model, pickle.loads(pickle.dumps(module)), path)
    assert_agrees(path, module, [abs(X[0])], [-abs(X[0])])
    assert model.SerializeToString() == before
    assert len(onnx.load(path).functions) == 1


def test_half_precision(path):
    text = "(float[N, 3] x) => (y) { wide = Cast<to = 1>(W)  y = MatMul(x, wide) }"
    model = parse(text, W=floats(3, 3).astype(np.float16))
    module = changed(onnxrnn.convert(model, trainable=True).float())
    onnxrnn.update_onnx(model, module, path)
    stored = numpy_helper.to_array(onnx.load(path).graph.initializer[0])
    np.testing.assert_array_equal(stored, module.W.detach().numpy().astype(np.float16), strict=True)
    module.W.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"'W' must be finite in torch\.float16"):
        onnxrnn.update_onnx(model, module, path)


@pytest.mark.parametrize("name", ["k2_lstm_bi", "k3_gru_mask"])
def test_fused_keras_loops(name, path):
    source = Path(__file__).parents[1] / "keras" / f"{name}.onnx"
    module = tuned(source)
    assert not list(module.children())
    onnxrnn.update_onnx(source, module, path)
    assert_agrees(path, module, [floats(3, 7, 10)])


def save_with_data(path, **options):
    onnx.save(linear(), path, save_as_external_data=True, size_threshold=0, **options)


@pytest.mark.parametrize(
    "options",
    [{"location": "new.onnx.data"}, {"location": "w.bin"}, {"all_tensors_to_one_file": False}],
)
def test_external_data_leaves_the_sources_as_it_was(options, tmp_path, path):
    save_with_data(source := tmp_path / "old.onnx", **options)
    before, module = {x: x.read_bytes() for x in tmp_path.iterdir()}, tuned(source)
    onnxrnn.update_onnx(source, module, path)
    assert_agrees(path, module, X)
    assert {x: x.read_bytes() for x in before} == before
    assert all(x.external_data for x in onnx.load(path, load_external_data=False).graph.initializer)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_data_of_a_renamed_model_stays(in_place, tmp_path, path):
    save_with_data(path, location="new.onnx.data")
    kept, renamed = onnxrnn.convert(path), path.rename(tmp_path / "renamed.onnx")
    save_with_data(source := path if in_place else tmp_path / "old.onnx", location="w.bin")
    for _ in range(3):
        onnxrnn.update_onnx(source, module := tuned(source), path)
    assert_agrees(path, module, X)
    assert_agrees(renamed, kept, X)
    assert len(list(tmp_path.glob("*.data"))) == 2


@pytest.mark.parametrize("in_place", [False, True])
def test_the_data_of_a_backup_stays(in_place, tmp_path, path):
    save_with_data(path, location="new.onnx.data")
    (tmp_path / "backup.bak").write_bytes(path.read_bytes())
    (tmp_path / "alias.onnx").symlink_to(path)
    (tmp_path / "no model").write_bytes(b"\x08\xff")
    before, source = (tmp_path / "new.onnx.data").read_bytes(), path
    if not in_place:
        save_with_data(source := tmp_path / "old.onnx", location="w.bin")
    for _ in range(3):
        onnxrnn.update_onnx(source, module := tuned(source), path)
    assert_agrees(path, module, X)
    assert (tmp_path / "new.onnx.data").read_bytes() == before
    assert len(list(tmp_path.glob("*.data"))) == 2


def test_a_link_is_replaced_and_permissions_stay(tmp_path, path):
    onnx.save(linear(), blob := tmp_path / "blob")
    blob.chmod(0o600)
    path.symlink_to(blob)
    before = blob.read_bytes()
    onnxrnn.update_onnx(path, module := tuned(path), path)
    assert_agrees(path, module, X)
    assert (blob.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o600)


@pytest.mark.parametrize("renames", range(5))
def test_over_its_own_input_it_is_old_or_new_whenever_it_is_cut_short(renames, path, monkeypatch):
    save_with_data(path, location="new.onnx.data")
    old, new, replace = onnxrnn.convert(path), tuned(path), Path.replace
    allowed = [None] * renames
    monkeypatch.setattr(Path, "replace", lambda *paths: (allowed.pop(), replace(*paths)))
    if renames < 4:
        with pytest.raises(IndexError):
            onnxrnn.update_onnx(path, new, path)
    else:
        onnxrnn.update_onnx(path, new, path)
        assert sorted(x.name for x in path.parent.iterdir()) == ["new.onnx", "new.onnx.data"]
    assert_agrees(path, new if renames >= 2 else old, X)


NORMALISED = "(float[N, 3] x) => (y) { y = BatchNormalization(x, scale, b, mean, variance) }"


def test_changed_statistics_go_back_too(path):
    model = parse(NORMALISED, scale=floats(3), b=floats(3), mean=floats(3), variance=floats(3) + 2)
    module = tuned(model)
    module.mean += 1
    onnxrnn.update_onnx(model, module, path)
    assert_agrees(path, module, X)


def test_a_tensor_that_is_a_weight_and_a_statistic_is_refused(path):
    model = parse(
        NORMALISED.replace("mean", "b"), scale=floats(3), b=floats(3), variance=X[0][0] + 2
    )
    with pytest.raises(ValueError, match=r"'b' cannot be put back.*one tensor for uses"):
        onnxrnn.update_onnx(model, tuned(model), path)
    onnxrnn.update_onnx(model, module := tuned(model, ["scale"]), path)
    assert_agrees(path, module, X)


def test_a_quantised_weight_is_refused_by_name(tmp_path, path):
    onnx.save(linear(LINEAR.replace("(y)", "(float[N, 3] y)")), source := tmp_path / "old.onnx")
    quantize_dynamic(source, source)
    with pytest.raises(ValueError, match=r"'W_quantized' changed, and cannot be put back"):
        onnxrnn.update_onnx(source, tuned(source), path)
    assert not path.exists()
    onnxrnn.update_onnx(source, module := tuned(source, ["b"]), path)
    assert torch.equal(onnxrnn.convert(path, trainable=["b"]).b, module.b)


def with_member(name, value):
    module = tuned(linear())
    setattr(module, name, torch.nn.Parameter(value))
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: onnxrnn.convert(linear()), "trainable=True.*folded"),
        (lambda: onnxrnn.freeze(tuned(linear())), "frozen"),
        (lambda: tuned(linear(LINEAR.replace("Add", "Sub"))), "from another model"),
        (lambda: with_member("b", torch.ones(4)), r"'b' must keep its shape \[3\], got \[4\]"),
        (lambda: with_member("head", torch.ones(4)), "has 'head' besides"),
        (lambda: with_member("b", torch.full([3], torch.nan)), "'b' must be finite"),
        (lambda: torch.nn.Sequential(tuned(linear())), "got Sequential.*to_onnx"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(make, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        onnxrnn.update_onnx(linear(), make(), path)
    assert not path.exists()


def test_a_module_that_version_0_1_0_saved(path):
    module = tuned(linear())
    kept = ("constants", "input_shapes", "input_names", "output_names")
    module.onnx_source = json.dumps({key: json.loads(module.onnx_source)[key] for key in kept})
    onnxrnn.update_onnx(linear(), module, path)
    assert_agrees(path, module, X)
