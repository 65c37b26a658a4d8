"""Parsing, shared among the processes that want the same entry of one cache.

One of them stages the files in order. The others, who would only wait, parse files from the last
one back, and leave their pieces on disk. The stage meets the same pieces whoever made them.
"""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import load_file, save_file

from serrate.data.features.feature import Items
from serrate.data.features.vocabulary import Tally
from serrate.data.parsing import Parsed
from serrate.data.sources.threads import in_order
from serrate.data.targets import Targets
from serrate.data.values.chunks import Skipped
from serrate.data.values.columns import Floats, Values
from serrate.data.values.keys import Cells, Texts
from serrate.storage import atomic


class Piece(NamedTuple):
    """A chunk's rows, parsed."""

    parsed: Parsed
    validates: bool  # Whether they are of the validation data.
    times: Floats | None  # If the data is split by them.
    skipped: Skipped

    def save(self, path: Path) -> None:
        """Each distinct text of a column is stored once."""
        parsed = self.parsed
        assert parsed.targets is not None
        arrays = {"numbers": parsed.numbers, "times": self.times, **parsed.targets._asdict()}
        arrays |= {f"array {name}": array for name, array in parsed.arrays.items()}
        for at, values in enumerate([*parsed.ids, *(items.values for items in parsed.bags)]):
            tally = Tally()
            arrays[f"{at}.codes"] = tally.add(*values, np.zeros(len(values.keys), np.bool_))
            arrays[f"{at}.text"], arrays[f"{at}.offsets"] = tally.texts(1 + np.arange(tally.size))
        for at, items in enumerate(parsed.bags):
            arrays[f"{at}.lengths"], arrays[f"{at}.weights"] = items[1:]
        facts = [
            len(parsed.ids),
            len(parsed.bags),
            list(parsed.arrays),
            self.validates,
            asdict(self.skipped),
        ]
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        save_file({n: np.ascontiguousarray(a) for n, a in arrays.items() if a is not None}, path)

    @classmethod
    def load(cls, path: Path) -> "Piece":
        arrays: dict[str, Any] = load_file(path)
        ids, bags, names, validates, skipped = json.loads(arrays["facts"].tobytes())

        def values(at: int) -> Values:
            offsets = np.append(0, arrays[f"{at}.offsets"])  # Code 0 is the empty text.
            distinct, codes = (
                Texts.checked(arrays[f"{at}.text"], offsets).cells(),
                arrays[f"{at}.codes"],
            )
            cells = Cells(distinct.data, distinct.starts[codes], distinct.ends[codes])
            return Values(cells, distinct.keys()[codes])

        parsed = Parsed(
            list(map(values, range(ids))),
            [
                Items(values(ids + at), arrays[f"{at}.lengths"], arrays.get(f"{at}.weights"))
                for at in range(bags)
            ],
            arrays["numbers"],
            {name: arrays[f"array {name}"] for name in names},
            Targets._make(map(arrays.get, Targets._fields)),
        )
        return cls(parsed, validates, arrays.get("times"), Skipped(**skipped))


PieceJobs = Iterator[Callable[[], list[Piece]]]


def _load(path: Path) -> list[Piece]:
    return [Piece.load(path)]


class Shelf:
    """For file `i`: `i.claim` once anyone has begun it, `i.lock` while a helper is at it, and
    the folder `i` of its pieces once that is done."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def take(self, file: int, jobs: PieceJobs) -> PieceJobs:
        """The jobs that load a file's pieces, or its own `jobs` if no helper has finished it."""
        pieces = self._folder / str(file)
        if not self._claim(file):
            with FileLock(pieces.with_suffix(".lock")):
                if pieces.exists():
                    return (partial(_load, path) for path in sorted(pieces.iterdir()))
        return jobs

    def discard(self, files: range) -> None:
        for file in files:
            shutil.rmtree(self._folder / str(file), ignore_errors=True)

    def fill(self, files: Sequence[PieceJobs], wanted: Callable[[], bool]) -> None:
        """Parse the files that nobody has begun, but for the first, while they are `wanted`."""
        for file in range(len(files) - 1, 0, -1):
            pieces = self._folder / str(file)
            if not wanted():
                return
            with suppress(Timeout), FileLock(pieces.with_suffix(".lock"), timeout=0):
                if self._claim(file):
                    with atomic(pieces) as draft:
                        draft.mkdir()
                        for at, piece in enumerate(chain.from_iterable(in_order(files[file]))):
                            piece.save(draft / f"{at:09}")

    def _claim(self, file: int) -> bool:
        try:
            (self._folder / f"{file}.claim").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True
