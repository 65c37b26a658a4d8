import random
from collections import Counter

import pytest
import torch

from serrate import SerrateError
from serrate.kernels.cpu.maps.index import Index, Translation, flat_request, zeroed


class Dictionary:
    """The rules, kept as simply as they can be said."""

    def __init__(self, capacity, by_count, admit_after=1, room=0):
        self.capacity, self.by_count, self.admit_after = capacity, by_count, admit_after
        self.uses, self.sightings, self.clock = {}, {}, 0
        self.waiting = Dictionary(room, False) if admit_after > 1 else None

    def see(self, ids):
        last = {key: self.clock + at + 1 for at, key in enumerate(ids)}
        self.clock += len(ids)
        seen = Counter(ids)
        entering = [key for key in seen if key in self.uses]
        new = [key for key in seen if key not in self.uses]
        if self.waiting:
            known = self.waiting.uses
            totals = {key: seen[key] + (self.sightings[key] if key in known else 0) for key in new}
            counted = [key for key in new if key in known or totals[key] < self.admit_after]
            self.waiting.keep({key: (0, last[key]) for key in counted})
            self.sightings |= {k: n * (n < self.admit_after) for k, n in totals.items()}
            new = [key for key in new if totals[key] >= self.admit_after]
        count = {key: self.uses.get(key, (0,))[0] + seen[key] * self.by_count for key in seen}
        self.keep({key: (count[key], last[key]) for key in entering + new})

    def keep(self, batch):
        uses = self.uses | batch
        ranked = sorted(uses, key=lambda key: (key in batch, uses[key]), reverse=True)
        self.uses = {key: uses[key] for key in ranked[: self.capacity]}


def build(tensors, by_count, admit_after):
    entries, clock, waiting, sightings = tensors
    index = Index(entries, clock, by_count)
    if admit_after > 1:
        index.admit_after(admit_after, Index(waiting, clock), sightings)
    return index


def look(index, ids, admit):
    request = flat_request(torch.tensor(ids, dtype=torch.int64))
    translation = Translation(request, [index], [-1], [admit])
    moves = translation.assign()
    return translation.rows.tolist(), moves[0].records.tolist() if moves else []


@pytest.mark.parametrize("by_count", [False, True], ids=["lru", "lfu"])
@pytest.mark.parametrize("admit_after", [1, 3])
@pytest.mark.parametrize("capacity", [0, 1, 2, 7, 31, 200, 1500])
def test_a_map_equals_a_dictionary_and_is_rebuilt_exactly(capacity, admit_after, by_count):
    draw, room = random.Random(capacity), capacity + 5
    pool = [0, -1, 2**63 - 1, -(2**63), *(draw.getrandbits(64) - 2**63 for _ in range(4 * room))]
    shapes = [(capacity, 2), (), (room, 2), (room,)]
    tensors, twin = ([zeroed(shape, torch.int64) for shape in shapes] for _ in range(2))
    index, oracle = (
        build(tensors, by_count, admit_after),
        Dictionary(capacity, by_count, admit_after, room),
    )
    rows = {}
    for _ in range(80):
        size = draw.choice([0, 1, 3, room // 4, room // 4, room // 2, 3 * room])
        ids = [pool[int(len(pool) * draw.random() ** 2)] for _ in range(size)]
        assert look(index, ids, admit=False)[0] == [rows.get(key, -1) for key in ids]

        found, moves = look(index, ids, admit=True)
        oracle.see(ids)
        holders = {row: key for key, row in rows.items()}
        for row, key, former, former_use in moves:
            assert holders.get(row) == (former if former_use else None)
            rows.pop(holders.get(row), None)
            rows[key] = row
        assert rows.keys() == oracle.uses.keys()
        assert found == [rows.get(key, -1) for key in ids]

        # This one keeps nothing between batches but its saved tensors.
        assert look(build(twin, by_count, admit_after), ids, admit=True)[0] == found
        assert all(map(torch.equal, tensors, twin))


@pytest.mark.parametrize(
    ("entries", "clock"),
    [([[5, 1], [5, 2]], 2), ([[5, -1]], 2), ([[5, 9]], 2), ([[5, 2**63 - 1]], 2), ([[0, 0]], -1)],
)
def test_damaged_entries_are_refused(entries, clock):
    with pytest.raises(SerrateError, match="damaged"):
        Index(torch.tensor(entries), torch.tensor(clock))


def test_a_count_stops_at_its_limit_and_then_recency_decides():
    index = Index(zeroed((2, 2), torch.int64), zeroed((), torch.int64), by_count=True)
    for ids in ([1] * 70_000, [2] * 40_000, [3]):
        look(index, ids, admit=True)
    assert look(index, [1, 2, 3], admit=False)[0] == [-1, 1, 0]
