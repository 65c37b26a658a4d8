"""Search in a large catalogue: faiss names some candidates, which are then scored exactly.

The index keeps 4 bits for each value of a key, in cells around centroids. Unlike a graph, it is
built in seconds, and finds its way among keys that form no clusters.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from serrate.checkpoint.files import read_tensors, write_tensors
from serrate.data.values.keys import Longs
from serrate.ops.search import TopK, top_k
from serrate.storage import damaged, read_record, write_record

LARGE = 1 << 24  # values in all the keys, from which exact search takes some milliseconds
K, RECALL = 10, 0.98  # what the search is tuned for
EXTRA = "search is exact, and slower, without an extra: pip install 'serrate[index]'."

_RECORD, _CODES, _VERSION = "index.json", "index.safetensors", 1
_SAMPLE = 48  # keys for each centroid, to place it by
_DEPTHS = 20, 40, 80, 160  # candidates for each item that is wanted
_DEEPEST = 8000  # candidates: exact search is about as quick


@dataclass(frozen=True, eq=False)
class Approximate:
    index: Any
    probes: int  # cells to look in
    depth: int
    fresh: Longs = field(default_factory=lambda: np.empty(0, np.int64))
    """Items that it lacks, or whose keys have changed. They are always candidates."""

    @classmethod
    def build(cls, keys: Tensor, recall_of: Callable[[Self], float]) -> Self | None:
        """With the least effort that reaches `RECALL`, if any does."""
        import faiss

        cells, width = math.isqrt(len(keys)) // 2, keys.shape[1]
        index: Any = faiss.index_factory(
            width, f"IVF{cells},PQ{width}x4fsr", faiss.METRIC_INNER_PRODUCT
        )
        index.cp.niter, index.pq.cp.niter = 5, 8
        sample = np.random.default_rng(0).permutation(len(keys))[: max(_SAMPLE * cells, 1024)]
        # The centroids have length 1. Keys of another scale would drown in their residuals.
        scale = float(keys[sample].norm(dim=1).mean()) or 1.0
        index.train(keys.numpy()[sample] / scale)
        for part in keys.split(1 << 16):
            index.add(part.numpy() / scale)
        tries = (cls(index, *effort) for effort in _efforts(cells))
        return next((each for each in tries if recall_of(each) >= RECALL), None)

    def save(self, folder: Path, model: str, recall: float) -> None:
        import faiss

        write_tensors(folder / _CODES, {"faiss": faiss.serialize_index(self.index)})
        fields = {"model": model, "probes": self.probes, "depth": self.depth}
        write_record(folder / _RECORD, "index", _VERSION, fields | {f"recall@{K}": recall})

    @classmethod
    def load(cls, folder: Path | None, model: str) -> Self | None:
        """None if the folder has none for the model of that fingerprint, as after a delta."""
        if not (folder and (folder / _RECORD).exists()):
            return None
        if (record := read_record(folder / _RECORD, "index", _VERSION))["model"] != model:
            return None
        if not find_spec("faiss"):
            logging.getLogger("serrate").warning("This export has an index, but %s", EXTRA)
            return None
        import faiss

        try:
            index = faiss.deserialize_index(read_tensors(folder / _CODES)["faiss"].numpy())
        except RuntimeError as error:
            raise damaged(folder / _CODES, f"or is for a later faiss: {error}") from error
        return cls(index, record["probes"], record["depth"])

    def updated(self, old: Tensor, new: Tensor) -> Self | None:
        """For `new` keys in place of those that it was built from; None if too many differ."""
        changed = np.flatnonzero((old != new[: len(old)]).any(1).numpy())
        fresh = np.append(changed, np.arange(len(old), len(new)))
        return replace(self, fresh=fresh) if len(fresh) <= _DEEPEST else None

    def search(
        self, query: Tensor, keys: Tensor, k: int, seen: Longs, allowed: Tensor | None
    ) -> TopK | None:
        """For a query `[1, D]`. None if the filters leave too little for the list to be trusted."""
        import faiss

        share = 1.0 if allowed is None else np.count_nonzero(allowed.numpy()) / len(allowed)
        enough = self.depth * K + self.depth * max(k - K, 0) // 4
        if enough > share * (_DEEPEST - len(seen)):
            return None
        probes = min(math.ceil(self.probes * max(k / K, 1) / share), self.index.nlist)
        settings = faiss.SearchParametersIVF()
        settings.nprobe = probes
        (ids,) = self.index.search(query.numpy(), int(enough / share) + len(seen), params=settings)[
            1
        ]

        def listable(ids: Longs) -> Longs:
            ids = ids[~np.isin(ids, seen, assume_unique=True, kind="sort")]
            return ids if allowed is None else ids[allowed.numpy()[ids]]

        if len(ids := listable(ids[ids >= 0])) < enough // 2:
            return None
        candidates = torch.from_numpy(np.union1d(ids, listable(self.fresh)))
        scores, places = top_k(query, keys.index_select(0, candidates), k)
        return TopK(scores, candidates[places])


def _efforts(cells: int) -> Iterator[tuple[int, int]]:
    yield from ((max(cells >> halvings, 1), _DEPTHS[0]) for halvings in range(5, 0, -1))
    yield from ((cells, depth) for depth in _DEPTHS)
