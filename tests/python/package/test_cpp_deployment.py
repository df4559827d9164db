"""`find_package(onnxrnn)`, and the example program that runs a saved model without Python."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxrnn
from support.forms import floats
from support.marks import needs_torchscript
from support.onnx_models import run_ort
from support.shared_data import REPOSITORY, model_feeds, shared_path, to_torch

PACKAGE = Path(onnxrnn.library_path()).parents[1]
TORCH = Path(torch.__file__).parent
TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads ldd's output")


def run(*command, stdin=""):
    environment = {k: v for k, v in os.environ.items() if k != "CMAKE_PREFIX_PATH"}
    return subprocess.run(
        list(map(str, command)),
        env=environment | {"PATH": TOOLS},
        input=stdin,
        capture_output=True,
        text=True,
    )


def succeed(*command, stdin=""):
    done = run(*command, stdin=stdin)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def configure_command(source, build, *prefixes, **variables):
    variables["CMAKE_PREFIX_PATH"] = ";".join(map(str, prefixes))
    return ["cmake", "-S", source, "-B", build, *(f"-D{k}={v}" for k, v in variables.items())]


def project(folder, body, language="NONE"):
    head = f"cmake_minimum_required(VERSION 3.24)\nproject(user LANGUAGES {language})\n"
    (folder / "CMakeLists.txt").write_text(head + body)
    return folder, folder / "build"


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    build = tmp_path_factory.mktemp("example")
    source = REPOSITORY / "examples" / "cpp"
    launcher = shutil.which("ccache") or ""
    succeed(*configure_command(source, build, PACKAGE, TORCH, CMAKE_CXX_COMPILER_LAUNCHER=launcher))
    return build


def built(examples, name):
    succeed("cmake", "--build", examples, "--target", name)
    return examples / name


@pytest.fixture(scope="module")
def run_model(examples):
    return built(examples, "run_model")


def outputs_of(run_model, module, inputs, folder):
    torch.jit.save(module, folder / "model.pt")
    torch.save(inputs, folder / "inputs.pt")
    return arrays_in(succeed(run_model, folder / "model.pt", folder / "inputs.pt"))


def arrays_in(output):
    pairs = (line.split(":") for line in output.splitlines())
    return [np.array(text.split(), np.float32).reshape(json.loads(shape)) for shape, text in pairs]


@needs_linux
@pytest.mark.slow
def test_the_example_runs_a_package(examples, compiling_once, tmp_path):
    program, package = built(examples, "run_package"), tmp_path / "vad.pt2"
    path = shared_path("models", "silero_vad.onnx")
    feeds = {"input": floats(1, 576), "state": floats(2, 1, 128)}
    module = onnxrnn.convert(path, constants={"sr": 16000})
    onnxrnn.to_aoti(module, tuple(map(to_torch, feeds.values())), package)
    lines = [f"{list(x.shape)}: {' '.join(map(str, x.flat))}\n" for x in feeds.values()]
    outputs = arrays_in(succeed(program, package, stdin="".join(lines)))
    for output, ort in zip(outputs, run_ort(path, feeds | {"sr": np.array(16000)}), strict=True):
        np.testing.assert_allclose(output, ort, rtol=0, atol=1e-4, strict=True)
    for wrong, message in [(lines[:1], "takes 2 tensors"), (["[1, 1]: 0\n", lines[1]], "576")]:
        done = run(program, package, stdin="".join(wrong))
        assert done.returncode == 1 and message in done.stderr
    names = [Path(line.split()[0]).name for line in succeed("ldd", program).splitlines()]
    assert "libonnxrnn.so" in names and not [name for name in names if "python" in name]


@needs_torchscript
def test_the_example_runs_silero_as_python_and_onnx_runtime_do(run_model, tmp_path):
    path, feeds = shared_path("models", "silero_vad.onnx"), model_feeds("silero_vad")
    inputs = tuple(map(to_torch, feeds.values()))
    module = onnxrnn.to_torchscript(onnxrnn.convert(path), inputs)
    outputs = outputs_of(run_model, module, inputs, tmp_path)
    for output, python, ort in zip(outputs, module(*inputs), run_ort(path, feeds), strict=True):
        np.testing.assert_allclose(output, python.numpy(), rtol=0, atol=1e-6, strict=True)
        np.testing.assert_allclose(output, ort, rtol=0, atol=1e-4)


@needs_torchscript
@pytest.mark.parametrize("prepare", [onnxrnn.accelerate, onnxrnn.freeze])
def test_the_example_runs_a_scripted_layer(run_model, prepare, tmp_path):
    original, x = torch.nn.LSTM(3, 5, 2, bidirectional=True), torch.randn(4, 2, 3)
    y, states = original(x)
    outputs = outputs_of(run_model, torch.jit.script(prepare(original)), (x,), tmp_path)
    for output, expected in zip(outputs, (y, *states), strict=True):
        np.testing.assert_allclose(output, expected.detach(), rtol=0, atol=1e-5)


@needs_torchscript
@needs_linux
def test_the_example_loads_the_operators_and_no_python(run_model):
    names = [Path(line.split()[0]).name for line in succeed("ldd", run_model).splitlines()]
    assert "libonnxrnn.so" in names
    assert not [name for name in names if "python" in name]


@needs_torchscript
def test_the_example_reports_a_missing_file(run_model, tmp_path):
    done = run(run_model, tmp_path / "absent.pt", tmp_path / "inputs.pt")
    assert done.returncode == 1
    assert "absent.pt" in done.stderr


@needs_linux
def test_a_moved_package_links_beside_torch_s_own_package(tmp_path):
    site = tmp_path / "site packages"
    shutil.copytree(PACKAGE / "lib", site / "onnxrnn" / "lib")
    (site / "torch").symlink_to(TORCH)
    # The real one demands the CUDA toolkit. This has its variables and its linker flags.
    (tmp_path / "TorchConfig.cmake").write_text(
        f'set(TORCH_INSTALL_PREFIX "{TORCH}")\n'
        f'set(TORCH_LIBRARIES "-Wl,--no-as-needed,{TORCH}/lib/libtorch_cpu.so -Wl,--as-needed")\n'
    )
    (tmp_path / "main.cpp").write_text("int main() {}\n")
    folders = project(
        tmp_path,
        f"find_package(onnxrnn {onnxrnn.__version__} REQUIRED)\n"
        "find_package(Torch REQUIRED)\n"
        "find_package(onnxrnn REQUIRED)\n"
        "add_executable(main main.cpp)\n"
        "target_link_libraries(main ${TORCH_LIBRARIES} onnxrnn::onnxrnn)\n",
        "CXX",
    )
    flags = {"Torch_DIR": tmp_path, "CMAKE_EXE_LINKER_FLAGS": "-Wl,--as-needed"}
    succeed(*configure_command(*folders, site / "onnxrnn", **flags))
    succeed("cmake", "--build", folders[1])
    succeed(folders[1] / "main")
    assert str(site / "onnxrnn" / "lib") in succeed("ldd", folders[1] / "main")


@pytest.mark.parametrize(
    ("prefixes", "variables"),
    [
        ([torch.utils.cmake_prefix_path], {}),
        ([TORCH.parent], {}),
        ([], {"ONNXRNN_TORCH_ROOT": TORCH}),
        ([], {"TORCH_INSTALL_PREFIX": TORCH}),
    ],
    ids=["cmake_prefix_path", "site-packages", "ONNXRNN_TORCH_ROOT", "find_package(Torch)"],
)
def test_each_way_to_name_torch(prefixes, variables, tmp_path):
    folders = project(
        tmp_path,
        "find_package(onnxrnn REQUIRED)\n"
        "get_target_property(libraries onnxrnn::torch INTERFACE_LINK_LIBRARIES)\n"
        'message(STATUS "${libraries}")\n',
    )
    assert "libtorch_cpu" in succeed(*configure_command(*folders, PACKAGE, *prefixes, **variables))


@pytest.mark.parametrize(("minor", "complaint"), [(None, "found none in"), (3, "got 2.3 in")])
def test_a_missing_or_different_torch_is_refused(minor, complaint, tmp_path):
    if minor:
        header = tmp_path / "include/torch/csrc/api/include/torch/version.h"
        header.parent.mkdir(parents=True)
        header.write_text(f"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n")
    folders = project(tmp_path, "find_package(onnxrnn REQUIRED)\n")
    done = run(*configure_command(*folders, PACKAGE, ONNXRNN_TORCH_ROOT=tmp_path))
    message = " ".join(done.stderr.split())
    assert done.returncode != 0
    assert f"needs torch {TORCH_MINOR}" in message
    assert complaint in message


def test_the_installed_files_hold_no_path_of_this_machine():
    files = list((PACKAGE / "lib" / "cmake" / "onnxrnn").iterdir())
    assert len(files) == 3
    for file in files:
        assert str(REPOSITORY) not in file.read_text()
        assert str(TORCH) not in file.read_text()
