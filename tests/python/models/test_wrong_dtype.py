"""A call that fails through an input's dtype says so in one line."""

import pytest
import torch

import onnxrnn
from support.forms import floats, parse

TEXT = "(float[N, K] x, int64[1] i) => (y) { p = MatMul(x, w) y = Gather(p, i) }"
X, INDEX = torch.ones(2, 3), torch.tensor([1])


@pytest.fixture
def module():
    return onnxrnn.convert(parse(TEXT, w=floats(3, 2)))


def test_the_input_is_named(module, capsys):
    message = r"^input x must have dtype torch.float32, got torch.float64$"
    for form in (module, onnxrnn.freeze(module)):
        with pytest.raises(TypeError, match=message):
            form(X.double(), INDEX)
    with pytest.raises(TypeError, match=message):
        module(i=INDEX, x=X.double())
    with pytest.raises(TypeError, match=message):
        torch.vmap(module)(X[None].double(), INDEX[None])
    with pytest.raises(TypeError, match=r"^input i must have dtype torch.int64, got torch.float32"):
        module(X, INDEX.float())
    assert not capsys.readouterr().err


def test_to_onnx_names_it_too(module, tmp_path):
    with pytest.raises(TypeError, match=r"^input i must have dtype torch.int64, got torch.float32"):
        onnxrnn.to_onnx(module, (X, INDEX.float()), tmp_path / "model.onnx")


def test_the_expected_dtype_follows_the_module(module):
    with pytest.raises(
        TypeError, match=r"input x must have dtype torch.float16, got torch.float32"
    ):
        module.half()(X, INDEX)


def test_other_dtypes_that_work_are_taken_and_never_blamed(module):
    with torch.autocast("cpu"):
        assert module(X.bfloat16(), INDEX.int()).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            module(X.t().bfloat16(), INDEX.int())
