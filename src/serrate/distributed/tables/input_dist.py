"""Getting lanes to their ranks: one exchange of sizes for all collections, then one of ids each.

A rank is sent int32 words: for each lane its ids, then its lengths and weights if it has any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from serrate.distributed.comm.collectives import Notes, Transfer
from serrate.distributed.tables.bucketize import Route
from serrate.distributed.tables.lookup import Lane
from serrate.kernels.request import Request

NUMBERS_A_LANE = 3  # in a note: its ids, its bags, and these flags
_LENGTHS, _WEIGHTS, _RELAYED = 1, 2, 4


@dataclass
class Outbox:
    """One collection's lanes for one batch, ready to leave, or the reason why there are none."""

    number: int  # of the collection
    expected: int  # how many lanes each rank sends to this one
    id_words: int
    error: Exception | None = None
    notes: list[list[int]] = field(default_factory=list)  # for each rank
    words: Tensor | None = None  # None if there is nothing to ask of other ranks
    routes: list[Route] = field(default_factory=list)  # one an output
    features: Any = None
    skipped: Tensor | None = None

    def pack(self, lanes_by_rank: Sequence[Sequence[Lane]]) -> None:
        """This copies the ids, so a later edit of the batch cannot reach them."""
        parts = []
        for lanes in lanes_by_rank:
            self.notes.append([number for lane in lanes for number in _describe(lane)])
            for ids, lengths, weights, _ in lanes:
                parts.append(_words(ids, torch.int64) if self.id_words == 2 else ids)
                parts += [] if lengths is None else [lengths]
                parts += [] if weights is None else [_words(weights, torch.float32)]
        self.words = torch.cat(parts).int() if parts else None

    def tensors(self) -> list[Any]:
        """All that the compute stream will read."""
        bags = [] if self.error else [self.features.lengths(), self.features.offsets()]
        return [self.routes, self.features, bags, self.skipped]


class Ids:
    """An outbox's lanes on their way out, and the other ranks' lanes on their way in."""

    def __init__(self, outbox: Outbox, notes: list[list[int]]) -> None:
        self.outbox, self._notes = outbox, notes
        self.request: Request | None = None  # kept here once it has been built from the lanes
        self._sizes = [_sizes(note, outbox.id_words) for note in notes]
        self._lanes: list[list[Lane]] | None = None
        if outbox.words is None:
            self._lanes = [[] for _ in notes]
        else:
            sending = [sum(_sizes(note, outbox.id_words)) for note in outbox.notes]
            self._transfer = Transfer(outbox.words, sending, list(map(sum, self._sizes)), "ids")

    def wait(self) -> list[list[Lane]]:
        """Each rank's lanes for this one."""
        if self._lanes is None:
            sizes = [size for of_rank in self._sizes for size in of_rank]
            parts = iter(self._transfer.wait().split_with_sizes(sizes))
            self._lanes = [[] for _ in self._notes]
            for lanes, note in zip(self._lanes, self._notes, strict=True):
                for flags in note[2::NUMBERS_A_LANE]:
                    ids = next(parts)
                    if self.outbox.id_words == 2:  # The copy is aligned.
                        ids = ids.clone().view(torch.int64) if len(ids) else ids.long()
                    lengths = next(parts) if flags & _LENGTHS else None
                    weights = next(parts).view(torch.float32) if flags & _WEIGHTS else None
                    lanes.append(Lane(ids, lengths, weights, bool(flags & _RELAYED)))
        return self._lanes


class Sizes:
    """The notes that tell each rank what to expect of some outboxes, and of the batch's `rows`."""

    def __init__(self, notes: Notes, outboxes: Sequence[Outbox], rows: int | None = None) -> None:
        self._outboxes = outboxes
        ready = [outbox for outbox in outboxes if not outbox.error]
        head = [rows or 0, *(outbox.error is None for outbox in outboxes)]
        lists = [
            [*head, *(number for outbox in ready for number in outbox.notes[rank])]
            for rank in range(notes.ranks)
        ]
        topic = (
            "the next batch" if rows is not None else f"a lookup in collection {outboxes[0].number}"
        )
        self._sent = notes.send_each(topic, lists)

    def send_ids(self) -> tuple[list[int], list[Ids | None]]:
        """Each rank's rows; and each outbox's ids, unless some rank had an error for it."""
        received = self._sent.wait().astype(int).tolist()
        places = [1 + len(self._outboxes)] * len(received)
        sent: list[Ids | None] = []
        for index, outbox in enumerate(self._outboxes, 1):
            notes = []
            for rank, note in enumerate(received):
                start = places[rank]
                places[rank] += note[index] * outbox.expected * NUMBERS_A_LANE
                notes.append(note[start : places[rank]])
            sent.append(Ids(outbox, notes) if all(note[index] for note in received) else None)
        return [note[0] for note in received], sent


def _describe(lane: Lane) -> tuple[int, int, int]:
    flags = _LENGTHS * (lane.lengths is not None) + _WEIGHTS * (lane.weights is not None)
    return lane.ids.shape[0], lane.bags, flags + _RELAYED * lane.relayed


def _sizes(note: Sequence[int], id_words: int) -> list[int]:
    sizes = []
    for start in range(0, len(note), NUMBERS_A_LANE):
        ids, bags, flags = note[start : start + NUMBERS_A_LANE]
        sizes += [ids * id_words] + [bags] * bool(flags & _LENGTHS) + [ids] * bool(flags & _WEIGHTS)
    return sizes


def _words(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not len(tensor):
        return tensor.int()
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).view(torch.int32)
