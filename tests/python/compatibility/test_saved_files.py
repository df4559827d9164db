"""Files that earlier versions wrote still load, and give the outputs that they gave then."""

import re
import zipfile

import pytest
import torch

import onnxrnn
from compatibility import promises
from compatibility.saved_modules import CASES, SAVED
from support.comparison import assert_same
from support.marks import needs_torchscript


def for_each(pattern):
    paths = sorted(SAVED.glob(f"*/*/{pattern}"))
    assert paths, f"no saved file matches {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(SAVED)))


def assert_gives_the_saved_outputs(module, path):
    with torch.no_grad():
        for inputs, outputs in torch.load(path.with_name("calls.pth")):
            assert_same(module(*inputs), outputs)


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(map(archive.read, archive.namelist()))


@needs_torchscript
@for_each("script.pt")
def test_torchscript(path):
    assert_gives_the_saved_outputs(torch.jit.load(path), path)


@for_each("program.pt2")
def test_exported_program(path):
    writer = re.search(rb'"torch_version": "(\d+\.\d+)', contents(path))[1].decode()
    if torch.__version__ < writer:
        pytest.skip(f"torch {writer} wrote it, and an older one need not read it")
    assert_gives_the_saved_outputs(torch.export.load(path).module(), path)


@for_each("package.pt2")
def test_aotinductor_package(path):
    try:
        package = onnxrnn.load(path)
    except RuntimeError as error:
        if "was compiled for" not in str(error):
            raise
        pytest.skip(str(error))
    assert_gives_the_saved_outputs(package, path)


@for_each("state_dict.pth")
def test_state_dict(path):
    torch.manual_seed(1)  # other weights than the saved ones
    module = CASES[path.parent.name]().eval()
    module.load_state_dict(torch.load(path))
    assert_gives_the_saved_outputs(module, path)


@for_each("pickled_module.pth")
def test_pickled_module(path):
    assert_gives_the_saved_outputs(torch.load(path, weights_only=False), path)


@for_each("pickled_children.pth")
def test_pickled_layers(path):
    torch.manual_seed(1)
    module = CASES[path.parent.name]()
    for name, layer in torch.load(path, weights_only=False).items():
        setattr(module, name, layer)
    assert_gives_the_saved_outputs(module, path)


def test_pickled_hooks_still_run():
    path = SAVED / "0.3.0" / "named_functions" / "pickled_children.pth"
    assert all(x in contents(path) for x in (b"divide_integers", b"load_tied", b"pack_as_saved"))
    frozen = torch.load(path, weights_only=False)["frozen"]
    layers = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    layers[1].weight = layers[0].weight
    frozen.load_state_dict({key: x for key, x in layers.state_dict().items() if key != "1.weight"})
    assert_same(frozen(x := torch.randn(2, 3)), layers(x))


@pytest.mark.parametrize("name", ["script.pt", "program.pt2"])
def test_every_recorded_public_operator_is_in_a_file(name):
    saved = b"".join(map(contents, SAVED.glob(f"*/*/{name}"))).decode("latin-1")
    public = re.findall(r"^onnxrnn::([a-z]\w*)", "\n".join(promises.recorded("schemas")), re.M)
    assert public
    assert set(public) <= set(re.findall(r"ops\.onnxrnn\.(\w+)", saved))


def test_no_file_holds_the_path_of_a_source():
    for path in SAVED.glob("*/*/*"):
        assert re.findall(rb"[\w./-]*/[\w-]+\.py\b", contents(path)) == [], path
