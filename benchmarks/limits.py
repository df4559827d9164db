"""Measures this machine's FMA peak and cache bandwidth, and the least time that they allow."""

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
from timing import Contenders

_HERE = Path(__file__).resolve().parent
_MULTIPLY_ADDS = 5 * 10**8  # for each thread
_BYTES = 10**9
_FLAGS = {
    "baseline": ["-DONNXRNN_VECTOR_BYTES=16"],
    "avx2": ["-DONNXRNN_VECTOR_BYTES=32", "-mavx2", "-mfma"],
    "avx512": ["-DONNXRNN_VECTOR_BYTES=64", "-march=native"],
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
    probes.multiply_add_bytes.argtypes = [ctypes.c_int64, ctypes.c_char_p]
    probes.read_floats.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return probes


class Limits:
    """The probes take turns with a row's contenders, as the machine's speed drifts."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._probes = _compile_probes()
        self._pool = ThreadPoolExecutor(threads)

    def _on_every_thread(self, work: Callable[[int], object]) -> Callable[[], object]:
        return lambda: list(self._pool.map(work, range(self._threads)))

    def probes(self, row: Row) -> Contenders:
        """Reading covers as many bytes as a step does, shared among the threads."""
        W, R = _weights(row)
        data = torch.ones(self._threads, max((R if row.T > 1 else W + R) // self._threads, 4096))
        passes = round(_BYTES / data[0].nbytes)
        return {
            "FMA": self._on_every_thread(lambda _: self._probes.multiply_add(_MULTIPLY_ADDS, 0.5)),
            "read": self._on_every_thread(
                lambda i: self._probes.read_floats(data[i].data_ptr(), data.shape[1], passes)
            ),
        }

    def int8_probe(self) -> Callable[[], object]:
        return self._on_every_thread(
            lambda _: self._probes.multiply_add_bytes(_MULTIPLY_ADDS // 10, b"abcdefgh")
        )

    def share_of_int8_peak(self, row: Row, seconds: float, probe_seconds: float) -> float:
        peak = self._threads * _MULTIPLY_ADDS // 10 / probe_seconds
        return sum(_weights(row)) * row.real_steps * row.directions / seconds / peak

    def rates(self, times: dict[str, float]) -> tuple[float, float]:
        """Multiply-adds and bytes for each second, from the probes' times."""
        return self._threads * _MULTIPLY_ADDS / times["FMA"], self._threads * _BYTES / times["read"]

    def shares(self, row: Row, times: dict[str, float]) -> tuple[float, float]:
        """Ours as a share of the FMA peak, and of the limit that also counts reading the weights:
        W once, and half of R at each step, as one reading can serve two steps."""
        peak, bandwidth = self.rates(times)
        W, R = _weights(row)
        compute = (W + R) * row.real_steps / peak
        least = sum(
            max(size * row.real_steps / peak, 4 * size * reads / bandwidth)
            for size, reads in ((W, 1), (R, (row.T + 1) / 2))
        )
        ours = times["onnxrnn"] / row.directions
        return compute / ours, least / ours


def _weights(row: Row) -> tuple[int, int]:
    return GATES[row.kind] * row.H * row.I, GATES[row.kind] * row.H * row.H
