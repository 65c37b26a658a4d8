"""Which model a server answers with: the one that it was given, or the newest whole version."""

import gc
import logging
import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from serrate.errors import SerrateError
from serrate.kernels.memory import trim_heap
from serrate.serving.folder import IN_RUN, MANIFEST
from serrate.serving.http.watching import DeltaWatcher, FileWatcher
from serrate.serving.pinning import shared
from serrate.serving.program import load_interpreter
from serrate.serving.served import ServedModel

Load = Callable[[Path], ServedModel]
Stamp = frozenset[tuple[object, ...]]

RETRY_SECONDS = 60  # The cause may lie outside its files: a full disk, or a file for --items.
_NUMBER = re.compile("[0-9]+")
_log = logging.getLogger(__name__)


class Version(NamedTuple):
    model: ServedModel
    deltas: DeltaWatcher | None = None
    number: int | None = None

    @classmethod
    def ready(cls, model: ServedModel, deltas: Path | None, number: int | None = None) -> "Version":
        """With its deltas applied, and nothing left to do at the first request."""
        watcher = None if deltas is None else DeltaWatcher(model, deltas)
        if watcher:
            watcher.catch_up()
        for route in model.objective.routes:
            route.warm_up(model.runner)
        model.encoder.move_to(shared)
        trim_heap()  # of what loading has used and freed
        return cls(model, watcher, number)

    def __str__(self) -> str:
        model = f"model {self.model.fingerprint} ({self.model.format})"
        return model if self.number is None else f"version {self.number}, {model}"


class OneVersion:
    """A server reads `current` once for each request, and calls `catch_up` on another thread."""

    _files: FileWatcher | None = None

    def __init__(self, current: Version) -> None:
        self.current = current
        self.refused: dict[str, str] = {}  # the reason for each version that is passed over

    def catch_up(self) -> None:
        if self.current.deltas:
            self.current.deltas.catch_up()
        if not self._files or self._files.model is not self.current.model:
            self._files = FileWatcher(self.current.model)
        self._files.catch_up()

    def health(self) -> dict[str, Any]:
        model, deltas, _ = self.current
        status = "conflict" if deltas and deltas.conflict else "ok"
        state: dict[str, Any] = {
            "status": status,
            "model": model.fingerprint,
            "format": model.format,
        }
        if self._files and self._files.refused:
            state["files_refused"] = self._files.refused
        if deltas is None:
            return state
        return {**state, "deltas_applied": deltas.applied, "deltas_refused": deltas.refused}


class Versions(OneVersion):
    """A folder of models named 1, 2, 3, ..., of which the highest that loads is `current`.

    That depends on the folder alone, so servers agree whenever they started. Only while none
    loads does a server keep the one that it has.
    """

    def __init__(self, folder: Path, load: Load, deltas: Path | None) -> None:
        self._folder, self._load, self._deltas = folder, load, deltas
        self._served: tuple[str, Stamp] | None = None
        self._seen = {path.name: _stamp(path) for path in _numbered(folder)}
        self._failed: dict[str, tuple[Stamp, float, str]] = {}  # with when, and why
        self._retired: weakref.WeakSet[object] = weakref.WeakSet()
        self.refused, self.stale = {}, False
        self._choose()
        if self._served is None:
            reasons = " ".join(f"{name}: {why}" for name, why in self.refused.items())
            raise SerrateError(f"no version in {folder} can be served. {reasons}")

    def catch_up(self) -> None:
        if self._retired:  # Its copy and its memory go with the last reference.
            gc.collect()
        self._choose()
        super().catch_up()

    def health(self) -> dict[str, Any]:
        state = super().health() | ({"status": "stale"} if self.stale else {})
        return {**state, "version": self.current.number, "versions_refused": self.refused}

    def _choose(self) -> None:
        reasons, stale = _misnamed(self._folder), True
        for path in _numbered(self._folder):
            name, stamp = path.name, _stamp(path)
            settled, self._seen[name] = self._seen.get(name) == stamp, stamp
            in_use = self._served and self._served[0] == name
            # Files that are still changing would be read to their end in vain, again and again.
            if self._served == (name, stamp) or (self._take(path, stamp) if settled else in_use):
                stale = False
                break
            if name in self._failed:
                reasons[name] = self._failed[name][2]
            elif name in self.refused or not self._served:
                reasons[name] = "its files are still changing."
        for name, why in reasons.items():
            if self.refused.get(name) != why and self._served:
                _log.warning("Passed over version %s: %s", name, why)
        if stale and self._served and not self.stale:
            _log.warning("No version in %s loads, so %s stays.", self._folder, self._served[0])
        self.refused, self.stale = reasons, stale  # Replaced whole, since another thread reads it.

    def _take(self, path: Path, stamp: Stamp) -> bool:
        tried, when, _ = self._failed.get(path.name, (None, 0.0, ""))
        if tried == stamp and time.monotonic() < when + RETRY_SECONDS:
            return False
        try:
            version = Version.ready(self._load(path), self._deltas, int(path.name))
        except Exception as error:  # Whatever is wrong with it, another still serves.
            self._failed[path.name] = stamp, time.monotonic(), str(error)
            return False
        self._failed.pop(path.name, None)
        if self._served:
            _announce(self.current, version)
            self._retired.add(self.current.model.runner)
        self.current, self._served = version, (path.name, stamp)
        return True


def open_versions(folder: Path, load: Load, deltas: Path | None) -> OneVersion:
    """`folder` is a run, an export, or a folder of versions."""
    alone = _is_model(folder) or not _numbered(folder)
    if deltas or not alone:  # The next model may need it, and should not have to wait.
        load_interpreter()
    if alone:
        return OneVersion(Version.ready(load(folder), deltas))
    return Versions(folder, load, deltas)


def _announce(old: Version, new: Version) -> None:
    _log.info("Now serving %s", new)
    if added := sorted(_required(new.model) - _required(old.model)):
        _log.warning("Version %s needs fields that requests may lack: %s", new.number, added)


def _required(model: ServedModel) -> set[str]:
    encoder = model.encoder
    supplied = encoder.context.supplied if encoder.context else ()
    return set(encoder.inputs) - {*encoder.schema.optional, *supplied}


def _is_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / IN_RUN / MANIFEST).is_file()


def _numbered(folder: Path) -> list[Path]:
    """The highest first."""
    found = (path for path in folder.glob("*") if _NUMBER.fullmatch(path.name))
    return sorted(found, key=lambda path: (int(path.name), path.name), reverse=True)


def _misnamed(folder: Path) -> dict[str, str]:
    others = (path for path in folder.glob("[!.]*/") if not _NUMBER.fullmatch(path.name))
    return {path.name: "its name is not a number." for path in others if _is_model(path)}


def _stamp(folder: Path) -> Stamp:
    """What changes when any of a model's files does."""
    try:
        paths = (folder / IN_RUN if (folder / IN_RUN).is_dir() else folder).iterdir()
        files = {path.name: path.stat() for path in paths if path.is_file()}
    except OSError:
        return frozenset()
    return frozenset((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in files.items())
