"""Which reader opens a file."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from serrate.data.sources.columnar import Columnar
from serrate.data.sources.delimited import Delimited
from serrate.data.sources.json_lines import JsonLines
from serrate.data.sources.paths import expand
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import Source, check_width
from serrate.data.sources.textfiles import suffix_of
from serrate.data.values.chunks import find_column
from serrate.errors import SerrateError

_JSON = (".jsonl", ".ndjson", ".json")


def open_sources(sources: Any, reading: Reading, expected: Collection[str] = ()) -> list[Source]:
    """`expected` names some columns, which helps to find a text file's header."""
    opened = [_open(source, reading, expected) for source in expand(sources)]
    for source in opened:
        check_width(source.name, len(source.columns))
    return opened


def align_headerless(sources: Sequence[Source], width: int | None, labels: Collection[str]) -> None:
    """Columns without names are known by position, so a file without its labels is renumbered."""
    unlabelled = [name for at in range(width or 0) if (name := f"c{at}") not in labels]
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


def _open(source: Path | pa.Table, reading: Reading, expected: Collection[str]) -> Source:
    if not isinstance(source, Path):
        return Columnar(source, reading)
    with source.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1" or suffix_of(source) in (".parquet", ".pq"):
        return Columnar(source, reading)
    if suffix_of(source) in _JSON or (start.startswith(b'{"') and not reading.separator):
        return JsonLines(source, reading)
    return Delimited(source, reading, expected)
