"""Input distribution: one all-to-all of splits for all collections, then one of ids for each.

A rank is sent int32 words: for each bucket its ids, then its lengths and weights if it has any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from serrate.distributed.comm.collectives import AllToAll
from serrate.distributed.comm.control import ControlChannel
from serrate.distributed.tables.bucketize import Route
from serrate.distributed.tables.lookup import Bags
from serrate.kernels.request import Request

SPLITS_A_BUCKET = 3  # its ids, its bags, and these flags
_LENGTHS, _WEIGHTS, _HOST_REDUCED = 1, 2, 4


@dataclass
class LookupContext:
    """One collection's buckets for one batch, ready to leave, or the reason why there are none."""

    collection: Any
    number: int  # of the collection
    expected: int  # how many buckets each rank sends to this one
    id_words: int
    error: Exception | None = None
    splits: list[list[int]] = field(default_factory=list)  # for each rank
    words: Tensor | None = None  # None if there is nothing to ask of other ranks
    routes: list[Route] = field(default_factory=list)  # one an output
    features: Any = None
    skipped: Tensor | None = None

    def pack(self, buckets_by_rank: Sequence[Sequence[Bags]]) -> None:
        """This copies the ids, so a later edit of the batch cannot reach them."""
        parts = []
        for buckets in buckets_by_rank:
            self.splits.append([number for bucket in buckets for number in _describe(bucket)])
            for ids, lengths, weights, _ in buckets:
                parts.append(_words(ids, torch.int64) if self.id_words == 2 else ids)
                parts += [] if lengths is None else [lengths]
                parts += [] if weights is None else [_words(weights, torch.float32)]
        self.words = torch.cat(parts).int() if parts else None

    def tensors(self) -> list[Any]:
        """All that the compute stream will read."""
        bags = [] if self.error else [self.features.lengths(), self.features.offsets()]
        return [self.routes, self.features, bags, self.skipped]


class IdsAllToAll:
    """A context's buckets on their way out, and the other ranks' buckets on their way in."""

    def __init__(self, context: LookupContext, splits: list[list[int]]) -> None:
        self.context, self._splits = context, splits
        self.request: Request | None = None  # kept here once it has been built from the buckets
        self._sizes = [_sizes(numbers, context.id_words) for numbers in splits]
        self._buckets: list[list[Bags]] | None = None
        if context.words is None:
            self._buckets = [[] for _ in splits]
        else:
            sending = [sum(_sizes(numbers, context.id_words)) for numbers in context.splits]
            self._all_to_all = AllToAll(context.words, sending, list(map(sum, self._sizes)), "ids")

    def wait(self) -> list[list[Bags]]:
        """Each rank's buckets for this one."""
        if self._buckets is None:
            sizes = [size for of_rank in self._sizes for size in of_rank]
            parts = iter(self._all_to_all.wait().split_with_sizes(sizes))
            self._buckets = [[] for _ in self._splits]
            for buckets, numbers in zip(self._buckets, self._splits, strict=True):
                for flags in numbers[2::SPLITS_A_BUCKET]:
                    ids = next(parts)
                    if self.context.id_words == 2:  # The copy is aligned.
                        ids = ids.clone().view(torch.int64) if len(ids) else ids.long()
                    lengths = next(parts) if flags & _LENGTHS else None
                    weights = next(parts).view(torch.float32) if flags & _WEIGHTS else None
                    buckets.append(Bags(ids, lengths, weights, bool(flags & _HOST_REDUCED)))
        return self._buckets


class SplitsAllToAll:
    """Tells each rank what to expect of some contexts, and of the batch's `rows`."""

    def __init__(
        self, control: ControlChannel, contexts: Sequence[LookupContext], rows: int | None = None
    ) -> None:
        self._contexts = contexts
        ready = [context for context in contexts if not context.error]
        head = [rows or 0, *(context.error is None for context in contexts)]
        lists = [
            [*head, *(number for context in ready for number in context.splits[rank])]
            for rank in range(control.ranks)
        ]
        topic = (
            "the next batch" if rows is not None else f"a lookup in collection {contexts[0].number}"
        )
        self._sent = control.send_each(topic, lists)

    def send_ids(self) -> tuple[list[int], list[IdsAllToAll | None]]:
        """Each rank's rows; and each context's ids, unless some rank had an error for it."""
        received = self._sent.wait().astype(int).tolist()
        places = [1 + len(self._contexts)] * len(received)
        sent: list[IdsAllToAll | None] = []
        for index, context in enumerate(self._contexts, 1):
            splits = []
            for rank, numbers in enumerate(received):
                start = places[rank]
                places[rank] += numbers[index] * context.expected * SPLITS_A_BUCKET
                splits.append(numbers[start : places[rank]])
            sound = all(numbers[index] for numbers in received)
            sent.append(IdsAllToAll(context, splits) if sound else None)
        return [numbers[0] for numbers in received], sent


def _describe(bucket: Bags) -> tuple[int, int, int]:
    flags = _LENGTHS * (bucket.lengths is not None) + _WEIGHTS * (bucket.weights is not None)
    return bucket.ids.shape[0], bucket.num_bags, flags + _HOST_REDUCED * bucket.host_reduced


def _sizes(numbers: Sequence[int], id_words: int) -> list[int]:
    sizes = []
    for start in range(0, len(numbers), SPLITS_A_BUCKET):
        ids, bags, flags = numbers[start : start + SPLITS_A_BUCKET]
        sizes += [ids * id_words] + [bags] * bool(flags & _LENGTHS) + [ids] * bool(flags & _WEIGHTS)
    return sizes


def _words(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not len(tensor):
        return tensor.int()
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).view(torch.int32)
