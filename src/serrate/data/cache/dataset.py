"""Encoded rows on disk, laid out so that any row is one read.

`train.rows` and `valid.rows` hold a `Layout.record` for each row. The items of list `i` are in
`i.codes` and, if they have any, `i.weights`.

No value has its table row, and no number its scale, until the last row is counted. So the files
hold codes and raw numbers, `i.map` gives the rows of vocabulary `i`, and a batch is finished as it
is taken. That spares a second pass over the data. Where the held-out rows are to be learnt in the
end, `i.whole` also gives the rows that only they have earned.
"""

import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from serrate.data.arrays import Arrays, Bags
from serrate.data.cache.journal import Journal
from serrate.data.cache.masking import Masking
from serrate.data.encoder import Encoder
from serrate.data.features.feature import ArrayFeature, BagFeature, IdFeature, ScalarFeature
from serrate.data.features.vocabulary import Ints
from serrate.data.loader import Loader, permute
from serrate.data.parsing import Parsed
from serrate.data.schema import Schema
from serrate.data.settings import Mask
from serrate.data.targets import Targets
from serrate.data.values.columns import Singles
from serrate.data.values.compiling import kernel, prefetch_item
from serrate.data.values.keys import Longs

_FLUSHED_BYTES, _HUGE_PAGE = 1 << 24, 1 << 21
_READ_AHEAD = 1 << 35  # bytes at most, as a larger set is unlikely to stay in memory
_SAMPLED_BYTES, _SAMPLED_ROWS, _RUN = 1 << 25, 1 << 16, 16

Edit = Callable[..., None] | None


@dataclass(frozen=True)
class Layout:
    """The features in the files. Fitting may leave some of them out of the encoder."""

    ids: list[str]
    numbers: list[str]
    lists: list[str]
    arrays: dict[str, tuple[str, int]]  # The type and width of each.

    def record(self, schema: Schema) -> np.dtype[np.void]:
        fields: dict[str, tuple[Any, int]] = {
            "starts": (np.int64, len(self.lists)),
            "group": (np.int64, int(bool(schema.group))),
            "lengths": (np.int32, len(self.lists)),
            "codes": (np.int32, len(self.ids)),
            "numbers": (np.float32, len(self.numbers)),
            "labels": (np.float32, len(schema.labels)),
            "weight": (np.float32, int(bool(schema.weight))),
            **{f"array {name}": shape for name, shape in self.arrays.items()},
        }
        return np.dtype(
            [(name, kind, (size,)) for name, (kind, size) in fields.items()], align=True
        )


