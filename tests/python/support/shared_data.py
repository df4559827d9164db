"""Finds the test data that lies beside the checkout, in ../shared."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

REPOSITORY = Path(__file__).resolve().parents[3]
SHARED = REPOSITORY.parent / "shared"


def shared_path(*parts):
    """The path of a shared file or folder. If it is missing, the test skips; in CI it fails."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the shared test data is missing: {path}")
    return path


def _names(pattern, name_of):
    # With no data, one placeholder makes the test run, so that `shared_path` can skip or fail it.
    return sorted(name_of(path) for path in SHARED.glob(pattern)) or ["missing"]


def case_names():
    return _names("cases/*/model.onnx", lambda path: path.parent.name)


def model_names():
    return _names("models/*.onnx", lambda path: path.stem)


def to_torch(array):
    """A tensor with a copy of an array's values, bfloat16 included."""
    array = np.asarray(array)
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def load_case(name):
    """A case's model, its input arrays and its expected output arrays."""
    folder = shared_path("cases", name)

    def arrays(prefix):
        paths = sorted(folder.glob(f"test_data_set_0/{prefix}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    return onnx.load(folder / "model.onnx"), arrays("input"), arrays("output")


def zoo_entries():
    return json.loads(shared_path("zoo", "inputs.json").read_text())


def zoo_entry(name):
    """A zoo model's path, and a list of seeded inputs by name for each size that it is run at."""
    entry = zoo_entries()[name]
    rng = np.random.default_rng(0)

    def make(shape, dtype, fill):
        if str(fill).startswith("normal*"):
            return (float(fill[7:]) * rng.standard_normal(shape)).astype(dtype)
        if str(fill).startswith("int:"):
            return rng.integers(*map(int, fill.split(":")[1:]), shape).astype(dtype)
        return np.full(shape, 0 if fill == "zeros" else fill, dtype)

    runs = [{key: make(**how) for key, how in run.items()} for run in entry["runs"]]
    return shared_path("models" if name in model_names() else "zoo", f"{name}.onnx"), runs


def model_feeds(name, seed=0):
    """Random inputs for a shared model, by name, in the graph's order."""
    graph = onnx.load(shared_path("models", f"{name}.onnx")).graph
    free_shapes = {
        "silero_vad": {"input": (2, 576), "state": (2, 2, 128)},
        "ppocr_en_rec": {"x": (2, 3, 32, 100)},
        "plc_nsnetv2": {"input": (6, 1, 805), "h01": (1, 1, 134), "h02": (1, 1, 100)},
    }.get(name, {})
    free_steps = 6
    stored = {initializer.name for initializer in graph.initializer}
    rng = np.random.default_rng(seed)
    feeds = {}
    for value in graph.input:
        if value.name == "sr":
            feeds[value.name] = np.array(16000)
        elif value.name not in stored:
            declared = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            shape = free_shapes.get(value.name, [n if n > 0 else free_steps for n in declared])
            feeds[value.name] = rng.uniform(0, 0.5, shape).astype(np.float32)
    return feeds
