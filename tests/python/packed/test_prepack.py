"""`prepack`: its results, its forms, and what it refuses."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import onnxrnn
from support import strategies
from support.forms import compiled
from support.marks import needs_torchscript
from support.samples import KINDS, assert_matches, make_busy_call, make_call

STORAGES = [torch.float32, torch.float16, torch.bfloat16]
FED = ("X", "sequence_lens", "initial_h", "initial_c")
each_kind = pytest.mark.parametrize("kind", KINDS)


def prepacked(call, weights=torch.float32):
    """The layer, and its inputs by name."""
    tensors = call.tensors()
    fed = {name: tensors.pop(name) for name in FED if name in tensors}
    return onnxrnn.prepack(call.kind, **tensors, weights=weights, **call.attributes), fed


def rounded(call, dtype):
    return call.with_inputs(**{n: torch.tensor(call.inputs[n]).to(dtype).double() for n in "WR"})


@settings(max_examples=150)
@given(strategies.calls(steps=14), st.sampled_from(STORAGES))
def test_any_call_gives_the_result_of_its_rounded_weights(call, weights):
    exact = rounded(call, weights)
    assume(exact.is_well_conditioned(torch.float32))
    layer, fed = prepacked(call, weights)
    assert_matches(layer(**fed), exact.expected(torch.float32))


@each_kind
@pytest.mark.parametrize("weights", STORAGES, ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 300, 301), (1, 20, 64, 257), (6, 1, 9, 270), (9, 30, 40, 150)]
)
def test_the_bits_depend_on_neither_the_threads_nor_the_call(kind, weights, sizes, set_threads):
    call = make_call(kind, *sizes, optional=["B", "initial_h"])
    (layer, fed), results = prepacked(call, weights), []
    for threads in (1, 1, 2, 5):
        set_threads(threads)
        results.append(layer(**fed))
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0)
    assert_matches(results[0], rounded(call, weights).expected(torch.float32))


@each_kind
@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)])
def test_empty_sizes(kind, sizes):
    call = make_call(kind, *sizes)
    layer, fed = prepacked(call)
    assert_matches(layer(**fed), call.expected())


def through_file(save, load):
    def reload(module):
        save(module, file := io.BytesIO())
        file.seek(0)
        return load(file)

    return reload


def exported(layer, fed):
    free = torch.export.Dim.DYNAMIC
    shapes = {name: {0: free, 1: free} if name == "X" else {0: free} for name in fed}
    program = torch.export.export(layer, (), fed, dynamic_shapes=shapes)
    return through_file(torch.export.save, torch.export.load)(program).module()


def loaded_into_another(layer, fed):
    other = copy.deepcopy(layer)
    other.packed.zero_()
    other.load_state_dict(through_file(torch.save, torch.load)(layer.state_dict()))
    return other


FORMS = {
    "deepcopy": lambda layer, fed: copy.deepcopy(layer),
    "pickle": lambda layer, fed: pickle.loads(pickle.dumps(layer)),
    "state_dict": loaded_into_another,
    "export": exported,
    "compile": lambda layer, fed: compiled(layer, backend="aot_eager", dynamic=True),
    "script": lambda layer, fed: through_file(torch.jit.save, torch.jit.load)(
        torch.jit.script(layer)
    ),
}


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(
    "form", [*list(FORMS)[:-1], pytest.param("script", marks=needs_torchscript)]
)
def test_forms(kind, form):
    layer, fed = prepacked(make_busy_call(kind), torch.float16)
    other = FORMS[form](layer, fed)
    longer = prepacked(make_busy_call(kind, 9, 5))[1]
    torch.testing.assert_close(other(**longer), layer(**longer), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["lstm", "rnn"])
def test_opcheck(kind):
    layer, fed = prepacked(make_busy_call(kind))
    arguments = (*map(fed.get, FED), layer.packed, *layer.form)
    results = torch.library.opcheck(
        getattr(torch.ops.onnxrnn, f"_packed_{kind}").default, arguments
    )
    assert set(results.values()) == {"SUCCESS"}


def test_the_weights_are_copied():
    W, R, x = torch.rand(1, 4, 3), torch.rand(1, 4, 4), torch.rand(2, 1, 3)
    layer, expected = onnxrnn.prepack("rnn", W.requires_grad_(), R), onnxrnn.rnn(x, W, R)
    R.zero_()
    torch.testing.assert_close(layer(x), expected)


@each_kind
@pytest.mark.parametrize("I, H", [(70, 70), (1, 70), (512, 512)])
def test_size(kind, I, H):
    call = make_call(kind, 1, 1, I, H, optional=["B"])
    original = sum(call.tensors()[name].nbytes for name in "WRB")
    single, half = (prepacked(call, each)[0].packed.nbytes / original for each in STORAGES[:2])
    assert single <= (1.4 if H == 70 else 1.01)
    assert half <= (0.75 if H == 70 else 0.51)


def test_bytes_at_an_odd_address():
    layer, fed = prepacked(make_call("lstm"))
    expected = layer(**fed)
    layer.packed = torch.cat([layer.packed[:1], layer.packed])[1:]
    torch.testing.assert_close(layer(**fed), expected, rtol=0, atol=0)


def with_byte(position, value):
    return lambda packed: packed.index_fill(0, torch.tensor(position), value)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda packed: packed[:-64], "truncated"),
        (lambda packed: packed[:100], "truncated"),
        (lambda packed: packed[:0], "truncated"),
        (lambda packed: packed.float(), "uint8"),
        (lambda packed: packed.repeat_interleave(2)[::2], "contiguous"),
        (with_byte(0, 0), "must come from onnxrnn.prepack"),
        (with_byte(8, 2), "format version 2.*upgrade"),
        (with_byte(12, 9), "damaged"),
        (with_byte(31, 255), "damaged"),
        (with_byte(44, 4), "checksum"),
        (with_byte(-300, 77), "checksum"),
    ],
)
def test_damage_is_found_on_loading_and_on_running(spoil, message):
    layer, fed = prepacked(make_call("lstm"))
    layer(**fed)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({"packed": spoil(layer.packed)})
    layer.packed = spoil(layer.packed)
    with pytest.raises(RuntimeError, match=message):
        layer(**fed)


def test_two_flipped_signs_do_not_cancel():
    layer, fed = prepacked(make_call("gru"))
    layer.packed[[503, 519]] ^= 0x80
    with pytest.raises(RuntimeError, match="checksum"):
        layer(**fed)


def test_damage_in_place_and_another_layers_bytes():
    layer, fed = prepacked(make_call("gru"))
    layer(**fed)
    layer.packed[500] ^= 1
    with pytest.raises(RuntimeError, match="checksum"):
        layer(**fed)
    layer.packed = prepacked(make_call("gru", H=8))[0].packed
    with pytest.raises(RuntimeError, match=r"with 7 units .* with 8"):
        layer(**fed)


W, R, X = torch.ones(1, 6, 3), torch.ones(1, 6, 2), torch.ones(4, 1, 3)


@pytest.mark.parametrize(
    "act, error, message",
    [
        (lambda _: onnxrnn.prepack("GRU", W, R), ValueError, "op must be"),
        (lambda _: onnxrnn.prepack("lstm", W, R), RuntimeError, r"R must have shape \[D, 4\*H"),
        (lambda _: onnxrnn.prepack("gru", W, R, P=W), TypeError, "P is not among"),
        (lambda _: onnxrnn.prepack("gru", W, R, input_forget=True), TypeError, "input_forget"),
        (lambda _: onnxrnn.prepack("gru", W, None), TypeError, "R must be a tensor"),
        (lambda _: onnxrnn.prepack("gru", W.double(), R), TypeError, r"W must be float32.*\.float"),
        (lambda _: onnxrnn.prepack("gru", W, R, clip=0.0), RuntimeError, "clip must be greater"),
        (lambda _: onnxrnn.prepack("gru", W, R, weights="half"), ValueError, "weights must be"),
        (lambda _: onnxrnn.prepack("gru", 1e5 * W, R, weights=torch.half), RuntimeError, "wider"),
        (lambda layer: layer(X[..., :2]), RuntimeError, r"X must have shape .* = \[4, 1, 3\]"),
        (lambda layer: layer(X.double()), RuntimeError, r"float32.*got float64: call \.float"),
        (lambda layer: layer(X, None, R), RuntimeError, "initial_h must have shape"),
        (lambda layer: layer(X, None, None, R), RuntimeError, "initial_c must be None"),
        (lambda layer: layer(X, torch.tensor([5])), RuntimeError, r"sequence_lens\[0\] must be in"),
        (lambda layer: layer(X.clone().requires_grad_()), RuntimeError, "no gradients.*no_grad"),
        (lambda layer: layer.requires_grad_(), RuntimeError, "train the original"),
        (lambda layer: layer.half(), RuntimeError, "cannot become torch.float16.*weights="),
        (lambda layer: layer.to("meta"), RuntimeError, "on meta. Move the original"),
    ],
)
def test_refusals(act, error, message):
    with pytest.raises(error, match=message):
        act(onnxrnn.prepack("gru", W, R))
