"""The package keeps the shape that docs/architecture.md describes."""

from collections import Counter

import pytest

from compatibility.saved_modules import SAVED
from support.processes import run_python
from support.shared_data import REPOSITORY

_LINT_IMPORTS = """
import sys
from importlinter.cli import lint_imports
sys.exit(lint_imports(no_cache=True))
"""

_LOAD = """
import sys, torch
torch.load(sys.argv[1], weights_only=False)
ours = [n for n in sys.modules if n.startswith("onnxrnn.models.") and "._runtime" not in n]
print(*ours, *(name for name in ("onnx", "onnx2fx") if name in sys.modules))
"""


def test_imports_run_one_way_and_make_no_circle():
    """The contracts are in pyproject.toml."""
    assert "3 kept, 0 broken" in run_python("-c", _LINT_IMPORTS)


@pytest.mark.parametrize(
    ("case", "needed"), [("control_flow", []), ("imported_node", ["onnx", "onnx2fx"])]
)
@pytest.mark.slow
def test_loading_a_saved_module_imports_only_what_it_holds(case, needed):
    assert run_python("-c", _LOAD, SAVED / "0.1.0" / case / "pickled_module.pth").split() == needed


def test_no_folder_is_crowded():
    sources = [
        path
        for root in ("csrc", "python", "tests")
        for path in (REPOSITORY / root).rglob("*.*")
        if path.suffix in (".py", ".cpp") and path.name != "__init__.py"
    ]
    folder, count = Counter(path.parent for path in sources).most_common(1)[0]
    assert count <= 16, folder
