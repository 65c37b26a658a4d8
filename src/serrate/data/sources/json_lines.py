"""JSON Lines files."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from serrate.data.limits import MAX_COLUMNS
from serrate.data.sources.files import File
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import EmptyFile, Jobs
from serrate.data.sources.textfiles import read_blocks
from serrate.data.values.cells import Notation
from serrate.data.values.chunks import SKIP_HINT, Chunk, Skipped
from serrate.data.values.frames import column_of
from serrate.errors import SerrateError


class JsonLines:
    """One object a line. Its columns are the keys of any of its lines; an absent key is missing."""

    headerless, empty, description = False, False, "JSON Lines"

    def __init__(self, path: File, reading: Reading) -> None:
        self.name, self._path, self._reading = str(path), path, reading
        keys: dict[str, Any] = {}
        for first, _, data in read_blocks(path, reading.encoding, 1 << 21):
            for record in self._decode(first, data)[0]:
                keys |= record
            if len(keys) > MAX_COLUMNS:
                break
        if not keys:
            raise EmptyFile(path)
        self.columns = list(keys)

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        for first, _, data in read_blocks(self._path, self._reading.encoding, 1 << 21):
            yield partial(self._parse, columns, first, data)

    def _parse(self, columns: Mapping[str, int], first: int, data: bytearray) -> Chunk:
        records, lines, skipped = self._decode(first, data)
        keys = {name: self.columns[at] for name, at in columns.items()}
        arrays = {name: column_of([r.get(key) for r in records]) for name, key in keys.items()}
        notation = Notation.of(self._reading.decimal, self._reading.date_format)
        return Chunk(arrays, np.array(lines, np.int64), f"{self.name}, line", notation, skipped)

    def _decode(
        self, first: int, data: bytearray
    ) -> tuple[list[dict[str, Any]], list[int], Skipped]:
        records, lines, skipped = [], [], Skipped()
        for line, text in enumerate(data.splitlines(), first):
            if not text.strip():
                skipped.blank += 1
                continue
            try:
                record, reason = json.loads(text.decode()), "it holds another kind of value"
            except (ValueError, RecursionError) as error:
                record, reason = None, re.sub(r"line 1 | \(char \d+\)", "", str(error))
            if isinstance(record, dict):
                records.append(record)
                lines.append(line)
                continue
            fault = f"{self.name}, line {line}: this is not one JSON object ({reason})."
            if not self._reading.skip_bad_rows:
                raise SerrateError(f"{fault} Write one object a line, {SKIP_HINT}.")
            skipped += Skipped(bad=1, first=fault)
        return records, lines, skipped
