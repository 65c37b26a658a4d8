"""An ONNX graph as a function of NumPy arrays, which needs no torch."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray


def open_session(
    path: Path, threads: int
) -> Callable[[Sequence[NDArray[Any]]], list[NDArray[Any]]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = False  # It would keep a plan for every shape that it has seen.
    options.log_severity_level = 4  # Errors are raised anyway.
    # Threads that spin between runs take the cores from whatever encodes the next request.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
