"""Turns a model's names, which may hold anything, into identifiers and printable text."""

import builtins
import keyword
import re

from onnx import NodeProto
from torch import fx

_LONGEST = 120

# What generated Python and TorchScript code refer to, and the attributes of their modules.
# Written out, since the names of saved weights must not vary with the version of PyTorch.
_RESERVED = frozenset(
    """
    self torch operator math typing device inf nan pytree fx_pytree NoneType Tensor CONSTANTS ops
    annotate fork uninitialized unchecked_cast attribute getattr slice int float bool list input_1
    T_destination add_module add_submodule apply bfloat16 buffers call_super_init children code
    code_with_constants compile cpu cuda define delete_all_unused_submodules delete_submodule double
    dump_patches eval extra_repr forward get_buffer get_extra_state get_parameter get_submodule
    graph graph_for half inlined_graph ipu load_state_dict meta modules mtia named_buffers
    named_children named_modules named_parameters original_name parameters print_readable recompile
    save save_to_buffer share_memory onnx_source state_dict to to_empty to_folder train training
    type xpu zero_grad
    """.split()  # noqa: SIM905
)


class Namespace:
    """Hands out distinct ASCII identifiers, each as near as it can be to the name asked for."""

    def __init__(self, *, for_arguments: bool = False) -> None:
        # FX copies an argument that hides a builtin to name_1; only input_1 is kept free for that.
        self._taken = set(dir(builtins)) - {"input"} if for_arguments else set(dir(fx.GraphModule))
        self._last_numbers: dict[str, int] = {}

    def claim(self, name: str) -> str:
        stem = re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")[:_LONGEST]
        if not stem[:1].isalpha() or stem.startswith("onnxrnn_"):
            stem = f"v_{stem}"
        identifier, number = stem, self._last_numbers.get(stem, 1)
        while identifier in self._taken or identifier in _RESERVED or keyword.iskeyword(identifier):
            number += 1
            identifier = f"{stem}_{number}"
        self._taken.add(identifier)
        self._last_numbers[stem] = number
        return identifier


def printable(text: str | bytes) -> str:
    """The text with everything that a terminal would act on written as an escape."""
    if isinstance(text, bytes):  # how protobuf returns a name that is not UTF-8
        text = text.decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe(node: NodeProto) -> str:
    """Names a node in ASCII, for messages."""
    kind = ascii(node.op_type)[1:-1]
    if node.name or not node.output:
        return f"{kind} node {node.name!a}"
    return f"{kind} node with output {next(filter(None, node.output), '')!a}"
