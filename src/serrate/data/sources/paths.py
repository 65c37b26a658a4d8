"""The files, streams and tables that paths, URIs, folders, globs and frames stand for."""

import glob
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from serrate.data.sources.files import File, Stream, reaching
from serrate.data.sources.textfiles import suffix_of
from serrate.data.values.frames import as_arrow, is_frame
from serrate.errors import SerrateError

T = TypeVar("T")
Input: TypeAlias = File | Stream | pa.Table

_DATA = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".jsonl", ".ndjson")
_PERHAPS_DATA = re.compile(r"(\.(json|txt|dat|data|log|psv|inter|parq|snappy|c?\d+))?")
_URI = re.compile(r"(\w[\w+]+://)([^/?]*)(.*?)(\?\w+=.*)?")
_PARTITION = re.compile(r"([\w%.\- ]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NAMED = 20
_TWICE = "a link to what is read already"
_DELTA = "the log of a Delta table, whose deleted rows are read too unless you pass a DeltaTable"


class Listing(list[T]):
    """What is to be read, and the names of what was passed over, by reason."""

    def __init__(self, passed_over: defaultdict[str, list[str]] | None = None) -> None:
        self.passed_over = defaultdict[str, list[str]](list) if passed_over is None else passed_over

    def notes(self) -> list[str]:
        notes = []
        for reason, repeated in self.passed_over.items():
            names = list(dict.fromkeys(repeated))
            more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
            notes.append(f"Passed over {', '.join(names[:_NAMED])}{more}: {reason}.")
        return notes


def expand(sources: Any, rules: int = 2) -> Listing[Input]:
    """What a path, URI, folder, glob, frame or stream stands for, or a list of those.

    A stream is read here, so pass the result on in its place.
    """
    if isinstance(sources, Listing):
        return sources
    found = Listing[Input]()
    found += _inputs(sources, _Finder(found, rules))
    return found


def natural_order(name: object) -> list[tuple[int, str]]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.findall(r"(\d{1,30})|(\D+)", str(name).casefold())
    return [(int(digits or -1), text) for digits, text in parts]


def _inputs(sources: Any, finder: "_Finder") -> Sequence[Input]:
    if isinstance(sources, File | Stream):
        return [sources]
    if isinstance(sources, str | os.PathLike):
        with reaching(re.sub(r"(?<=://)[^/]*@|\?\w+=.*", "", name := os.fspath(sources))):
            return [replace(file, partition=_partition(file)) for file in finder.find(name)]
    if stream := Stream.of(sources):
        return [stream]
    if is_frame(sources):
        return [as_arrow(sources)]
    if not isinstance(sources, Iterable) or not (parts := list(sources)):
        raise SerrateError("There is no data. Give a path, a data frame or an Arrow stream.")
    return [found for source in parts for found in _inputs(source, finder)]


def _partition(file: File) -> dict[str, str | None]:
    """The columns in a path such as `day=3/country=C%C3%B4te/part-0.parquet`."""
    pairs = filter(None, map(_PARTITION.fullmatch, PurePath(file.path).parts[:-1]))
    return {unquote(p[1]): None if p[2] in ("", _NULL_PARTITION) else unquote(p[2]) for p in pairs}


class _Finder:
    def __init__(self, listing: Listing[Input], rules: int) -> None:
        self._passed_over, self._rules = listing.passed_over, rules

    def find(self, name: str) -> list[File]:
        if uri := _URI.fullmatch(name):
            return self._in_store(*uri.groups(""))
        path = Path(name).expanduser()
        if path.is_file():  # Before any glob: `day[1].csv` is a name, not a pattern for `day1.csv`.
            return [File(str(path), path.stat().st_size)]
        if path.is_dir():
            return self._choose(str(path), {path: self._walk(path)})
        if path.exists():
            raise SerrateError(
                f"{path} is a pipe or a device, and can be read only once. Save it first."
            )
        matches = map(Path, glob.glob(str(path), recursive=True))
        return self._choose(str(path), {match: self._walk(match) for match in matches})

    def _in_store(self, scheme: str, host: str, rest: str, options: str) -> list[File]:
        """The path is taken as written, as the stores' own tools take it."""
        from pyarrow import fs

        if scheme == "file://":
            return self.find(unquote(rest))
        store, root = fs.FileSystem.from_uri(f"{scheme}{host}/{options}")
        path = (root.rstrip("/") + rest).rstrip("/")
        if (info := store.get_file_info(path)).is_file:
            return [File(path, info.size, store, scheme)]
        pattern = path.split("/")
        if info.type == fs.FileType.Directory:
            folder, pattern = path, list(map(glob.escape, pattern))
        else:
            folder = re.sub(r"/[^/]*[*?[].*", "", path)
        matches = defaultdict[PurePath, list[File]](list)
        for info in store.get_file_info(fs.FileSelector(folder, True, recursive=True)):
            parts = info.path.split("/")
            if info.is_file and (depth := _matched(parts, pattern)):
                match = PurePath("/".join(parts[:depth]))
                matches[match].append(File(info.path, info.size, store, scheme))
        return self._choose(scheme + path, matches)

    def _walk(self, top: Path) -> list[File]:
        """The files under a path, and its hidden folders, which are not entered.

        Linked folders come last, so that one which has two names is read under its own.
        """
        files, seen, waiting = [], set(), deque([top])
        while waiting:
            path = waiting.popleft()
            if path.is_file():
                files.append(File(str(path), path.stat().st_size))
            elif path != top and self._is_hidden(path.name):
                files.append(File(str(path), 0))
            elif not path.is_dir():
                self._passed_over["a broken link, a pipe or a device"].append(str(path))
            elif self._rules == 1 and path != top and path.is_symlink():
                self._passed_over["rules = 1 follows no link to a folder"].append(str(path))
            elif path.resolve() in seen:
                self._passed_over[_TWICE].append(str(path))
            else:
                seen.add(path.resolve())
                for inner in sorted(path.iterdir()):
                    (waiting.append if inner.is_symlink() else waiting.appendleft)(inner)
        return files

    def _is_hidden(self, name: str) -> bool:
        return name[0] == "." or (name[0] == "_" and not (self._rules > 1 and "=" in name))

    def _choose(self, asked: str, matches: Mapping[Any, list[File]]) -> list[File]:
        """The data among the files of each folder or file that matches, each once."""

        def is_asked_for(part: str) -> bool:
            """`logs/*` does not ask for `_SUCCESS`, as `logs/_*` does."""
            return self._rules == 1 or part[0] != "_" or "=" in part or "/_" in f"/{asked}"

        if not matches:
            raise SerrateError(f"There is no file {asked}. Check the path.")
        chosen: dict[str, File] = {}
        for match in sorted(matches, key=natural_order):
            top = PurePath(*takewhile(is_asked_for, match.parts))
            chosen |= {file.path: file for file in self._data_in(top, matches[match])}
        if not chosen:
            raise SerrateError(f"The folder {asked} holds no data files. Check the path.")
        names = defaultdict[str, list[str]](list)
        for name, file in chosen.items() if self._rules > 1 else ():
            names[name if file.filesystem else os.path.realpath(name)].append(name)
        for same in (same for same in names.values() if len(same) > 1):
            for name in sorted(same, key=_links_in)[1:]:
                self._passed_over[_TWICE].append(chosen.pop(name).path)
        return list(chosen.values())

    def _data_in(self, top: PurePath, files: list[File]) -> Iterator[File]:
        shown, wide = [], self._rules > 1
        for file in sorted(files, key=natural_order):
            parts = PurePath(file.path).parts[len(top.parts) :]
            if depth := next((at for at, part in enumerate(parts, 1) if self._is_hidden(part)), 0):
                reason = _DELTA if parts[depth - 1] == "_delta_log" else "hidden by a . or _"
                self._passed_over[reason].append(file.scheme + str(top.joinpath(*parts[:depth])))
            else:
                shown.append((file, suffix_of(file.path)))
        suffixes = {suffix for _, suffix in shown}
        known = {s for s in suffixes if s in _DATA or (wide and _PERHAPS_DATA.fullmatch(s))}
        for file, suffix in shown:
            if suffix in (known or suffixes):
                yield replace(file, doubtful=wide and suffix not in _DATA)
            else:
                self._passed_over["the suffix is not one of data"].append(str(file))


def _links_in(name: str) -> int:
    return sum(path.is_symlink() for path in (Path(name), *Path(name).parents))


def _matched(parts: list[str], pattern: list[str], depth: int = 0) -> int:
    """How many of a path's parts a glob takes, as it matches the file or a folder; else 0."""
    if not pattern:
        return depth
    if depth == len(parts) or (parts[depth].startswith(".") and not pattern[0].startswith(".")):
        return 0
    if pattern[0] == "**":
        return _matched(parts, pattern[1:], depth) or _matched(parts, pattern, depth + 1)
    return fnmatchcase(parts[depth], pattern[0]) and _matched(parts, pattern[1:], depth + 1)
