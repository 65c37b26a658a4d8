"""Where rows come from: files, folders, globs, and tables in memory."""

import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.data.cells import Notation
from serrate.data.chunks import SKIP_HINT, Chunk, Skipped, find_column, locate
from serrate.data.delimited import Delimited
from serrate.data.digests import digest_of
from serrate.data.frames import as_arrow, column_of, is_frame
from serrate.data.limits import MAX_COLUMNS
from serrate.data.schema import Schema
from serrate.data.settings import Reading
from serrate.data.textfiles import read_blocks, suffix_of
from serrate.data.threads import in_order
from serrate.errors import SerrateError

T = TypeVar("T")
Jobs = Iterator[Callable[[], Chunk]]

_JSON = (".jsonl", ".ndjson", ".json")
_IN_FOLDERS = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".jsonl", ".ndjson")
_CHUNK_CELLS = 1 << 20


class Source(Protocol):
    name: str
    description: str
    columns: list[str]
    headerless: bool

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        """Jobs that each give the next rows of the columns at these positions, so named."""


def expand(sources: Any) -> list[Path | pa.Table]:
    """The files and tables that a path, folder, glob or frame stands for, or a list of those."""
    if is_frame(sources):
        return [as_arrow(sources)]
    if not isinstance(sources, str | os.PathLike):
        if not isinstance(sources, Iterable) or not (parts := list(sources)):
            raise SerrateError("There is no data. Give a path, an Arrow table or a data frame.")
        return [found for source in parts for found in expand(source)]
    path = Path(sources).expanduser()
    if path.is_file():  # Before any glob: `day[1].csv` is a name, not a pattern for `day1.csv`.
        return [path]
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        files = [f for f in files if not any(p[0] in "._" for p in f.relative_to(path).parts)]
        files = [file for file in files if suffix_of(file) in _IN_FOLDERS] or files
        if not files:
            raise SerrateError(f"The folder {path} holds no data files. Check the path.")
        return [*sorted(files, key=natural_order)]
    if path.exists():
        raise SerrateError(
            f"{path} is a pipe or a device, and can be read only once. Save it first."
        )
    matches = sorted(glob.glob(str(path), recursive=True), key=natural_order)
    if not matches:
        raise SerrateError(f"There is no file {path}. Check the path.")
    return list(dict.fromkeys(file for match in matches for file in expand(match)))


def natural_order(name: object) -> list[tuple[int, str]]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.findall(r"(\d{1,30})|(\D+)", str(name).casefold())
    return [(int(digits or -1), text) for digits, text in parts]


def fingerprint(sources: Any) -> str:
    """A digest of the data's content, whatever its files are called."""
    return digest_of(expand(sources))


def open_sources(sources: Any, reading: Reading, expected: Collection[str] = ()) -> list[Source]:
    """`expected` names some columns, which helps to find a text file's header."""
    opened = [_open(source, reading, expected) for source in expand(sources)]
    for source in opened:
        if len(source.columns) > MAX_COLUMNS:
            raise SerrateError(
                f"{source.name} has {len(source.columns):,} columns, and the limit is"
                f" {MAX_COLUMNS:,}. Drop some, or gather them into lists."
            )
    return opened


def align_headerless(sources: Sequence[Source], schema: Schema) -> None:
    """Columns without names are known by position, so a file without its labels is renumbered."""
    width = schema.headerless_width or 0
    labels = {label.name for label in schema.labels}
    unlabelled = [name for at in range(width) if (name := f"c{at}") not in labels]
    for source in sources:
        if not (width and isinstance(source, Delimited)):
            continue
        if not source.headerless:
            if not any(find_column(name, source.columns) for name in unlabelled):
                raise SerrateError(
                    f"The training data had no header, and {source.name} seems to have one. If its"
                    " first line is a row, pass --no-header; if not, add --skip-lines 1 too."
                )
        elif len(source.columns) == len(unlabelled):
            source.columns = unlabelled
        elif len(source.columns) not in (width, width + source.open_ended):
            raise SerrateError(
                f"{source.name} has {len(source.columns)} columns and no header, but the training"
                f" data had {width} ({len(unlabelled)} without its labels). Give it the same"
                " columns, or a header that names them c0, c1, ..."
            )


