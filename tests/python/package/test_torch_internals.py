"""torch's private API is used in `onnxrnn._torch` alone, and does what that package relies on."""

import ast
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import onnxrnn
from onnxrnn._torch import capture, inductor, modules, operators, pytree, scripting, transforms
from onnxrnn._torch.rehearsal import (
    Interceptor,
    Rehearsal,
    assumed,
    is_watched_by_a_library,
    watched,
)
from support.marks import needs_torchscript

PACKAGE = Path(onnxrnn.__file__).parent
aten = torch.ops.aten


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def own_names(trees):
    """Those that the package defines or assigns, and its operators'."""
    names = {
        schema.name.partition("::")[2]
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("onnxrnn::")
    }
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names


def test_no_other_module_reaches_for_a_private_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    trees = {path: ast.parse(path.read_text()) for path in paths}
    standard = {"_exit", "_fields", "_replace"}  # of os, and of a named tuple
    allowed = own_names(trees.values()) | modules.INHERITED.keys() | standard
    found = []
    for path, tree in trees.items():
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Attribute) and node.attr not in allowed:
                names = [node.attr]
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    names += parts if parts[0] == "torch" else []
            found += [f"{path}: {x}" for x in names if is_private(x) or x == "experimental"]
    assert found == []


@pytest.mark.parametrize("name", modules.INHERITED)
def test_an_inherited_member_exists(name):
    assert hasattr(nn.LSTM(1, 1), name) or hasattr(torch.fx.symbolic_trace(nn.ReLU()), name)


def test_trees_are_walked_in_order():
    assert pytree.tree_leaves((1, [2, {"a": 3}])) == [1, 2, 3]


def test_a_modules_tables():
    layer = nn.Linear(2, 2, bias=False)
    layer.register_buffer("scratch", torch.ones(1))
    modules.unsaved_buffers(layer).add("scratch")
    assert list(layer.state_dict()) == ["weight"]
    assert modules.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert modules.compiled_call_of(layer) is None
    layer.register_state_dict_post_hook(lambda _, state, *__: state.clear())
    modules.remove_state_dict_hooks(layer)
    assert list(layer.state_dict()) == ["weight"]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("add", [prune.identity, nn.utils.weight_norm, nn.utils.spectral_norm])
def test_hooks_that_compute_a_weight(add):
    layer = add(nn.Linear(2, 2), "weight")
    assert modules.has_forward_hooks(layer)
    assert [name for name, _ in modules.take_weight_hooks(layer)] == ["weight"]
    assert not modules.has_forward_hooks(layer)


def test_a_recurrent_layers_weights():
    layer = nn.GRU(1, 1, bias=False, bidirectional=True)
    names = [[f"weight_{kind}_l0{end}" for kind in ("ih", "hh")] for end in ("", "_reverse")]
    assert modules.weight_names(layer) == names
    assert modules.cached_weights(layer) == list(layer.parameters())
    layer._parameters[names[0][1]] = new = nn.Parameter(torch.ones(3, 1))
    assert not modules.lists_its_parameters(layer)
    assert modules.weights_in_use(layer)[1] is new
    assert modules.lists_its_parameters(layer)
    modules.forget_lists_of_weights(layer)
    assert not [name for name in vars(layer) if "weight" in name]


def test_erased_nodes():
    node = torch.fx.Graph().call_function(torch.ones, (1,))
    assert not modules.is_erased(node)
    node.graph.erase_node(node)
    assert modules.is_erased(node)


def test_operators():
    assert isinstance(aten.add, operators.Operator)
    assert isinstance(aten.add.Tensor, operators.Operator)
    assert isinstance(torch.ops.higher_order.cond, operators.HigherOrderOperator)
    named = operators.by_name(aten.add.Tensor, (1, 2), {"alpha": 3})
    assert named == {"self": 1, "other": 2, "alpha": 3}
    assert operators.fastest_spelling(aten.tanh.default) is torch.tanh
    assert operators.fastest_spelling(aten.split.Tensor) is aten.split  # torch.split is Python
    x = torch.ones(2)
    x[:1].zero_()
    assert operators.writes_to(x) == 1


def test_what_an_operator_writes_to():
    x, mean, variance = "xmv"
    assert operators.written_by(aten.add.Tensor, (x, x), {}) == []
    assert operators.written_by(aten.add.out, (x, x), {"out": mean}) == [mean]
    assert operators.written_by(aten._foreach_neg_.default, ([x, mean],), {}) == [x, mean]
    arguments = x, None, None, mean, variance, True, 0.1, 1e-5
    assert operators.written_by(aten.native_batch_norm.default, arguments, {}) == [mean, variance]


def operators_of(function, *args):
    seen = []
    with Interceptor(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs)):
        function(*args)
    return seen


def test_an_operator_in_terms_of_others():
    x = torch.ones(2, 2)
    assert aten.sigmoid.default in operators_of(operators.decomposition_of(aten.silu.default), x)
    assert aten.mm.default in operators_of(operators.decomposition_of(aten.linear.default), x, x)
    assert aten.neg.default in operators_of(operators.below_modes(torch.ops.prims.neg.default), x)
    assert operators.decomposition_of(aten.sort.default) is None
    with torch.inference_mode():
        assert aten.mm.default in operators_of(torch.matmul, x, x)


def test_assumed_values_leave_a_check():
    assert assumed(torch.arange(2)) == [0, 1]
    assert aten._is_all_true.default in operators_of(assumed, torch.arange(2))


def test_a_librarys_mode_is_noticed():
    for mode in (FlopCounterMode(display=False), Rehearsal()):
        with mode:
            assert is_watched_by_a_library()
    with torch.device("cpu"):
        assert not is_watched_by_a_library()


