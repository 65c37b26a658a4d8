"""How encoded rows are run: by the model itself, by a program of it, or by its graph."""

import logging
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from serrate.data.arrays import Arrays
from serrate.data.features.vocabulary import MISSING, UNKNOWN
from serrate.embedding.table import Table
from serrate.export.formats import FORMATS
from serrate.kernels import raise_faults
from serrate.kernels.devices import device_named
from serrate.objectives.routes import CHUNK_ROWS, Runner
from serrate.objectives.unknown import Tally
from serrate.serving import pinning
from serrate.serving.signature import Signature, random_rows
from serrate.serving.stored import StoredModel
from serrate.sparse import Batch
from serrate.storage import damaged

if TYPE_CHECKING:
    from serrate.embedding.dynamic.id_map import IdMap
    from serrate.serving.program import Program

FEW_ROWS = 48  # Up to here, a call's time is mostly Python's and torch's, and not arithmetic.
_TOLERANCE = 5e-5  # of the largest output

Encoded = Arrays | Batch
Outputs = tuple[Tensor, ...]

_log = logging.getLogger(__name__)


class Scorer:
    """The `Runner` that objectives are handed: one version of a model, on Serrate's own kernels."""

    format = "safetensors"

    def __init__(self, stored: StoredModel, trust_code: bool, device: str = "cpu") -> None:
        self.device = device_named(device)
        self.stored, self.trust_code, self.stored_encoder = stored, trust_code, stored.encoder
        self.spec, self.encoder, self.fingerprint = stored.spec, stored.encoder, stored.fingerprint
        self.folder = stored.files.folder if stored.files else None
        self.ranker: Runner | None = None
        bounds = accumulate(self.spec.outputs.values(), initial=0)
        self._columns = [slice(*pair) for pair in pairwise(bounds)]

    @cached_property
    def module(self) -> nn.Module:
        self.stored.check()
        module = self.stored.build(self.trust_code)
        return module if self.device.type == "cpu" else module.to(self.device)

    @cached_property
    def program(self) -> "Program | None":
        """For a built-in model that can be traced, if it then gives the model's own outputs."""
        from serrate.serving.program import Program

        spec, encoder = self.spec, self.stored_encoder
        if spec.runs_user_code or not spec.traceable or self.device.type != "cpu":
            return None
        known = {encoder.keys[at]: ids.ids_and_rows()[0] for at, ids in self._id_maps.items()}
        rows = random_rows(encoder, 8, {key: ids for key, ids in known.items() if len(ids)})
        rows = rows if encoder.weighted else rows._replace(weights=None)
        try:
            program = Program(self.module, spec, encoder.keys)
            found, expected = program.run(rows), torch.cat(self._run(rows), 1).numpy()
        except Exception:  # Whatever stopped the trace, the model itself scores.
            _log.debug("The model has no program", exc_info=True)
            return None
        slack = _TOLERANCE * abs(expected).max(0, initial=1)
        return program if found is not None and (abs(found - expected) <= slack).all() else None

    def outputs(self, rows: Encoded) -> Outputs:
        self.stored.check()  # Before, lest a shortened file be read; after, lest versions be mixed.
        outputs = self._in_chunks(rows)
        self.stored.check()
        return outputs

    def answers(self, rows: Encoded) -> list[NDArray[np.float32]]:
        count = len(rows.dense if isinstance(rows, Arrays) else rows.dense_features)
        few = 0 < count <= FEW_ROWS and not (rows.fields or _shares(rows))
        program = self.program if few else None
        if program and count <= program.most_rows:
            self.stored.check()
            found = program.run(self._as_arrays(rows))
            self.stored.check()
            if found is not None:
                return [np.ascontiguousarray(found[:, columns]) for columns in self._columns]
        return [output.numpy() for output in self.outputs(rows)]

    def shared(self, tensor: Tensor) -> Tensor:
        return cast(Tensor, pinning.shared(tensor)) if tensor.is_cpu else tensor

    def unknown(self, rows: Encoded) -> Tally:
        arrays = self._as_arrays(rows)
        if not len(arrays.dense):
            return []
        unknown, counts = (part.tolist() for part in arrays.occurrences(UNKNOWN))
        for key, id_map in self._id_maps.items():  # The encoder only hashes these.
            ids = arrays.values[sum(counts[:key]) :][: counts[key]]
            unknown[key] = int((id_map.find(torch.from_numpy(ids[ids != MISSING])) < 0).sum())
        return list(zip(self.encoder.keys, unknown, counts, strict=True))

    @cached_property
    def _id_maps(self) -> dict[int, "IdMap"]:
        """Of the features with dynamic ids, by their places among the keys."""
        if not any(table.dynamic for table in self.spec.tables):
            return {}
        if self.spec.runs_user_code and not self.trust_code:  # Only its graph knows.
            return {}
        tables = (table for table in self.module.modules() if isinstance(table, Table))
        maps = {name: table.id_map for table in tables for name in table.config.feature_names}
        return {at: found for at, key in enumerate(self.encoder.keys) if (found := maps.get(key))}

    def _in_chunks(self, rows: Encoded) -> Outputs:
        count = len(rows.dense) if isinstance(rows, Arrays) else len(rows)
        if not count:
            return tuple(torch.zeros(0, width) for width in self.spec.outputs.values())
        if count <= CHUNK_ROWS:
            return self._run(rows)
        batch, starts = self._as_batch(rows), range(0, count, CHUNK_ROWS)
        chunks = (batch.select_rows(slice(start, start + CHUNK_ROWS)) for start in starts)
        return tuple(map(torch.cat, zip(*map(self._run, chunks), strict=True)))

    @torch.no_grad()
    def _run(self, rows: Encoded) -> Outputs:
        batch, on_host = self._as_batch(rows), self.device.type == "cpu"
        batch = batch if on_host else batch.to(self.device)
        features = batch.sparse_features
        # A user's class may read the features itself, and was trained on one bag a row.
        features = features.expanded() if self.spec.runs_user_code else features
        found = self.spec.infer(self.module, batch.dense_features, features, **(batch.fields or {}))
        if not on_host:
            found = tuple(output.cpu() for output in found)
            raise_faults()
        return found

    def _as_batch(self, rows: Encoded) -> Batch:
        return rows.to_batch(self.encoder.keys) if isinstance(rows, Arrays) else rows

    def _as_arrays(self, rows: Encoded) -> Arrays:
        """With one bag a row."""
        if isinstance(rows, Arrays):
            return rows
        features = rows.sparse_features.expanded().select_keys(self.encoder.keys)
        weights = features.weights_or_none()
        parts = rows.dense_features, features.values().long(), features.lengths().long()
        dense, values, lengths = (part.numpy() for part in parts)
        return Arrays(dense, values, lengths, None if weights is None else weights.numpy())


