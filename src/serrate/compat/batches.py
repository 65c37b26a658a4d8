"""Random batches, and the names that programs use for their own."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch
from torch.utils.data import IterableDataset

from serrate.errors import SerrateError
from serrate.sparse import Batch, KeyedJaggedTensor

INT_FEATURE_COUNT, CAT_FEATURE_COUNT = 13, 26
DEFAULT_LABEL_NAME = "label"
DEFAULT_INT_NAMES = [f"int_{number}" for number in range(INT_FEATURE_COUNT)]
DEFAULT_CAT_NAMES = [f"cat_{number}" for number in range(CAT_FEATURE_COUNT)]
DEFAULT_RATINGS_COLUMN_NAMES = ["userId", "movieId", "rating", "timestamp"]


class Multistreamable:
    """A base for a batch that has `record_stream`. The pipeline needs none."""


class Pipelineable(Multistreamable):
    """A base for a batch that also has `to`."""


class RandomRecDataset(IterableDataset[Batch]):
    """Goes round `num_generated_batches` random batches or, if that is negative, draws each anew.

    A seed gives the batches that it gives in TorchRec.
    """

    def __init__(
        self,
        keys: Sequence[str],
        batch_size: int,
        hash_size: int | None = None,
        hash_sizes: Sequence[int] | None = None,
        ids_per_feature: int | None = None,
        ids_per_features: Sequence[int] | None = None,
        num_dense: int = 50,
        manual_seed: int | None = None,
        num_batches: int | None = None,
        num_generated_batches: int = 10,
        min_ids_per_feature: int | None = None,
        min_ids_per_features: Sequence[int] | None = None,
    ) -> None:
        least = ids_per_feature if min_ids_per_feature is None else min_ids_per_feature
        columns = (
            hash_sizes or [hash_size or 100] * len(keys),
            min_ids_per_features or [least or 0] * len(keys),
            ids_per_features or [ids_per_feature or 2] * len(keys),
        )
        if any(len(column) != len(keys) for column in columns):
            raise SerrateError(f"there are {len(keys)} keys. Give a size or a count for each.")
        self.keys, self.batch_size, self.num_dense = list(keys), batch_size, num_dense
        self.num_batches, self._bags = num_batches, list(zip(*columns, strict=True))
        self._random = None if manual_seed is None else torch.Generator().manual_seed(manual_seed)
        self._kept = [self._draw() for _ in range(num_generated_batches)]

    def __iter__(self) -> Iterator[Batch]:
        return islice(cycle(self._kept) if self._kept else iter(self._draw, None), self.num_batches)

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("this data set has no end. Give it num_batches.")
        return self.num_batches

    def _draw(self) -> Batch:
        rows, random, lengths, ids = self.batch_size, self._random, [], []
        for size, least, most in self._bags:
            lengths.append(torch.randint(least, most + 1, [rows], generator=random).int())
            ids.append(torch.randint(size, [int(lengths[-1].sum())], generator=random))
        sparse = KeyedJaggedTensor.from_lengths_sync(self.keys, torch.cat(ids), torch.cat(lengths))
        dense = torch.randn(rows, self.num_dense, generator=random)
        return Batch(dense, sparse, torch.randint(2, [rows], generator=random))
