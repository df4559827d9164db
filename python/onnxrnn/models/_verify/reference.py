"""The model in ONNX Runtime, in a process of its own."""

import importlib.util
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from onnx import ModelProto

from ..._process import signals
from .._read.loading import Model, load_model
from .._read.quantised import as_standard_nodes, in_float
from .._read.signature import Signature
from .._read.tensors import to_numpy
from . import worker
from .samples import Inputs
from .ties import with_tipped_ties
from .traits import Traits
from .unsigned import with_unsigned_weights


class Reference:
    """Maps inputs to outputs by name, with the constants filled in."""

    def __init__(
        self,
        model: Model,
        signature: Signature,
        traits: Traits,
        threads: int = 0,
        as_shipped: bool = False,
    ) -> None:
        if importlib.util.find_spec("onnxruntime") is None:
            raise ImportError('ONNX Runtime is not installed: pip install "onnxrnn[verify]"')
        self._model, self._signature = model, signature
        if traits.is_dynamically_quantised and not as_shipped:
            model = with_unsigned_weights(load_model(model))
        source = model.SerializeToString() if isinstance(model, ModelProto) else os.fspath(model)
        # The optimiser crashes on float16 models. But only it can keep int8 sums from saturating.
        level = (
            "ORT_ENABLE_EXTENDED"
            if traits.has_int8_products and not traits.is_dynamically_quantised
            else "ORT_DISABLE_ALL"
        )
        self.traits = traits
        self._settings = source, threads, None if as_shipped else level
        self._constants = signature.constants
        self._tipped: dict[float, Reference] = {}
        self._start()

    def __call__(self, inputs: Inputs) -> dict[str, Any]:
        if not self._stop.alive:
            self._start()
        return dict(zip(self._names, self._ask("run", self._feeds(inputs)), strict=True))

    def in_float(self, inputs: Inputs) -> dict[str, Any] | None:
        """The outputs of a quantised model's float form; None for any other model."""
        return self._float_form(inputs) if self._float_form else None

    @cached_property
    def _float_form(self) -> "Reference | None":
        if not (self.traits.is_dynamically_quantised and self.traits.has_int8_products):
            return None
        model = load_model(self._model)
        unquantised = in_float(model, as_standard_nodes)
        if unquantised == model:
            return None
        return Reference(unquantised, self._signature, self.traits)

    def tipped(self, inputs: Inputs, share: float) -> dict[str, Any]:
        """The outputs if each value grows by `share` just before QuantizeLinear rounds it."""
        if share not in self._tipped:
            model = with_tipped_ties(load_model(self._model), share)
            self._tipped[share] = Reference(model, self._signature, self.traits)
        return self._tipped[share](inputs)

    def in_this_process(self, inputs: Inputs) -> Callable[[], object]:
        """A call to time, once it has been seen not to crash."""
        self(inputs)
        self._stop()
        return partial(worker.open_session(*self._settings).run, None, self._feeds(inputs))

    def _feeds(self, inputs: Inputs) -> dict[str, Any]:
        return {name: to_numpy(value) for name, value in (self._constants | inputs).items()}

    def _start(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
        signals.cleanups.add(self._process.kill)
        self._stop = weakref.finalize(self, _end, self._process)
        self._names = self._ask("load", self._settings)

    def _ask(self, verb: str, request: Any) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            result, problem = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            problem = f"it crashed, with status {self._process.wait()}"
            self._stop()
        if problem is not None:
            raise ValueError(f"ONNX Runtime cannot {verb} the model: {problem}")
        return result


def _end(process: Any) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # closes the pipes, and waits
        signals.cleanups.discard(process.kill)