def title_of(source: Source) -> str:
    """A source as a message about its columns names it."""
    return source.name + " (read as having no header: see --header)" * source.headerless


def find_jobs(sources: Sequence[Source], names: Iterable[str], also: Sequence[str] = ()) -> Jobs:
    """The jobs that read the named columns. A source that lacks one fails before any is read.

    No two `names` share a column, but one in `also` may be another spelling of one of them.
    """
    names = list(names)
    found = [
        locate(also, s.columns, title_of(s)) | locate(names, s.columns, title_of(s))
        for s in sources
    ]
    return (job for source, at in zip(sources, found, strict=True) for job in source.jobs(at))


def parse_all(
    sources: Sequence[Source],
    names: Iterable[str],
    parse: Callable[[Chunk], T],
    reading: Reading,
    also: Sequence[str] = (),
) -> Iterator[tuple[Chunk, T]]:
    """Read and parse on several threads, and give each chunk with its result, in order."""

    def work(job: Callable[[], Chunk]) -> tuple[Chunk, T]:
        return job().attempt(parse, reading.skip_bad_rows)

    return in_order(partial(work, job) for job in find_jobs(sources, names, also))


def _open(source: Path | pa.Table, reading: Reading, expected: Collection[str]) -> Source:
    if not isinstance(source, Path):
        return _Columnar(source, reading)
    with source.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or suffix_of(source) in (".parquet", ".pq"):
        return _Columnar(source, reading)
    if suffix_of(source) in _JSON or (start.startswith(b'{"') and not reading.separator):
        return _JsonLines(source, reading)
    return Delimited(source, reading, expected)


class _Columnar:
    """A Parquet file, or a table in memory."""

    headerless = False

    def __init__(self, source: Path | pa.Table, reading: Reading) -> None:
        self._source = source
        self._notation = Notation.of(reading.decimal, reading.date_format)
        if isinstance(source, Path):
            self.name, self.description = str(source), "Parquet"
            try:
                with pq.ParquetFile(source) as file:
                    self._fields = file.schema_arrow.names
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error) from None
        else:
            self.name, self.description = "the table", "in memory"
            self._fields = source.column_names
        self.columns = [name.strip() for name in self._fields]

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        place, first = (f"{self.name}, row", 1) if isinstance(self._source, Path) else (None, 0)
        for batch in self._batches(list({self._fields[at]: 0 for at in columns.values()})):
            arrays = {name: batch.column(self._fields[at]) for name, at in columns.items()}
            yield partial(Chunk, arrays, first + np.arange(len(batch)), place, self._notation)
            first += len(batch)

    def _batches(self, fields: list[str]) -> Iterator[pa.RecordBatch]:
        rows = min(max(_CHUNK_CELLS // len(fields), 1024), 1 << 16)
        if not isinstance(self._source, Path):
            yield from self._source.select(fields).to_batches(rows)
            return
        try:
            with pq.ParquetFile(self._source, pre_buffer=False) as file:
                yield from file.iter_batches(rows, columns=fields)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> SerrateError:
        return SerrateError(
            f"{self.name} is empty, damaged or not Parquet ({str(error).strip()}). Write it again."
        )


class _JsonLines:
    """One object a line. Its columns are the keys of any of its lines; an absent key is missing."""

    headerless, description = False, "JSON Lines"

    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self._path, self._reading = str(path), path, reading
        keys: dict[str, Any] = {}
        for first, _, data in read_blocks(path, reading.encoding, 1 << 21):
            for record in self._decode(first, data)[0]:
                keys |= record
            if len(keys) > MAX_COLUMNS:
                break
        if not keys:
            raise SerrateError(f"{path} is empty. Check the path, or the step that wrote it.")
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
