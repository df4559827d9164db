"""A converted module behaves as any module does, and its cost grows only with the work."""

import copy
import itertools
import pickle

import pytest
import torch
from torch.nn.utils import prune
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import onnxrnn
from support.forms import assert_agrees, assert_all_forms_agree, floats, parse

FOLDING = parse(
    "(float[N, 3] x) => (y) { p = Gemm(x, w) y = Mul(p, gain) }", w=floats(3, 2), gain=floats(2)
)


def test_outputs_share_no_memory():
    text = """(float[T, 4] x) => (x, part, same, h, c, picked, tanh, tanh, left, right, list) {
        part = Slice(x, zero, two) same = Einsum<equation = "ij->ji">(x)
        s = Shape(x) h = ConstantOfShape(s) c = ConstantOfShape(s)
        list = SequenceConstruct(x, w) picked = SequenceAt(list, one)
        tanh = Tanh(x) left, right = Split<num_outputs = 2>(tanh)
    }"""
    module = onnxrnn.convert(parse(text, zero=[0], two=[2], one=1, w=floats(3, 4)))
    tensors = [x := torch.ones(6, 4), *module.buffers(), *pytree.tree_leaves(module(x))]
    assert len({each.untyped_storage().data_ptr() for each in tensors}) == len(tensors) > 12


def doubling(module, inputs, output):
    return module.factor * output


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_hooks_attributes_and_members(clone):
    module, x = onnxrnn.convert(FOLDING, trainable=True), torch.ones(1, 3)
    prune.l1_unstructured(module, "gain", 1)
    module.gain = module.gain.detach()  # as deepcopy needs of any pruned module
    module.factor = 2
    module.register_forward_hook(doubling)
    module.register_buffer("extra", torch.ones(1), persistent=False)
    twin = clone(module)
    assert twin.state_dict().keys() == {"w", "gain_orig", "gain_mask"}
    assert twin.extra == 1
    twin.factor = 4
    torch.testing.assert_close(twin(x), 2 * module(x))


def test_export_runs_the_hooks():
    module, x = onnxrnn.convert(FOLDING), torch.ones(1, 3)
    plain, module.factor = module(x), 2
    module.register_forward_hook(doubling)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), 2 * plain)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("keys", [("w", "gain"), ("w",), ("gain",)])
def test_a_checkpoint_never_leaves_folded_weights_stale(keys, strict):
    tuned, served = onnxrnn.convert(FOLDING, trainable=True), onnxrnn.convert(FOLDING)
    before = copy.deepcopy(served.state_dict())
    state = {f"0.{key}": tuned.state_dict()[key] + 1 for key in keys}
    with pytest.raises(RuntimeError, match=r"none of this module was loaded.*trainable=True"):
        torch.nn.Sequential(served).load_state_dict(state, strict=strict)
    torch.testing.assert_close(served.state_dict(), before, rtol=0, atol=0)


def test_other_partial_loads_go_on_working():
    tuned, served = onnxrnn.convert(FOLDING, trainable=True), onnxrnn.convert(FOLDING)
    assert tuned.load_state_dict({"gain": torch.ones(2)}, strict=False).missing_keys == ["w"]
    headed = torch.nn.Sequential(served, torch.nn.PReLU())
    assert not headed.load_state_dict({"1.weight": torch.ones(1)}, strict=False).unexpected_keys
    with pytest.warns(UserWarning, match="lacks 'w'.*folded"):
        tuned.load_state_dict(served.state_dict(), strict=False)


def repeated(step, count, head="", **stored):
    nodes = " ".join(step.format(i=i, x=f"v{i}", y=f"v{i + 1}") for i in range(count))
    return parse(f"(float[N, {head}] v0) => (v{count}) {{ {nodes} }}", **stored)


@pytest.mark.parametrize(
    "step",
    [
        "m{i} = MatMul({x}, w) a{i} = Add(m{i}, b) {y} = Tanh(a{i})",
        "g{i} = Gemm({x}, w, b) {y} = Tanh(g{i})",
        "n{i} = Neg(w) m{i} = MatMul({x}, n{i}) a{i} = Add(m{i}, b) {y} = Tanh(a{i})",
    ],
)
def test_a_shared_weight_is_held_once(step):
    model = repeated(step, 60, 32, w=floats(32, 32) / 8, b=floats(32))
    module = onnxrnn.convert(model)
    assert sorted(each.numel() for each in module.state_dict().values()) == [32, 32 * 32]
    assert_agrees(model, module, [floats(2, 32)])


def test_old_copies_of_a_shared_weight_must_be_equal():
    module = onnxrnn.convert(repeated("{y} = Gemm({x}, w)", 2, 3, w=floats(3, 3)))
    with pytest.raises(RuntimeError, match="'constant_2' and 'constant' must be equal"):
        module.load_state_dict({"constant": torch.ones(3, 3), "constant_2": torch.zeros(3, 3)})


@pytest.mark.slow
def test_a_long_chain_of_views():
    module = onnxrnn.convert(repeated("{y} = Transpose({x})", 3001, 2))
    x = torch.rand(3, 2)
    assert torch.equal(pickle.loads(pickle.dumps(module))(x), x.T)


class CountingElements(TorchDispatchMode):
    written = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.written += sum(x.numel() for x in pytree.tree_leaves(result) if torch.is_tensor(x))
        return result


STEP = "{ a = Add(h, item) next = Tanh(a) shown = Identity(next) }"
LOOPS = {
    "scan": f"""last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1],
        body = b(float[2, 4] h, float[2, 4] item) => (next, shown) {STEP}>(h0, p)""",
    "loop": f"""s = Shape<start = 1, end = 2>(x) n = Squeeze(s) last, y = Loop<body =
        b(int64 i, bool c, float[2, 4] h) => (bool d, float[2, 4] next, float[2, 4] shown)
        {STEP.replace("{", "{ d = Identity(c) item = Gather<axis = 1>(p, i)")}>(n, "", h0)""",
}


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.slow
def test_the_backward_pass_through_a_loop_is_linear(loop):
    text = f"(float[2, T, 4] x) => (y) {{ p = MatMul(x, w) {LOOPS[loop]} }}"
    model = parse(text, w=floats(4, 4), h0=floats(2, 4))
    assert_all_forms_agree(model, [floats(2, 5, 4)], [floats(2, 3, 4)])
    module, work = onnxrnn.convert(model, trainable=True), []
    for steps in (20, 200):
        loss = module(torch.ones(2, steps, 4)).sum()
        with CountingElements() as counting:
            loss.backward()
        work.append(counting.written)
    assert work[1] < 11 * work[0]
    assert torch.autograd.gradcheck(module.double(), torch.rand(2, 3, 4).double().requires_grad_())


def test_each_of_many_equal_names_takes_a_step_or_two():
    from onnxrnn.models._read.names import Namespace

    class CountingSet(set):
        def __contains__(self, name):
            return next(looks) < 0 or super().__contains__(name)

    names, looks = Namespace(), itertools.count()
    names._taken = CountingSet(names._taken)
    assert [names.claim("w") for _ in range(1000)][-1] == "w_1000"
    assert next(looks) <= 2000


def test_only_torch_export_gets_a_stand_in_for_the_graph():
    module, seen = onnxrnn.convert(parse("(float[2] x) => (y) { y = Tanh(x) }")), []
    module.register_forward_pre_hook(lambda own, _: seen.append(own.graph))

    class Reading(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, x):
            seen.append(self.module.graph)
            return self.module(x)

    for root in (module, Reading()):
        torch.export.export(root, (torch.ones(2),))
    assert seen == [module.graph] * 3
