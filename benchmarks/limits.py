"""Measures this machine's FMA peak and cache bandwidth, and the least time that they allow a row."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import onnxrnn
from rows import GATES, Row
from timing import race

_HERE = Path(__file__).resolve().parent
_FLAGS = {
    "baseline": ["-DONNXRNN_VECTOR_BYTES=16"],
    "avx2": ["-DONNXRNN_VECTOR_BYTES=32", "-mavx2", "-mfma"],
    "avx512": ["-DONNXRNN_VECTOR_BYTES=64", "-mavx512f", "-mfma"],
}


def _compile_probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "limits.so"
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", "-DONNXRNN_ISA=probe"]
        flags += _FLAGS[onnxrnn.build_info()["instruction_set"]]
        sources = [f"-I{_HERE.parent / 'csrc'}", str(_HERE / "limits.cpp")]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library], check=True)
        probes = ctypes.CDLL(str(library))
    probes.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_float]
    probes.read_floats.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return probes


class Limits:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._probes = _compile_probes()
        count = 10**9
        seconds = self._on_every_thread(lambda _: self._probes.multiply_add(count, 0.5), rounds=15)
        self.multiply_adds_per_second = threads * count / seconds

    def _on_every_thread(self, work: Callable[[int], object], rounds: int) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            return race({"": lambda: list(pool.map(work, range(self._threads)))}, rounds)[""]

    def bytes_per_second(self, size: int) -> float:
        """For reading `size` bytes over and over, shared among the threads."""
        data = torch.ones(self._threads, max(size // 4 // self._threads, 4096))
        passes = max(2, 10**9 // data.nbytes)
        seconds = self._on_every_thread(
            lambda i: self._probes.read_floats(data[i].data_ptr(), data.shape[1], passes), rounds=3
        )
        return data.nbytes * passes / seconds

    def compute_seconds(self, row: Row) -> float:
        weights = row.directions * GATES[row.kind] * row.H * (row.I + row.H)
        return weights * row.real_steps / self.multiply_adds_per_second

    def least_seconds(self, row: Row) -> float:
        """Each product is bound by its multiply-adds or by reading its weights: W once, R each step."""
        W, R = (GATES[row.kind] * row.H * depth for depth in (row.I, row.H))
        bandwidth = self.bytes_per_second(4 * (R if row.T > 1 else W + R))
        return row.directions * sum(
            max(size * row.real_steps / self.multiply_adds_per_second, 4 * size * reads / bandwidth)
            for size, reads in ((W, 1), (R, row.T))
        )