def test_batched_gradients_and_tangents_are_not_plain():
    x, seen = torch.ones(2, requires_grad=True), []

    def look(x):
        seen.append(transforms.are_plain([x]))
        return x

    (y := 2 * look(x)).register_hook(look)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    torch.vmap(look)(x)
    with torch.autograd.forward_ad.dual_level():
        look(x)
    assert seen == [True, False, False, False]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_dynamo_tells_whether_a_graph_may_break(fullgraph):
    def ask(x):
        return x + capture.needs_whole_graph()

    torch.compiler.reset()
    assert torch.compile(ask, backend="eager", fullgraph=fullgraph)(torch.zeros(1)) == fullgraph


def test_torchs_own_scan():
    xs = torch.tensor([1.0, 2, 4])
    last, ys = capture.higher_order_scan(lambda h, x: (h + x, h * 1), torch.zeros(()), xs, True)
    assert (last, ys.tolist()) == (7, [6, 4, 0])


def test_a_check_on_sizes():
    capture.check_symbolic(True)
    with pytest.raises(RuntimeError, match="too long"):
        capture.check_symbolic(False, lambda: "too long")


def test_transforms():
    streams, seen = torch.ones(2, 3), []

    def look(x):
        seen.extend([transforms.is_batched(x), transforms.mapped_axis(x), transforms.level_of(x)])
        assert transforms.unwrapped(x) is streams
        assert transforms.may_need_derivatives(x) and transforms.are_active()
        return x

    torch.vmap(look, 1)(streams)
    assert seen == [True, 1, 1]
    assert not transforms.may_need_derivatives(streams)
    with torch.autograd.forward_ad.dual_level():
        assert transforms.may_need_derivatives(streams)


def draw_in_many_ways():
    x = torch.ones(50)
    draws = torch.rand(3), torch.randn_like(x), torch.randint(9, (9,)), torch.randperm(9)
    with torch.inference_mode():
        draws += torch.dropout(x, 0.5, True), torch.poisson(9 * x)
    return *draws, torch.dropout(x, 0.5, True), torch.multinomial(x, 9), torch.normal(x, x)


def test_a_rehearsal_draws_its_own_numbers_and_the_same_each_time():
    before = torch.get_rng_state()
    with Rehearsal():
        first, second = draw_in_many_ways(), draw_in_many_ways()
    again, steps = watched(draw_in_many_ways)
    assert torch.equal(torch.get_rng_state(), before)
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, second))
    assert aten.rand.default in [step.op for step in steps]


def test_export_is_seen_by_its_own_thread_alone():
    answers, sizes = {}, []

    def ask(place):
        answers[place] = capture.is_compiling(), capture.is_exporting()

    class Asks(nn.Module):
        def forward(self, x):
            ask("here")
            other = threading.Thread(target=ask, args=["elsewhere"])
            other.start()
            other.join()
            sizes.extend(x.shape)
            assert not capture.is_export_at_its_root()
            assert not capture.is_fixed(x.size(0))
            assert capture.is_fixed(x.size(1))
            assert capture.is_surely_contiguous(x)
            assert not capture.is_surely_contiguous(x.t())
            assert capture.has_size_from_data(x.nonzero())
            return x + 1 if x.size(0) < 7 else x

    with capture.without_assumptions():
        torch.export.export(
            Asks(), (torch.ones(1, 3),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )
    assert answers == {"here": (True, True), "elsewhere": (False, False)}
    assert capture.example_of(sizes[0]) == 1
    assert capture.expression_of(sizes[0]).is_Symbol
    conditions = capture.conditions_on(sizes[:1])
    assert [eval(conditions, {"t0": size}) for size in (1, 6, 7)] == [True, True, False]


def test_exports_errors(capfd):
    class Branches(nn.Module):
        def forward(self, x):
            return x if x.sum().item() > 0 else -x

    with pytest.raises(RuntimeError) as on_data:
        torch.export.export(Branches(), (torch.ones(2),))
    with pytest.raises(RuntimeError) as on_sizes:
        torch.export.export(
            nn.Linear(2, 2), (torch.ones(2),), dynamic_shapes=[{0: torch.export.Dim("n")}]
        )
    errors = on_data.value, on_sizes.value
    assert [*map(capture.is_branch_on_data, errors)] == [True, False]
    assert [*map(capture.is_conflict_with_dynamic_shapes, errors)] == [False, True]


def test_inductor_names_a_compiler():
    """tests/python/packed/test_aoti.py compiles and runs packages."""
    assert "++" in inductor.compiler_names()[-1]


def test_inductors_views_rule_out_a_size_of_one_in_other_threads_only():
    from torch._inductor.ir import View
    from torch._subclasses import fake_impls

    assert "_compute_stride" in View.create.__code__.co_names
    conditions = []

    def view():
        size = ShapeEnv().create_unspecified_symint_and_symbol(
            5, ConstantSource("n"), DimDynamic.DYNAMIC
        )
        with capture.without_assumptions():
            fake_impls._compute_stride([size, 2, 3], [6, 1, 2], [size, 2, 1, 3])
        conditions.append(len(size.node.shape_env.guards))

    with inductor._views_of_any_size():
        view()
        other = threading.Thread(target=view)
        other.start()
        other.join()
    view()
    assert [count > 0 for count in conditions] == [False, True, True]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_tells_the_root_from_its_parts():
    answers = []

    class Asks(nn.Identity):
        def __prepare_scriptable__(self):
            answers.append(scripting.is_root_of_script())
            return self

    assert scripting.is_scripted(torch.jit.script(Asks()))
    torch.jit.script(nn.Sequential(Asks()))
    assert answers == [True, False]