class GraphScorer(Scorer):
    program = None

    def __init__(self, stored: StoredModel, trust_code: bool) -> None:
        super().__init__(stored, trust_code)
        assert stored.graph is not None
        self.format, folder = stored.graph
        self._signature = Signature.of(stored.encoder)
        path = folder / FORMATS[self.format].file
        try:
            self._graph = FORMATS[self.format].files().load(path)
        except Exception as error:  # Each runtime has errors of its own.
            path = stored.files.source / path.name if stored.files else path
            raise damaged(path, f"or is for another machine or release: {error}") from error

    def _run(self, rows: Encoded) -> Outputs:
        # A graph takes one bag a row, and would look a shared one up for each.
        if _shares(rows) and not self.spec.runs_user_code:
            return super()._run(rows)
        inputs = self._signature.inputs(self._as_arrays(rows))
        return tuple(self._graph(list(map(torch.from_numpy, inputs))))


def _shares(rows: Encoded) -> bool:
    return isinstance(rows, Batch) and rows.sparse_features.inverse_indices_or_none() is not None


def scorer_for(stored: StoredModel, trust_code: bool, device: str = "cpu") -> Scorer:
    """The graph, if there is one that can and may be run here. The weights give the same scores."""
    format = device_named(device).type == "cpu" and stored.graph and FORMATS.get(stored.graph[0])
    if (
        format
        and stored.spec.traceable
        and format.can_load
        and (trust_code or not format.runs_code)
    ):
        return GraphScorer(stored, trust_code)
    scorer = Scorer(stored, trust_code, device)
    _ = scorer.module  # Weights that do not fit should fail now, and not in a request.
    return scorer
