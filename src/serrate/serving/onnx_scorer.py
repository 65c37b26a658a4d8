"""A ranker's ONNX export on its own, which scores a file sooner than torch could be imported."""

from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from serrate.cores import usable_cores
from serrate.data.arrays import Arrays
from serrate.serving.folder import ModelFolder
from serrate.serving.signature import Signature
from serrate.storage import damaged

_GRAPH = "model.onnx"


class OnnxScorer:
    @staticmethod
    def suits(folder: ModelFolder) -> bool:
        """Only a ranker's description names no objective."""
        ranker = folder.graph == "onnx" and "objective" not in folder.manifest["model"]
        return ranker and find_spec("onnxruntime") is not None

    def __init__(self, folder: ModelFolder, verify: bool) -> None:
        from serrate.export.onnx_session import open_session

        self._files, self.encoder = folder.pin(verify, copy=verify)
        self._signature = Signature.of(self.encoder)
        try:
            self._session = open_session(self._files.folder / _GRAPH, usable_cores())
        except Exception as error:
            cause = f"or is for another machine or release: {error}"
            raise damaged(folder.source / _GRAPH, cause) from error

    def scores(self, rows: Arrays) -> NDArray[np.float32]:
        if not len(rows.dense):
            return np.empty(0, np.float32)
        self._files.check()
        scores = self._session(self._signature.inputs(rows))[0]
        self._files.check()
        return scores
