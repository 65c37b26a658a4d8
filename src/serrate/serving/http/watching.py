"""What a running server takes up: deltas dropped into a folder, and fresh events or rows."""

import logging
import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from serrate.errors import SerrateError
from serrate.serving.deltas import read_delta
from serrate.serving.folder import DELTA
from serrate.serving.pinning import shared
from serrate.serving.served import ServedModel, stamp_of

Step = tuple[str, str]  # the fingerprints before and after a delta

LOOK_SECONDS = 1.0  # A file is read once it is the same at two looks.

_CONFLICT = (
    "two deltas start from model {} and lead to different models, so servers may disagree. Remove"
    " one, and restart any server that applied it."
)
_log = logging.getLogger(__name__)


class FileWatcher:
    """Reads the files of `--users`, `--items` and `--history` again when they have changed."""

    def __init__(self, model: ServedModel) -> None:
        self.model, self._next = model, 0.0
        self._tried = {name: stamp for name, (_, stamp) in model.given.items()}
        self._seen = dict(self._tried)
        self.refused: dict[str, str] = {}  # the reason for each, while what it held before serves

    def catch_up(self) -> None:
        if time.monotonic() < self._next:
            return
        refused = dict(self.refused)
        for name, (files, _) in self.model.given.items():
            stamp = None
            try:
                stamp = stamp_of(files)
                if stamp == self._seen[name] != self._tried[name]:
                    self._tried[name] = stamp
                    self.model.use(**{name: files})
                    refused.pop(name, None)
                    _log.info("Read --%s again.", name)
            except Exception as error:  # Whatever is wrong with it, the model in hand still serves.
                refused[name], self._tried[name] = str(error), stamp
                if refused[name] != self.refused.get(name):
                    _log.warning("Kept the former --%s: %s", name, error)
            self._seen[name] = stamp
        self.refused, self._next = refused, time.monotonic() + LOOK_SECONDS


class DeltaWatcher:
    """Applies each subfolder once, as soon as the model is its base, whatever their names.

    Deltas that lead to two last models are a `conflict`: which one a server took would depend on
    when it looked. It then stops at the fork, and says so even if it has passed it.
    """

    def __init__(self, model: ServedModel, folder: Path) -> None:
        if not folder.is_dir():
            raise SerrateError(f"{folder} is not a folder. Create it, and export deltas into it.")
        self._model, self._folder = model, folder
        self._tried: dict[str, object] = {}  # the model, and the delta's files, at the last try
        self._applied: dict[str, object] = {}  # its files then: a name may be used again
        self._start = model.fingerprint
        self._taken: set[Step] = set()
        self.applied, self.conflict = 0, ""
        self.refused: dict[str, str] = {}  # the reason for each

    def catch_up(self) -> None:
        steps = {delta: _step_of(delta) for delta in sorted(self._folder.glob("[!.]*/"))}
        forks = _forks(self._start, {*filter(None, steps.values()), *self._taken})
        rivals = [delta.name for delta, step in steps.items() if step and step[0] in forks]
        reasons = {name: why for name, why in self.refused.items() if why != self.conflict}
        self.conflict = _CONFLICT.format(", ".join(sorted(forks))) if forks else ""
        reasons |= dict.fromkeys(rivals, self.conflict)
        while sum(self._try(delta, reasons) for delta in steps if delta.name not in rivals):
            pass
        refused = {name: why for name, why in reasons.items() if (self._folder / name).exists()}
        for name, why in refused.items():
            if name not in self.refused:
                _log.warning("Refused delta %s: %s", name, why)
        self.refused = refused  # Replaced whole, since another thread reads it.

    def _try(self, delta: Path, reasons: dict[str, str]) -> bool:
        name = delta.name
        try:
            # A delta that is still being copied is tried again when its files have changed.
            files = {(each.name, each.stat().st_mtime_ns) for each in delta.iterdir()}
            attempt = self._model.fingerprint, files
            if self._applied.get(name) == files or self._tried.get(name) == attempt:
                return False
            self._tried[name] = attempt
            self._model.apply(delta)
            self._model.encoder.move_to(shared)
        except Exception as error:  # Whatever is wrong with it, the model in hand still serves.
            reasons[name] = str(error)
            return False
        reasons.pop(name, None)
        self._applied[name] = files
        self._taken.add((attempt[0], self._model.fingerprint))
        self.applied += 1
        _log.info("Applied delta %s: the model is now %s", name, self._model.fingerprint)
        return True


def _step_of(delta: Path) -> Step | None:
    try:
        return _read_step(delta, (delta / DELTA).stat().st_ctime_ns)
    except (OSError, SerrateError, KeyError, TypeError):  # Trying to apply it will say why.
        return None


@lru_cache(4096)
def _read_step(delta: Path, changed: int) -> Step:
    fields = read_delta(delta)["delta"]
    return str(fields["base"]), str(fields["fingerprint"])


def _forks(start: str, steps: set[Step]) -> set[str]:
    """The models at which the ways from `start` part, unless they all end at one model."""
    onward, reached = defaultdict[str, set[str]](set), [start]
    for base, result in steps:
        onward[base] |= {result} - {base}
    for model in reached:
        reached += onward[model].difference(reached)
    if sum(not onward[model] for model in reached) < 2:
        return set()
    return {model for model in reached if len(onward[model]) > 1}
