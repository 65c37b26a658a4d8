"""Files as parts of one table: with columns from folders' names, and gaps for those they lack."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import pyarrow as pa

from serrate.data.sources.paths import Listing
from serrate.data.sources.source import Jobs, Source, title_of
from serrate.data.values.chunks import Chunk, Skipped, find_column, fold, locate
from serrate.errors import SerrateError

_OTHER_TABLE = "If it describes items or users, give it to --items or --users, and not as data."


class Part:
    """A reader's columns, and after them those that have one value in all its rows."""

    def __init__(self, reader: Source, partition: Mapping[str, str | None]) -> None:
        self.reader, self.name, self.description = reader, reader.name, reader.description
        self.headerless, self.own = reader.headerless, reader.columns
        self.partition = {k: v for k, v in partition.items() if not find_column(k, self.own)}
        self.absent: list[str] = []
        self.text_bytes: int | None = getattr(reader, "text_bytes", None)

    @property
    def columns(self) -> list[str]:
        return [*self.own, *self.partition, *self.absent]

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        own, names = {n: at for n, at in columns.items() if at < len(self.own)}, self.columns
        if len(own) == len(columns):
            return self.reader.jobs(own)
        others = {name: names[at] for name, at in columns.items() if name not in own}
        some = own or {next(iter(others)): 0}  # One is read for the number of rows.
        return (partial(self._complete, others, job) for job in self.reader.jobs(some))

    def _complete(self, names: Mapping[str, str], job: Callable[[], Chunk]) -> Chunk:
        chunk = job()
        added = {
            name: pa.repeat(pa.scalar(self.partition.get(column), pa.string()), len(chunk))
            for name, column in names.items()
        }
        absent = {column: (len(chunk), self.name) for column in self.absent if column in names}
        skipped = chunk.skipped + Skipped(absent=absent)
        return replace(chunk, columns=chunk.columns | added, skipped=skipped)


def unite(parts: Sequence[Part], required: Collection[str] = ()) -> list[str]:
    """Give each part the columns that only others have, unless they are `required`.

    Returns the columns that scoring may do without: these, and those from folders' names.
    """
    layouts = {tuple(part.columns): part for part in reversed(parts)}
    _refuse_other_tables(list(layouts.values()), required)
    union: dict[str, str] = {}
    for part in sorted(layouts.values(), key=parts.index):
        union = {fold(name): name for name in part.columns} | union
    needed = set(map(fold, required))
    allow_absent(parts, [name for key, name in union.items() if key not in needed])
    return list(dict.fromkeys(name for part in parts for name in (*part.partition, *part.absent)))


def allow_absent(parts: Iterable[Part], names: Sequence[str]) -> None:
    """Let each of these columns be empty in the parts that lack it."""

    @cache
    def lacking(*columns: str) -> list[str]:
        return [name for name in names if not find_column(name, columns, names)]

    for part in parts:
        # Without a header, a column more or less moves the others: `align_headerless` decides.
        part.absent += [
            name for name in lacking(*part.columns) if not (part.headerless and _is_place(name))
        ]


def require(parts: Iterable[Part], names: Collection[str], fix: str) -> None:
    for part in parts:
        locate(names, part.columns, title_of(part), fix)


def pass_over_others(parts: Listing[Part], used: set[str]) -> None:
    """Name the columns that are not `used`, since one may be a used one that is misspelt."""
    for columns in dict.fromkeys((*part.own, *part.partition) for part in parts):
        respelled = set(map(fold, used.difference(columns)))
        for name in (n for n in columns if n not in used and fold(n) not in respelled):
            parts.passed_over["not read by the model"].append(f"the column {name!r}")


def _is_place(name: str) -> bool:
    return name[:1] == "c" and name[1:].isdigit()


def _refuse_other_tables(parts: Sequence[Part], required: Collection[str]) -> None:
    """A file without the targets is not more of the data. With no targets to tell by, nor is one
    that shares less than half the columns."""
    whole = [p for p in parts if all(find_column(name, p.columns) for name in required)]
    for part in parts if whole else ():
        locate(required, part.columns, title_of(part), _OTHER_TABLE)
        own, first = set(map(fold, part.own)), set(map(fold, whole[-1].own))
        if not required and 2 * len(own & first) < min(len(own), len(first)):
            raise SerrateError(
                f"{title_of(part)} has other columns than {whole[-1].name}. {_OTHER_TABLE}"
            )
