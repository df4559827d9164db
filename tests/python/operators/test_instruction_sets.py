"""Repeats a seeded third of the numerical tests on each instruction set below this run's.

The C++ tests run every kernel on every set.
"""

import pytest
import torch

import onnxrnn
from support.processes import run_python

# Every file whose results depend on the kernels.
NUMERICAL_TEST_FILES = [
    "nd4j/test_family_values.py",
    "nn/test_nn_values.py",
    "operators/test_activations.py",
    "operators/test_numpy_parity.py",
    "operators/test_onnx_parity.py",
    "operators/test_semantics.py",
    "operators/test_tensors.py",
    "operators/test_tiny_layers.py",
    "operators/training/test_fused_backward.py",
    "packed/test_prepack.py::test_any_call_gives_the_result_of_its_rounded_weights",
]

# Each instruction set, from the oldest, with the ATEN_CPU_CAPABILITY that selects it.
CAPABILITIES = {"baseline": "default", "avx2": "avx2", "avx512": "avx512"}

RERUN = """
import random, sys, onnxrnn, pytest
assert onnxrnn.build_info()["instruction_set"] == sys.argv[1], onnxrnn.build_info()
class Sampling:
    def pytest_collection_modifyitems(self, items):
        draws = random.Random(sys.argv[1])
        items[:] = [item for item in items if draws.random() < 1 / 3]
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[2:]], [Sampling()]))
"""


def test_the_instruction_set_is_the_one_that_torch_uses():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    expected = capability if capability in CAPABILITIES else "baseline"
    assert onnxrnn.build_info()["instruction_set"] == expected


def test_torchs_variable_chooses_the_instruction_set():
    code = "import onnxrnn; print(onnxrnn.build_info()['instruction_set'])"
    assert run_python("-c", code, ATEN_CPU_CAPABILITY="default") == "baseline\n"


@pytest.mark.parametrize("name", CAPABILITIES)
@pytest.mark.slow
def test_numerical_tests_pass_on(name, request):
    in_use, order = onnxrnn.build_info()["instruction_set"], list(CAPABILITIES)
    if name == in_use:
        pytest.skip(f"this run is itself on {name}")
    if order.index(name) > order.index(in_use):
        pytest.skip(f"{name} is not available")
    files = [request.path.parents[1] / file for file in NUMERICAL_TEST_FILES]
    assert " passed" in run_python(
        "-c", RERUN, name, *files, ATEN_CPU_CAPABILITY=CAPABILITIES[name]
    )
