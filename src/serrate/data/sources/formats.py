"""Which reader opens a file, and which files are no part of the data."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from serrate.data.sources.columnar import Columnar
from serrate.data.sources.delimited import Delimited
from serrate.data.sources.dialect import Sniffer
from serrate.data.sources.files import File, reaching
from serrate.data.sources.json_lines import JsonLines
from serrate.data.sources.parts import Part
from serrate.data.sources.paths import Input, Listing, expand
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import EmptyFile, check_width
from serrate.data.sources.textfiles import compression_of, suffix_of
from serrate.data.values.chunks import find_column, fold
from serrate.errors import SerrateError

Reader = Columnar | Delimited | JsonLines

_JSON = (".jsonl", ".ndjson", ".json")
_AS_TABLE = "Read it with its own library, and save it as Parquet or pass the table from Python"
_OTHER_FORMATS = {
    rb"\x1f\x8b": "is compressed with gzip, which its name does not say. Add .gz to the name",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd, which its name does not say. Add .zst to it",
    rb"BZh\d1AY&SY": "is compressed with bzip2, which its name does not say. Add .bz2 to it",
    rb"\xfd7zXZ": "is compressed with xz. Unpack it first",
    rb"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save it as UTF-8 CSV",
    rb"ARROW1\0": f"is an Arrow IPC (Feather) file. {_AS_TABLE}",
    rb"Obj\x01": f"is an Avro file. {_AS_TABLE}",
    rb"ORC[\x00-\x08\x0a\x11]": f"is an ORC file. {_AS_TABLE}",
    rb"SQLite format 3\0": f"is an SQLite database. {_AS_TABLE}",
    rb"\x93NUMPY": f"is a NumPy array. {_AS_TABLE}",
}


class _Unreadable(SerrateError):
    """Data that cannot be read, as opposed to a file that may never have been data."""


def open_sources(sources: Any, reading: Reading, expected: Collection[str] = ()) -> Listing[Part]:
    """`expected` names some columns, which helps to find a text file's header."""
    inputs, sniffer = expand(sources, reading.rules), Sniffer(reading, expected)
    parts, faults = Listing[Part](inputs.passed_over), []
    opened: list[tuple[Input, Reader]] = []
    for source in inputs:
        try:
            opened.append((source, _open(source, reading, sniffer)))
        except SerrateError as error:
            if isinstance(error, EmptyFile) or (isinstance(source, File) and not source.size):
                parts.passed_over["no rows"].append(str(source))
            elif _is_doubtful(source) and not isinstance(error, _Unreadable):
                parts.passed_over[f"not a table ({str(error).rstrip('.')})"].append(str(source))
            else:
                raise
            faults.append(error)
    if not opened:
        raise max(faults, key=lambda error: not isinstance(error, EmptyFile))
    filled = [each for each in opened if not each[1].empty and reading.rules > 1] or opened
    usual = _usual_columns(filled, expected)
    for source, reader in opened:
        check_width(reader.name, len(reader.columns))
        if reader.empty and filled is not opened:
            parts.passed_over["no rows"].append(reader.name)
        elif _is_doubtful(source) and not _is_like(reader, usual, expected):
            parts.passed_over["its columns are not those of the data"].append(reader.name)
        else:
            parts.append(Part(reader, source.partition if isinstance(source, File) else {}))
    return parts


def align_headerless(parts: Sequence[Part], width: int | None, labels: Collection[str]) -> None:
    """Columns without names are known by position, so a file without its labels is renumbered."""
    unlabelled = [name for at in range(width or 0) if (name := f"c{at}") not in labels]
    for part in parts:
        if not (width and isinstance(part.reader, Delimited)):
            continue
        if not part.headerless:
            if not any(find_column(name, part.own) for name in unlabelled):
                raise SerrateError(
                    f"The training data had no header, and {part.name} seems to have one. If its"
                    " first line is a row, pass --no-header; if not, add --skip-lines 1 too."
                )
        elif len(part.own) == len(unlabelled):
            part.own = unlabelled
        elif len(part.own) not in (width, width + part.reader.open_ended):
            raise SerrateError(
                f"{part.name} has {len(part.own)} columns and no header, but the training"
                f" data had {width} ({len(unlabelled)} without its labels). Give it the same"
                " columns, or a header that names them c0, c1, ..."
            )


def _open(source: Input, reading: Reading, sniffer: Sniffer) -> Reader:
    if not isinstance(source, File):
        return Columnar(source, reading)
    suffix = suffix_of(source.path)
    try:
        with source.open() as file, reaching(source):
            start = file.read(16)
        if start.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
            return Columnar(source, reading)
        for magic, fault in _OTHER_FORMATS.items():
            if re.match(magic, start) and not compression_of(source.path):
                raise SerrateError(f"{source} {fault}.")
        if start.startswith(b'{"') and (suffix in _JSON or not reading.separator):
            return JsonLines(source, reading)
    except SerrateError as error:
        raise error if isinstance(error, EmptyFile) else _Unreadable(error) from None
    return JsonLines(source, reading) if suffix in _JSON else Delimited(source, reading, sniffer)


def _is_doubtful(source: Input) -> bool:
    return isinstance(source, File) and source.doubtful


def _usual_columns(opened: Sequence[tuple[Input, Reader]], expected: Collection[str]) -> set[str]:
    """Those of the files that are surely data or, if none is, those of the likeliest."""
    sure = [r for source, r in opened if not _is_doubtful(source) or isinstance(r, Columnar)]
    if not sure:
        wanted = set(map(fold, expected))
        _, likeliest = max(opened, key=lambda o: (len(wanted & _names(o[1])), _size(o[0])))
        sure = [likeliest]
    return set().union(*map(_names, {tuple(reader.columns): reader for reader in sure}.values()))


def _size(source: Input) -> int:
    return source.size if isinstance(source, File) else 0


def _names(reader: Reader) -> set[str]:
    return set(map(fold, reader.columns))


def _is_like(reader: Reader, usual: set[str], expected: Collection[str]) -> bool:
    names, wanted = _names(reader), set(map(fold, expected))
    if reader.headerless:
        return names == usual
    return 2 * len(names & usual) >= len(usual) or set() < wanted <= names
