"""Seeded requests for tables of any shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from serrate.embedding import EmbeddingBagConfig, EmbeddingConfig
from serrate.errors import SerrateError
from serrate.sparse import KeyedJaggedTensor

PerTable = int | tuple[int, ...]

# MLPerf's DLRM-DCNv2.
MLPERF_ROWS = (
    40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10, 2209,
    11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36,
)  # fmt: skip
MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Workload:
    """Tables `t0`, `t1`, ..., each read by one feature `f0`, `f1`, ..., and their traffic.

    `rows`, `width` and `bag` are one number for all tables, or one for each.
    """

    tables: int
    rows: PerTable
    width: PerTable
    batch: int
    bag: PerTable = 1  # ids a bag: the mean, if `sigma` or `poisson` makes it vary
    alpha: float = 0.0  # Zipf's exponent; ids are uniform at 1 or less
    sigma: float = 0.0  # the standard deviation of normally distributed bag lengths
    poisson: bool = False
    reuse: float = 0.0  # the share of a request's ids that are drawn from the previous request
    weighted: bool = False

    def __post_init__(self) -> None:
        for name, least in {"tables": 1, "rows": 1, "width": 1, "batch": 0, "bag": 0}.items():
            sizes = self._each(getattr(self, name))
            if min(sizes, default=-1) < least:
                raise SerrateError(f"{name} is {getattr(self, name)}, but must be {least} or more.")
            if len(sizes) != self.tables:
                raise SerrateError(
                    f"{name} has {len(sizes)} sizes for {self.tables} tables."
                    " Give one size, or one for each table."
                )
        if not (0 <= self.reuse <= 1 and 0 <= self.sigma < math.inf and self.alpha < math.inf):
            raise SerrateError("reuse must lie in [0, 1], sigma be 0 or more, and alpha be finite.")
        if self.sigma and self.poisson:
            raise SerrateError("Bag lengths are either normal or Poisson. Drop sigma or poisson.")

    @classmethod
    def mlperf(cls, row_cap: int = 500_000, batch: int = 2048, alpha: float = 0.0) -> Workload:
        """The 26 tables of MLPerf's DLRM-DCNv2, none with more than `row_cap` rows."""
        rows = tuple(min(count, row_cap) for count in MLPERF_ROWS)
        return cls(len(rows), rows, 128, batch, MLPERF_BAGS, alpha)

    def __str__(self) -> str:
        """The shape in FBGEMM's letters, such as `T=8 E=1000 D=64 B=512 L=20 alpha=1.15`."""
        sizes = {"T": self.tables, "E": self.rows, "D": self.width, "B": self.batch, "L": self.bag}
        words = [f"{letter}={_span(self._each(size))}" for letter, size in sizes.items()]
        words += [f"{k}={v:g}" for k in ("alpha", "sigma", "reuse") if (v := getattr(self, k))]
        return " ".join(words + [flag for flag in ("poisson", "weighted") if getattr(self, flag)])

    @property
    def keys(self) -> list[str]:
        return [f"f{table}" for table in range(self.tables)]

    def configs(self, **options: Any) -> list[EmbeddingBagConfig]:
        """The tables, for an EmbeddingBagCollection; `options` go to each config."""
        return [EmbeddingBagConfig(**table, **options) for table in self._tables()]

    def sequence_configs(self, **options: Any) -> list[EmbeddingConfig]:
        """The tables, for an EmbeddingCollection."""
        return [EmbeddingConfig(**table, **options) for table in self._tables()]

    def requests(
        self, count: int, *, seed: int = 0, dtype: torch.dtype = torch.int64
    ) -> list[KeyedJaggedTensor]:
        """`count` batches of features. Every seed has the same hot ids."""
        rng = np.random.default_rng(seed)
        previous = [np.empty(0, np.int64)] * self.tables
        requests = []
        for _ in range(count):
            lengths = np.stack([self._lengths(rng, bag) for bag in self._each(self.bag)])
            drawn = zip(self._each(self.rows), lengths.sum(1), previous, strict=True)
            previous = [self._ids(rng, *table) for table in drawn]
            ids = torch.from_numpy(np.concatenate(previous)).to(dtype)
            weights = torch.from_numpy(rng.random(len(ids), np.float32)) if self.weighted else None
            bags = torch.from_numpy(lengths.ravel()).to(dtype)
            requests.append(KeyedJaggedTensor(self.keys, ids, weights=weights, lengths=bags))
        return requests

    def _each(self, size: PerTable) -> tuple[int, ...]:
        return (size,) * self.tables if isinstance(size, int) else tuple(size)

    def _tables(self) -> list[dict[str, Any]]:
        sizes = zip(self._each(self.rows), self._each(self.width), self.keys, strict=True)
        return [
            {
                "name": f"t{i}",
                "num_embeddings": rows,
                "embedding_dim": width,
                "feature_names": [key],
            }
            for i, (rows, width, key) in enumerate(sizes)
        ]

    def _lengths(self, rng: np.random.Generator, bag: int) -> NDArray[np.int64]:
        if self.poisson:
            return rng.poisson(bag, self.batch)
        return rng.normal(bag, self.sigma, self.batch).round().clip(0).astype(np.int64)

    def _ids(
        self, rng: np.random.Generator, rows: int, count: int, previous: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        if self.alpha > 1:
            # A stride that shares no factor with `rows` permutes them: hot rows are not neighbours.
            stride = next(n for n in range(7919, 1 << 16) if math.gcd(n, rows) == 1)
            ids = rng.zipf(self.alpha, count) % rows * stride % rows
        else:
            ids = rng.integers(rows, size=count)
        if self.reuse and len(previous):
            repeated = rng.random(count) < self.reuse
            ids[repeated] = rng.choice(previous, np.count_nonzero(repeated))
        return ids


def _span(sizes: tuple[int, ...]) -> str:
    return str(sizes[0]) if min(sizes) == max(sizes) else f"{min(sizes)}..{max(sizes)}"
