"""What a stored model answers, apart from how the question reaches it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.errors import SerrateError
from serrate.models.base import Spec
from serrate.objectives.unknown import Tally
from serrate.sparse import Batch

CHUNK_ROWS = 8192  # run at a time, so that activations stay small whatever the input's size

Record = Mapping[str, Any]
Schema = dict[str, Any]  # a JSON Schema


class Runner(Protocol):
    """One version of a stored model, ready to run. It never changes, so threads may share it."""

    spec: Spec
    encoder: Encoder
    stored_encoder: Encoder  # without the side tables and histories that were given at scoring
    fingerprint: str
    device: torch.device  # of its `module`; `outputs` are always in host memory
    folder: Path | None  # with any further files that the objective exported
    ranker: "Runner | None"  # a second stage, which rescores what this one retrieves

    @property
    def module(self) -> nn.Module:
        """The model itself, for what its outputs cannot tell, such as a search among its rows."""

    def outputs(self, rows: Arrays | Batch) -> tuple[Tensor, ...]:
        """The `spec.outputs` of encoded rows: from the export's graph, where it has one."""

    def answers(self, rows: Arrays | Batch) -> list[NDArray[np.float32]]:
        """The same to rounding, for a request: a few rows take a way that is slower to start."""

    def shared(self, tensor: Tensor) -> Tensor:
        """A large tensor derived from the model, in memory that a server's workers share."""

    def unknown(self, rows: Arrays | Batch) -> Tally:
        """For each sparse feature, how many of these rows' values have no row in its table."""


class Refusal(SerrateError):
    """A request that gets no answer, with its HTTP status and further fields for the reply."""

    def __init__(self, status: int, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.body = status, {"error": message, **details}


class Route(ABC):
    """`POST /<name>`: a request is parsed into rows, each row is answered, and a reply is made.

    The rows of requests that wait together are answered in one call, unless they share fields.
    """

    name: ClassVar[str]

    @abstractmethod
    def parse(self, request: Any, max_rows: int) -> tuple[Sequence[Record], Record | None]:
        """The rows in a request's JSON, and any fields that they share. May raise `Refusal`."""

    @abstractmethod
    def answer(self, model: Runner, rows: Any, shared: Record | None) -> Any:
        """A list or an array with a result for each row. May raise `Refusal`."""

    @abstractmethod
    def reply(self, results: Any) -> dict[str, Any]:
        """The JSON for the results of one request's rows. May raise `Refusal`."""

    @abstractmethod
    def schemas(self, encoder: Encoder, max_rows: int) -> tuple[Schema, dict[str, Schema]]:
        """For OpenAPI: the request, and the fields of the reply."""

    def warm_up(self, model: Runner) -> None:
        """Kernels and indexes load on first use, which no request should have to wait for."""
        model.outputs(model.encoder.encode_arrays([dict.fromkeys(model.encoder.inputs)]))
