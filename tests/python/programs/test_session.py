"""InferenceSession against ONNX Runtime's."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnxrnn
from onnxrnn.models._session import plans
from support.forms import floats, parse
from support.processes import run_python
from support.shared_data import case_names, load_case, shared_path, zoo_entries, zoo_entry

METADATA = (
    "producer_name graph_name domain description graph_description version custom_metadata_map"
)


def assert_same_results(found, expected, tolerance=1e-4):
    assert type(found) is list and len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, list):
            assert_same_results(ours, theirs)
        else:
            assert type(ours) is np.ndarray
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def sessions(model):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxrnn.InferenceSession(source), onnxruntime.InferenceSession(source)


def form_of(session):
    return str(session).split("last call: ")[1].split()[0].rstrip(")")


@pytest.mark.parametrize("name", sorted(zoo_entries()))
@pytest.mark.quick("silero_vad", "dtln_1", "plc_nsnetv2")
def test_a_real_model(name):
    path, runs = zoo_entry(name)
    ours, theirs = sessions(path)
    for ports in ("get_inputs", "get_outputs"):
        found, expected = (
            [(x.name, x.type, x.shape) for x in getattr(s, ports)()] for s in (ours, theirs)
        )
        for (*ours_head, shape), (*head, their_shape) in zip(found, expected, strict=True):
            # We infer more of dfn3_enc's sizes than ONNX Runtime does.
            sizes = zip(shape, their_shape, strict=True)
            assert ours_head == head and all(
                a == b or (name, type(a), type(b)) == ("dfn3_enc", int, str) for a, b in sizes
            )
    for field in METADATA.split():
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == ["CPUExecutionProvider"]

    constants = {key: np.array(x) for key, x in zoo_entries()[name].get("constants", {}).items()}
    feed = runs[-1] | constants
    names = [x.name for x in theirs.get_outputs() if x.name != "discrete_actions"]  # a sample
    expected = theirs.run(names[::-1], feed)
    for _ in range(4):
        if name.endswith("q8"):  # ONNX Runtime's rounding is not the goal
            expected = [onnxrnn.convert(path)(*map(torch.tensor, feed.values())).numpy()]
        assert_same_results(
            ours.run(names[::-1], feed), expected, 2e-2 if name.endswith("q8") else 1e-4
        )
    assert "fused" in str(ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*case_names()} - {"gru_state_batch1"}))  # an error
def test_a_shared_case(name):
    model, inputs, outputs = load_case(name)
    session = onnxrnn.InferenceSession(model.SerializeToString())
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    for _ in range(4):
        assert_same_results(
            session.run(None, feed), outputs, 2e-2 if outputs[0].itemsize == 2 else 1e-4
        )


def test_an_input_that_chooses_a_branch_is_right_for_every_value():
    ours, theirs = sessions(shared_path("models", "silero_vad.onnx"))
    forms = []
    for rate, size in (
        [(16000, 576)] * 4 + [(8000, 288)] * 4 + [(16000, 576), (1, 288), (16000, 288)]
    ):
        feed = {"input": floats(1, size), "state": floats(2, 1, 128), "sr": np.array(rate)}
        assert_same_results(ours.run(None, feed), theirs.run(None, feed))
        forms.append(form_of(ours))
    assert forms == (["frozen"] * 3 + ["fused"]) * 2 + ["fused", "frozen", "frozen"]
    assert "input [1, 288], state [2, 1, 128], sr [], sr = [8000]: fused" in str(ours)


def test_a_branch_on_data_stays_frozen_and_says_why():
    text = """(float[2] x) => (float[2] y) { s = ReduceSum<keepdims = 0>(x) c = Cast<to = 9>(s)
        y = If(c) <then_branch = a() => (float[2] p) { p = Neg(x) },
                   else_branch = b() => (float[2] q) { q = Exp(x) }> }"""
    ours, theirs = sessions(parse(text))
    for x in np.float32([[1, 2], [1, -1]] * 3):
        assert_same_results(ours.run(None, {"x": x}), theirs.run(None, {"x": x}))
    assert form_of(ours) == "frozen" and "depends on an input" in str(ours)


def test_what_a_program_cannot_compute_goes_to_the_frozen_module():
    ours, theirs = sessions(parse("(int64[9] n) => (int64[9] m) { m = Mul(n, n) }"))
    for value, form in [(2, "frozen"), (3, "fused"), (2**31 - 1, "frozen")]:
        feed = {"n": np.full(9, value)}
        np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))
        assert form_of(ours) == form


def test_sequences_and_other_types():
    text = """(seq(float[N]) xs, double[2] d) => (seq(float[N]) ys, double[2] e) {
        x = ConcatFromSequence<axis = 0>(xs) ys = SequenceConstruct(x, x) e = Neg(d) }"""
    other = "(float[2] x) => (seq(float[2]) ys) { y = Neg(x) ys = SequenceConstruct(x, y) }"
    for model, feed in [
        (text, {"xs": [floats(2), floats(3)], "d": np.ones(2)}),
        (other, {"x": floats(2)}),
    ]:
        ours, theirs = sessions(parse(model))
        assert [x.type for x in ours.get_inputs()] == [x.type for x in theirs.get_inputs()]
        for _ in range(4):
            assert_same_results(ours.run([], feed), theirs.run([], feed))


@pytest.fixture
def small():
    text = "(float[N, 2] x, int64[1] n) => (float[N, 2] y) { f = Cast<to = 1>(n) y = Mul(x, f) }"
    session = onnxrnn.InferenceSession(parse(text).SerializeToString())
    for _ in range(3):
        session.run(None, {"x": floats(3, 2), "n": np.array([2])})
    return session


def test_arrays_may_lie_anyhow_and_results_are_the_callers(small):
    read_only = np.frombuffer(bytes(1) + floats(3, 2).tobytes(), np.float32, offset=1).reshape(3, 2)
    for x in (floats(2, 3).T, floats(3, 2)[::-1], read_only, floats(4, 2)[::-1], read_only[:2]):
        (first,) = small.run(None, {"x": x, "n": np.array([3])})
        first += 1
        assert_same_results(small.run(["y"], {"x": x, "n": [3]}), [3 * x])
    assert form_of(small) == "frozen" and "x [3, 2], n [1]: fused" in str(small)


def test_wrong_feeds_are_named(small):
    x, n = floats(3, 2), np.array([2])
    for names, feed, error, message in [
        (None, {"x": x}, ValueError, r"lacks \['n'\]"),
        (None, {"x": x, "n": n, "m": n}, ValueError, "names 'm'"),
        (None, {"x": x, "m": n}, ValueError, "names 'm'"),
        (
            None,
            {"x": x.astype(float), "n": n},
            TypeError,
            "'x' must have dtype float32, got float64",
        ),
        (None, {"x": x.astype(">f4"), "n": n}, TypeError, "'x' must have dtype float32, got >f4"),
        (None, {"x": torch.tensor(x), "n": n}, TypeError, "'x' must be a NumPy array, got Tensor"),
        (None, {"x": x.T, "n": n}, ValueError, r"input x must have shape \[-1, 2\]"),
        (None, [x, n], TypeError, "input_feed must be a dict"),
        (["z"], {"x": x, "n": n}, ValueError, r"some of \['y'\], got \['z'\]"),
    ]:
        with pytest.raises(error, match=message):
            small.run(names, feed)


def test_arguments():
    model, options = shared_path("models", "dtln_1.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with pytest.warns(UserWarning, match="has no CUDAExecutionProvider"):
        onnxrnn.InferenceSession(
            str(model), options, [("CUDAExecutionProvider", {})], weights=torch.int8
        )
    for arguments, error, message in [
        ((b"not a model",), ValueError, "path_or_bytes cannot be read as an ONNX model"),
        ((7,), TypeError, "path_or_bytes must be"),
        ((model, ["CPUExecutionProvider"]), TypeError, "sess_options must be"),
    ]:
        with pytest.raises(error, match=message):
            onnxrnn.InferenceSession(*arguments)


def test_threads_share_a_session_while_it_plans():
    ours, theirs = sessions(shared_path("models", "silero_vad.onnx"))
    feeds = [
        {"input": floats(n, 576), "state": floats(2, n, 128), "sr": np.array(16000)}
        for n in (1, 1, 2, 3)
    ]
    results = {}

    def serve(index):
        results[index] = [ours.run(None, feeds[index]) for _ in range(40)]

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for index, feed in enumerate(feeds):
        assert_same_results(results[index], [theirs.run(None, feed)] * 40)


def simulate(keys, frozen=1e-3, planning=0.5):
    """Returns the plans, and the share of the time that went into making them."""
    known, made, running = plans.Plans(has_fixed_sizes=False), 0, 0
    for key in keys:
        if key in known.by_key:
            known.by_key[key].calls += 1
        elif (running := running + frozen) and known.note_frozen_call(key, frozen):
            known.add(key, plans.Plan("fused", size=10**6), planning)
            made += 1
    return known, made * planning / running


def test_planning_has_to_pay():
    rng = np.random.default_rng(0)
    known, share = simulate(range(20_000))  # lengths that never repeat
    assert share == 0 and len(known.histories) <= 256
    assert simulate(np.tile(np.arange(32), 300))[1] == 0  # a batch that changes at each call
    known, share = simulate(rng.integers(40, size=300_000))
    assert len(known.by_key) == 16 and share < 0.3
    assert len(simulate(np.repeat(np.arange(100), 5))[0].by_key) == 3


_WITHOUT_ONNX_RUNTIME = """
import sys, numpy as np
sys.modules["onnxruntime"] = None
import onnxrnn
session = onnxrnn.InferenceSession(sys.argv[1])
feed = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()}
print([session.run(None, feed) for _ in range(2)][1][0].shape, session)
"""


@pytest.mark.slow
def test_it_needs_no_onnx_runtime():
    printed = run_python("-c", _WITHOUT_ONNX_RUNTIME, shared_path("models", "dtln_1.onnx"))
    assert "(1, 1, 257)" in printed and "last call: fused" in printed


def test_a_scalar_given_with_one_axis_and_options_of_providers():
    path, runs = zoo_entry("silero_vad")
    ours, theirs = (
        make(path, None, ["CPUExecutionProvider"], [{}])
        for make in (onnxrnn.InferenceSession, onnxruntime.InferenceSession)
    )
    feed = runs[0] | {"sr": np.array([16000])}
    for _ in range(4):
        assert_same_results(ours.run(None, feed), theirs.run(None, feed))
    assert form_of(ours) == "fused"
