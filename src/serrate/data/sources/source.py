"""What every format's reader offers, and the reading of named columns from several of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Protocol, TypeVar

import pyarrow as pa

from serrate.data.limits import MAX_COLUMNS
from serrate.data.sources.batching import merged, runs
from serrate.data.sources.reading import Reading
from serrate.data.sources.threads import in_order
from serrate.data.values.chunks import Chunk, find_column, locate
from serrate.data.values.columns import settle_dates
from serrate.errors import SerrateError

T = TypeVar("T")
Jobs = Iterator[Callable[[], Chunk]]

HEAD_ROWS = 16_000
_SEARCHED_ROWS = 1_000_000


class Source(Protocol):
    name: str
    description: str
    headerless: bool

    @property
    def columns(self) -> list[str]: ...

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        """Jobs that each give the next rows of the columns at these positions, so named."""


class EmptyFile(SerrateError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} is empty. Check the path, or the step that wrote it.")


def check_width(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise SerrateError(
            f"{name} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Drop some, or"
            " gather them into lists."
        )


def title_of(source: Source) -> str:
    """A source as a message about its columns names it."""
    return source.name + " (read as having no header: see --header)" * source.headerless


def find_jobs(sources: Sequence[Source], names: Iterable[str], also: Sequence[str] = ()) -> Jobs:
    """The jobs that read the named columns. A source that lacks one fails before any is read.

    No two `names` share a column, but one in `also` may be another spelling of one of them.
    """
    return chain.from_iterable(_jobs_of_each(sources, names, also))


def _jobs_of_each(
    sources: Sequence[Source], names: Iterable[str], also: Sequence[str]
) -> list[Jobs]:
    def jobs(source: Source, columns: Mapping[str, int]) -> Jobs:
        yield from source.jobs(columns)  # Not before its turn.

    names = list(names)
    return [
        jobs(s, locate(also, s.columns, title_of(s)) | locate(names, s.columns, title_of(s)))
        for s in sources
    ]


def parse_runs(
    sources: Sequence[Source],
    names: Iterable[str],
    parse: Callable[[Chunk], T],
    reading: Reading,
    also: Sequence[str] = (),
    together: bool = False,
) -> list[Iterator[Callable[[], list[tuple[Chunk, T]]]]]:
    """For each source, the jobs that read chunks and give each with its result.

    If `together`, a run of small files counts as one source, whose chunks may have no place.
    """
    dated, each = with_date_forms(sources, reading), _jobs_of_each(sources, names, also)

    def work(job: Callable[[], Chunk]) -> list[tuple[Chunk, T]]:
        return [dated(job()).attempt(parse, reading.skip_bad_rows)]

    def work_together(run: list[int]) -> list[tuple[Chunk, T]]:
        results = []
        for whole, parts in merged([job() for at in run for job in each[at]]):
            try:
                results.append(dated(whole).attempt(parse, skip_bad_rows=False))
            except SerrateError:  # The parts can say where.
                results += (dated(part).attempt(parse, reading.skip_bad_rows) for part in parts)
        return results

    together &= reading.rules > 1  # Sums of floats depend on where the chunks end.
    return [
        iter([partial(work_together, run)]) if run[1:] else (partial(work, j) for j in each[run[0]])
        for run in (runs(sources) if together else ([at] for at in range(len(sources))))
    ]


def parse_all(
    sources: Sequence[Source],
    names: Iterable[str],
    parse: Callable[[Chunk], T],
    reading: Reading,
    also: Sequence[str] = (),
    together: bool = False,
) -> Iterator[tuple[Chunk, T]]:
    """Read and parse on several threads, and give each chunk with its result, in order."""
    jobs = chain.from_iterable(parse_runs(sources, names, parse, reading, also, together))
    return chain.from_iterable(in_order(jobs))


def date_form(sources: Sequence[Source], name: str) -> str | None:
    """Whether a column's dates are day first or month first, read as far as the first to tell."""
    return settle_dates(job().columns[name] for job in find_jobs(sources, [name]))


def with_date_forms(sources: Sequence[Source], reading: Reading) -> Callable[[Chunk], Chunk]:
    """What lets a chunk settle its dates by the rest of its file, or else by the other files."""

    @cache
    def settle(place: str | None, name: str) -> str | None:
        having = [s for s in sources if reading.rules >= 2 and find_column(name, s.columns)]
        return date_form(sorted(having, key=lambda s: not str(place).startswith(s.name)), name)

    return lambda chunk: replace(chunk, settle=partial(settle, chunk.place))


def read_head(
    sources: Sequence[Source], names: Sequence[str], together: bool = False
) -> list[Chunk]:
    """The first rows, from which roles are inferred, however the data is cut into files."""
    chunks, wanted, each = [], HEAD_ROWS, _jobs_of_each(sources, names, ())
    for run in runs(sources):
        read: Iterable[Chunk] = (job() for at in run for job in each[at])
        if together and run[1:]:
            read = (whole for whole, _ in merged(list(read)))
        for chunk in filter(len, read):
            columns = {name: chunk.array(name)[:wanted] for name in chunk.columns}
            chunks.append(replace(chunk, columns=columns, positions=chunk.positions[:wanted]))
            if not (wanted := wanted - len(chunks[-1])):
                return chunks
    return chunks


def read_filled(sources: Sequence[Source], names: Sequence[str]) -> dict[str, list[pa.Array]]:
    """The first values of columns that are empty at the top, as one added to a log later is."""
    found: dict[str, list[pa.Array]] = {name: [] for name in names}
    rows = dict.fromkeys(names, 0)

    def wants(name: str) -> bool:
        return rows[name] <= _SEARCHED_ROWS and sum(map(len, found[name])) < HEAD_ROWS

    for source in sources:
        here = [n for n in names if wants(n) and n not in getattr(source, "absent", ())]
        for job in find_jobs([source], here) if here else ():
            chunk = job()
            for name in here:
                room = HEAD_ROWS - sum(map(len, found[name]))
                if len(values := chunk.array(name).drop_null()[:room]) and wants(name):
                    found[name].append(values)
                rows[name] += len(chunk)
            if not any(map(wants, here)):
                break
    return found