class DatasetWriter:
    """Goes on from the rows that the journal's files hold already."""

    def __init__(self, journal: Journal, schema: Schema) -> None:
        shapes: Any = IdFeature, ScalarFeature, BagFeature
        ids, numbers, lists = ([f.name for f in schema.of(shape)] for shape in shapes)
        arrays = {f.name: (f.dtype, f.width) for f in schema.of(ArrayFeature)}
        self.layout = Layout(ids, numbers, lists, arrays)
        self.journal, self._record = journal, self.layout.record(schema)
        self._path, self._append = journal.folder / "train.rows", journal.append
        self._flushing, self._unflushed = Thread(), 0
        size = journal.sizes.get("train.rows", 0)
        # The buffer starts with the `_waiting` bytes that follow the file's last whole page.
        self._paged, self._waiting = size - size % _HUGE_PAGE, size % _HUGE_PAGE
        self._append("train.rows", np.empty(0, np.uint8))
        self._buffer = np.fromfile(self._path, np.uint8, offset=self._paged)

    def write(
        self, held: NDArray[np.bool_], codes: Ints, lists: Sequence[Bags], parsed: Parsed
    ) -> None:
        """Append rows, with codes for their texts: [C, B], and in lists. The `held` validate."""
        assert parsed.targets is not None
        shuffled = (held[:-1] > held[1:]).any()  # Not in a log that is split by time.
        order: Any = np.argsort(held, kind="stable") if shuffled else slice(None)
        end = self._waiting + len(held) * self._record.itemsize
        if end > len(self._buffer):
            self._buffer = np.resize(self._buffer, end + _HUGE_PAGE)
        rows = self._buffer[self._waiting : end].view(self._record)
        if sum(self._record[field].itemsize for field in self._record.names or ()) < rows.itemsize:
            rows.view(np.uint8).fill(0)  # Or stale bytes would pad the fields.
        rows["codes"], rows["numbers"] = codes.T[order], parsed.numbers.T[order]
        targets = zip(("labels", "weight", "group"), parsed.targets, strict=True)
        for field, values in (*targets, *((f"array {n}", a) for n, a in parsed.arrays.items())):
            if values is not None:
                rows[field] = values[order].reshape(rows[field].shape)
        for at, bags in enumerate(lists):
            earlier = self.journal.sizes.get(f"{at}.codes", 0) // bags.ids.itemsize
            starts = earlier + np.cumsum(bags.lengths) - bags.lengths
            rows["starts"][:, at], rows["lengths"][:, at] = starts[order], bags.lengths[order]
            self._append(f"{at}.codes", bags.ids)
            if bags.weights is not None:
                self._append(f"{at}.weights", bags.weights)
        trained = len(held) - np.count_nonzero(held)
        self._append("valid.rows", rows[trained:])
        self._waiting += rows[:trained].nbytes
        if self._waiting >= _HUGE_PAGE:
            self._append_pages()
        self._unflushed += rows.nbytes
        if self._unflushed > _FLUSHED_BYTES and not self._flushing.is_alive():
            self._unflushed = 0  # The disk works while the rest is parsed.
            self._flushing = Thread(target=_flush, args=[self._path.open("ab")])
            self._flushing.start()

    def flush(self) -> None:
        """Put every row in the files. More may follow."""
        written = self.journal.sizes["train.rows"] - self._paged
        self._append("train.rows", self._buffer[written : self._waiting])

    def codes(self, split: str) -> Iterator[tuple[str, Ints]]:
        """Each feature's codes in the rows that are written, a block at a time."""
        path = self._path.with_stem(split)
        step = max(_FLUSHED_BYTES // self._record.itemsize, 1) * self._record.itemsize
        for start in range(0, self.journal.sizes[path.name], step):
            rows = np.fromfile(path, np.uint8, step, offset=start).view(self._record)
            yield from zip(self.layout.ids, rows["codes"].T, strict=True)
            for at, name in enumerate(self.layout.lists):
                items = _mapped(self.journal.folder / f"{at}.codes", np.int32)
                yield name, items[_places(rows, at)]

    def move_to(self, folder: Path) -> None:
        for name in self.journal.sizes:
            if name.endswith((".rows", ".codes", ".weights", ".map", ".whole")):
                (self.journal.folder / name).rename(folder / name)

    def write_map(self, vocabulary: int, rows: Ints | Longs, kind: str = "map") -> None:
        self._append(f"{vocabulary}.{kind}", rows)

    def sample(self) -> tuple[Singles, dict[str, NDArray[Any]]]:
        """The numbers [N, B] and the arrays of a sample of the training rows."""
        rows = _read_sample(self._path, self._record, _SAMPLED_ROWS)
        return np.ascontiguousarray(rows["numbers"].T), _arrays(rows, self.layout.arrays)

    def _append_pages(self) -> None:
        """Linux caches a file that is written in whole huge pages as such, and can map it so. That
        spares a shuffle nearly all its page faults and misses of the TLB. So a page that was
        flushed in part is written again."""
        size = self._waiting - self._waiting % _HUGE_PAGE
        self._append("train.rows", self._buffer[:size], self._paged)
        self._paged, self._waiting = self._paged + size, self._waiting - size
        self._buffer[: self._waiting] = self._buffer[size : size + self._waiting]


class Dataset:
    """Memory-mapped rows. Opening one reads nothing, and processes share its pages."""

    def __init__(self, folder: Path, split: str, layout: Layout, encoder: Encoder) -> None:
        self.encoder, schema = encoder, encoder.schema
        self._path = folder / f"{split}.rows"
        self._rows = _mapped(self._path, layout.record(schema))
        self._maps = {
            v.table: _mapped(folder / f"{at}.map", np.int64 if v.dynamic else np.int32)
            for at, v in enumerate(schema.vocabularies)
            if v.coded
        }
        ids, bags = schema.of(IdFeature), schema.of(BagFeature)
        self._ids = [(layout.ids.index(feature.name), feature.table) for feature in ids]
        self._numbers = [layout.numbers.index(f.name) for f in schema.of(ScalarFeature)]
        self._arrays = [feature.name for feature in schema.of(ArrayFeature)]
        self._lists = []
        for bag in bags:
            at = layout.lists.index(bag.name)
            weights = _mapped(folder / f"{at}.weights", np.float32) if bag.weighted else None
            self._lists.append((bag, at, _mapped(folder / f"{at}.codes", np.int32), weights))

    def __len__(self) -> int:
        return len(self._rows)

    def loader(
        self,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        masks: Sequence[Mask] = (),
    ) -> Loader:
        """Batches of this rank's share of every `batch_size` rows."""
        if shuffle:  # Pages come in many times faster in order than as a shuffle meets them.
            self._rows.view(np.uint8)[: _READ_AHEAD : mmap.PAGESIZE].sum()
        batch = self.batcher(masks, seed)
        return Loader(batch, len(self), batch_size, seed if shuffle else None, rank, world_size)

    def batcher(self, masks: Sequence[Mask] = (), seed: int = 0) -> Callable[[Longs, int], Any]:
        """What makes a batch of some rows, in an epoch."""
        masking = Masking(masks, self.encoder, seed, len(self), self._numbers_of) if masks else None

        def batch(rows: Longs, epoch: int) -> Any:
            edit = partial(masking.apply, rows, epoch) if masking else None
            arrays, targets = self.take(rows, edit)
            return arrays.to_batch(self.encoder.keys, targets)

        return batch

    def sample(self, size: int) -> tuple[Arrays, Targets]:
        """At most `size` rows from all over the set, in a random order that is always the same."""
        rows = _read_sample(self._path, self._rows.dtype, size)
        return self._finish(rows.take(np.random.default_rng(0).permutation(len(rows))))

    def take(self, positions: Longs, edit: Edit = None) -> tuple[Arrays, Targets]:
        """Copies of the given rows. `edit` may change them before the encoder assembles them."""
        if len(positions) and not 0 <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"The set has rows 0 to {len(self) - 1}. Ask for no others.")
        return self._finish(self._read(positions), edit)

    def spread(self, size: int) -> tuple[Singles, Singles]:
        """The unscaled numbers [N, B] and the labels [K, B] of at most `size` rows."""
        rows = _read_sample(self._path, self._rows.dtype, size)
        return rows["numbers"].T[self._numbers], rows["labels"].T

    def _read(self, positions: Longs) -> NDArray[np.void]:
        rows = np.empty(len(positions), self._rows.dtype)
        _gather(self._rows.view(np.int32), rows.itemsize // 4, positions, rows.view(np.int32))
        return rows

    def _numbers_of(self, positions: Longs) -> Singles:
        return self._read(positions)["numbers"].T[self._numbers]

    def _finish(self, rows: NDArray[np.void], edit: Edit = None) -> tuple[Arrays, Targets]:
        schema = self.encoder.schema
        numbers = np.ascontiguousarray(rows["numbers"].T[self._numbers])
        codes = rows["codes"]
        ids = [self._map(table, codes[:, at]) for at, table in self._ids]
        bags = {}
        for feature, at, items, weights in self._lists:
            lengths, places = rows["lengths"][:, at].astype(np.int64), _places(rows, at)
            found = self._map(feature.table, items[places])
            bags[feature.name] = Bags(found, lengths, None if weights is None else weights[places])
        targets = Targets(
            rows["labels"].copy(),
            rows["weight"][:, 0].copy() if schema.weight else None,
            rows["group"][:, 0].copy() if schema.group else None,
        )
        parts = ids, bags, numbers, _arrays(rows, self._arrays)
        if edit:
            edit(*parts)
        return self.encoder.assemble(*parts), targets

    def _map(self, table: str, codes: Ints) -> NDArray[Any]:
        """A hashed table has no map: its codes are its rows."""
        return self._maps[table].take(codes) if table in self._maps else codes


class Whole(Dataset):
    """The training rows and then the held-out ones, with the table rows that all have earned."""

    def __init__(self, folder: Path, layout: Layout, encoder: Encoder) -> None:
        super().__init__(folder, "train", layout, encoder)
        self._held = Dataset(folder, "valid", layout, encoder)
        for at, vocabulary in enumerate(encoder.schema.vocabularies):
            if not vocabulary.hash:
                self._maps[vocabulary.table] = _mapped(folder / f"{at}.whole", np.int32)

    def __len__(self) -> int:
        return len(self._rows) + len(self._held)

    def held_out(
        self, others: int, masks: Sequence[Mask], batch_size: int, seed: int, *share: int
    ) -> Loader:
        """An epoch has the held-out rows and so many `others`, which are drawn anew."""
        batch, first, held = self.batcher(masks, seed), len(self._rows), len(self._held)

        def take(places: Longs, epoch: int) -> Any:
            drawn = permute((places + epoch * others) % first, first, seed, 0)
            return batch(np.where(places < held, first + places, drawn), epoch)

        return Loader(take, held + others, batch_size, seed, *share)

    def _read(self, positions: Longs) -> NDArray[np.void]:
        rows, held = np.empty(len(positions), self._rows.dtype), positions >= len(self._rows)
        rows[~held] = super()._read(positions[~held])
        rows[held] = self._held._read(positions[held] - len(self._rows))
        return rows


def _places(rows: NDArray[np.void], at: int) -> Longs:
    """Where the items of these rows lie in the files of list `at`."""
    lengths = rows["lengths"][:, at].astype(np.int64)
    places: Longs = np.repeat(rows["starts"][:, at] - np.cumsum(lengths) + lengths, lengths)
    places += np.arange(len(places))
    return places


def _arrays(rows: NDArray[np.void], names: Iterable[str]) -> dict[str, NDArray[Any]]:
    return {name: rows[f"array {name}"].copy() for name in names}


def _flush(file: BinaryIO) -> None:
    with file, suppress(OSError):  # The folder is flushed again, with checks, when it is whole.
        os.fsync(file.fileno())


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _read_sample(path: Path, record: np.dtype[np.void], size: int) -> NDArray[np.void]:
    """All of a small file's rows, or evenly spaced runs of them.

    They are read, not mapped: a mapping would bring in the pages around each run too.
    """
    rows = path.stat().st_size // record.itemsize
    size = min(size, _SAMPLED_BYTES // record.itemsize)
    if rows <= size:
        return np.fromfile(path, record)
    runs = np.empty((max(size // _RUN, 1), min(size, _RUN)), record)
    with path.open("rb", buffering=0) as file:
        for at, run in enumerate(runs):
            file.seek(at * rows // len(runs) * record.itemsize)
            file.readinto(run.view(np.uint8).data)
    return runs.ravel()


@kernel
def _gather(words: Ints, width: int, positions: Longs, out: Ints) -> None:
    """Rows of `width` words. Each is far from the last, so several are fetched at once."""
    for row in range(len(positions)):
        coming = positions[min(row + 8, len(positions) - 1)] * width
        for at in range(0, min(width + 15, 64), 16):
            prefetch_item(words, coming + at)
        source, target = np.uint64(positions[row] * width), np.uint64(row * width)
        for at in range(width):
            out[target + np.uint64(at)] = words[source + np.uint64(at)]
