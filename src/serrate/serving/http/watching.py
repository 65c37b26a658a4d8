"""A folder into which deltas are dropped, and from which a running server takes them."""

import logging
from pathlib import Path

from serrate.errors import SerrateError
from serrate.serving.served import ServedModel

_log = logging.getLogger(__name__)


class DeltaWatcher:
    """Applies each subfolder once, as soon as the model is its base, whatever their names."""

    def __init__(self, model: ServedModel, folder: Path) -> None:
        if not folder.is_dir():
            raise SerrateError(f"{folder} is not a folder. Create it, and export deltas into it.")
        self._model, self._folder = model, folder
        self._tried: dict[str, object] = {}  # the model, and the delta's files, at the last try
        self._applied: dict[str, object] = {}  # its files then: a name may be used again
        self.applied = 0
        self.refused: dict[str, str] = {}  # the reason for each

    def catch_up(self) -> None:
        reasons = dict(self.refused)
        while sum(self._try(delta, reasons) for delta in sorted(self._folder.glob("[!.]*/"))):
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
        except Exception as error:  # Whatever is wrong with it, the model in hand still serves.
            reasons[name] = str(error)
            return False
        reasons.pop(name, None)
        self._applied[name] = files
        self.applied += 1
        _log.info("Applied delta %s: the model is now %s", name, self._model.fingerprint)
        return True
