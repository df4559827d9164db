"""ONNX Runtime, which some valid models and inputs crash. Run as a script, it serves one session.

It reads pickles from standard input: `open_session`'s arguments, then feeds. It answers each with
(result, None) or (None, message).
"""

import os
import pickle
import sys
from typing import Any


def open_session(source: str | bytes, threads: int, level: str | None) -> Any:
    """Without a level of optimisation it has the defaults, which are the fastest but not exact."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if level is not None:
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums saturate
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the library prints must stay out of the answers
    session = None
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined, union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            if session is None:
                session = open_session(*request)
                answer: Any = [output.name for output in session.get_outputs()], None
            else:
                answer = session.run(None, request), None
        except Exception as error:
            answer = None, str(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
