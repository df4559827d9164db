"""The operators against ONNX's reference evaluator and against ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from onnx import __version__ as onnx_version
from onnx.reference import ReferenceEvaluator
from packaging.version import Version

from support.onnx_models import run_call_in_ort, single_node_model
from support.reference import ACTIVATIONS, DEFAULT_ACTIVATIONS
from support.samples import DIRECTIONS, KINDS, OUTPUTS, assert_matches, make_busy_call, make_call
from support.strategies import calls

each_kind = pytest.mark.parametrize("kind", KINDS)

# The evaluator ignores sequence_lens, clip, input_forget and the activations of LSTM and GRU.
REFERENCE_INPUTS = ["B", "initial_h", "initial_c", "P"]
REFERENCE_CELLS = [("lstm", {}), ("gru", {}), ("gru", {"linear_before_reset": True}), ("rnn", {})]
needs_mended_reference = pytest.mark.skipif(
    Version(onnx_version) < Version("1.24"),
    reason="this onnx.reference may mishandle directions, layout and Y_c",
)


def assert_matches_reference(call, dtype=torch.float32, outputs=None):
    numpy_dtype = np.float64 if dtype == torch.float64 else np.float32
    model, feeds = single_node_model(call, dtype=numpy_dtype, outputs=outputs)
    expected = ReferenceEvaluator(model).run(None, feeds)
    assert_matches(call.run(dtype)[: len(model.graph.output)], expected)


@pytest.mark.parametrize(("kind", "flags"), REFERENCE_CELLS, ids=str)
@pytest.mark.parametrize("optional", [[], ["B"], REFERENCE_INPUTS], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_reference_forward(kind, flags, optional, dtype):
    for sizes in [(1, 1, 3, 5), (11, 5, 17, 35)]:
        call = make_call(kind, *sizes, optional=optional, **flags)
        assert_matches_reference(call, dtype, OUTPUTS[kind][:2])


@needs_mended_reference
@pytest.mark.parametrize(("kind", "flags"), REFERENCE_CELLS, ids=str)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", [0, 1])
def test_reference_directions_and_layouts(kind, flags, direction, layout):
    attributes = {"direction": direction, "layout": layout, **flags}
    assert_matches_reference(make_call(kind, optional=REFERENCE_INPUTS, **attributes))


@needs_mended_reference
def test_reference_affine_rnn():
    attributes = {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.25]}
    assert_matches_reference(make_call("rnn", optional=REFERENCE_INPUTS, **attributes))


def without_ort_quirks(call):
    """The call with names as ONNX spells them and no alpha or beta left to a default.

    An RNN gets one function for both directions, as versions differ on how to share out its lists.
    """
    call = call.with_attributes(return_sequences=True)
    if "activations" not in call.attributes:
        return call
    spelling = {name.lower(): name for name in ACTIVATIONS}
    names = [spelling[name.lower()] for name in call.attributes["activations"]]
    if call.kind == "rnn":
        names = names[:1] * len(names)
    lists = {
        key: [*call.attributes.get(key, []), *[0.625] * len(names)][: len(names)]
        for key in ("activation_alpha", "activation_beta")
    }
    return call.with_attributes(activations=names, **lists)


@each_kind
def test_ort_random_calls(kind):
    @settings(max_examples=60)
    @given(calls([kind]).map(without_ort_quirks))
    def check(call):
        assume(call.is_well_conditioned())
        assert_matches(call.run(), run_call_in_ort(call))

    check()


@each_kind
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_ort_each_activation(kind, name):
    names = [name, *DEFAULT_ACTIVATIONS[kind][1:]]
    call = make_call(kind, activations=names, activation_alpha=[0.375], activation_beta=[0.625])
    assert_matches(call.run(), run_call_in_ort(call))


@each_kind
@pytest.mark.parametrize("sizes", [(5, 3, 4, 6), (20, 11, 70, 130)], ids=str)
def test_ort_every_attribute_at_once(kind, sizes):
    call = without_ort_quirks(make_busy_call(kind, *sizes))
    call.inputs["sequence_lens"][0] = 0
    assert_matches(call.run(), run_call_in_ort(call))
