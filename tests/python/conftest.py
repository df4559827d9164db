import gc
import os
from fnmatch import fnmatchcase

import pytest
from hypothesis import HealthCheck, settings

# Before torch and NumPy load: on a busy machine, their idle threads' spinning slows tests tenfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")

# The same cases on every run and machine, and no verdict that depends on the clock.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks as slow each case that a test's `quick` mark does not name."""
    for item in items:
        mark = item.get_closest_marker("quick")
        if mark and not any(fnmatchcase(item.callspec.id, pattern) for pattern in mark.args):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch and thousands of tests
    gc.set_threshold(20_000)  # the default's many small collections take a twentieth of the time


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture
def convert_with_onnx2fx():
    """`onnx2fx.convert`, with the operators registered for the length of the test."""
    import onnx2fx

    from onnxrnn.importers import onnx2fx as shim

    shim.register()
    yield onnx2fx.convert
    shim.unregister()


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def compiling_once(monkeypatch, tmp_path_factory, worker_id):
    """AOTInductor is slow, so the tests of one run share the package of one program."""
    import hashlib
    import shutil

    import filelock

    from onnxrnn.models._save import aoti

    folder, write_package = tmp_path_factory.getbasetemp(), aoti.write_package
    folder = folder if worker_id == "master" else folder.parent

    def write_once(module, program, path):
        code = program.graph_module.print_readable(print_output=False).splitlines()
        identity = hashlib.sha256(
            str([line for line in code if not line.lstrip().startswith("#")]).encode()
        )
        for tensor in program.state_dict.values():
            identity.update(tensor.detach().numpy().tobytes())
        kept = folder / f"{identity.hexdigest()}.pt2"
        with filelock.FileLock(kept.with_suffix(".lock")):
            if not kept.exists():
                write_package(module, program, kept)
        shutil.copyfile(kept, path)

    monkeypatch.setattr(aoti, "write_package", write_once)
