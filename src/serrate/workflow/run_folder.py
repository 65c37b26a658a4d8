"""The folder that a run fills.

run.json        the settings that were asked for, what they came to, and the data's digests and
                profile
recipe.toml     the settings with every default filled in, to read or to reuse
log.jsonl
tuning.json     the trials, if `tune` made the run
checkpoints/    for --resume
state/          the final weights with the optimizers' state and rare ids' counts, for --from
model/          what scoring and exports read
report.html
metrics.json    written last, so it marks a finished run
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from serrate.checkpoint import index
from serrate.checkpoint.state import remove_state
from serrate.errors import SerrateError
from serrate.recipe import Recipe, overlay, parse_recipe
from serrate.serving.folder import IN_RUN
from serrate.serving.stored import require_only_model
from serrate.storage import (
    DRAFT,
    LOCK,
    atomic,
    lock_folder,
    read_record,
    remove_drafts,
    remove_files,
    write_record,
)
from serrate.training.checkpoints import numbered
from serrate.training.settings import require_same

VERSION = 1
EARLIER_DIGEST = "the digest of the run given to --from"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log, self.report = path / "log.jsonl", path / "report.html"
        self.checkpoints, self.state = path / "checkpoints", path / "state"
        self.trials = path / "tuning.json"

    @property
    def started(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def finished(self) -> bool:
        return self.started and (self.path / "metrics.json").is_file()

    @property
    def has_progress(self) -> bool:
        """Whether there is anything to resume, or to lose."""
        return self.finished or self.trials.exists() or bool(numbered(self.checkpoints))

    @property
    def continued(self) -> bool:
        """Whether it started from an earlier run."""
        return EARLIER_DIGEST in self._read("run", "inputs")[0]

    @property
    def profile(self) -> dict[str, Any] | None:
        """Of its training data. The first release stored none."""
        return read_record(self.path / "run.json", "run", VERSION).get("profile")

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Lock the folder. A new run that fails with nothing saved leaves no trace."""
        self._check_usable()
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        with lock_folder(self.path):
            new = not self.started
            if not new and not resume:
                advice = (
                    "Choose another --out" if self.finished else "Add --resume to go on with it"
                )
                raise SerrateError(f"{self.path} already holds a run. {advice}, or delete it.")
            if not self.finished:
                require_only_model(self.path / IN_RUN)
            remove_drafts(self.path)
            try:
                yield
            except BaseException:
                if new and not self.has_progress:
                    self._erase(made)
                raise

    def start(
        self, asked: Recipe, resolved: Recipe, inputs: Mapping[str, Any], profile: Mapping[str, Any]
    ) -> None:
        asked, resolved = (with_rules(each, each.data.rules) for each in (asked, resolved))
        fields = {"asked": asked.given(), "resolved": resolved.given(), "inputs": inputs}
        fields["profile"] = profile
        write_record(self.path / "run.json", "run", VERSION, fields, sealed=True)
        with atomic(self.path / "recipe.toml") as draft:
            draft.write_text(tomli_w.dumps(resolved.given()), encoding="utf-8")

    def revise(self, resolved: Recipe) -> None:
        """Take the settings that a search chose."""
        self.start(self.recipes()[0], resolved, *self._read("run", "inputs", "profile"))

    def recipes(self) -> tuple[Recipe, Recipe]:
        """The settings as they were asked for, and with the defaults filled in."""
        stored = self._read("run", "asked", "resolved")
        asked, resolved = (with_rules(parse_recipe(keys, str(self.path)), 1) for keys in stored)
        return asked, resolved

    def require_same(self, asked: Recipe, inputs: Mapping[str, Any]) -> None:
        """Refuse to resume with other data, or with settings that could change the result."""
        former, resolved = self.recipes()
        # To name a default that the run had anyway changes nothing.
        same = [_deciding(former), _deciding(resolved)]
        saved = _deciding(asked) if _deciding(asked) in same else same[0]
        (saved_inputs,) = self._read("run", "inputs")
        require_same({**saved_inputs, **saved}, {**inputs, **_deciding(asked)}, self.path)

    def clear_state(self) -> None:
        """Remove the final state of a run that was stopped while it finished."""
        if (self.state / index.INDEX).exists():
            read_record(self.state / index.INDEX, "state", index.VERSION)
        remove_state(self.state)

    def finish(self, results: Mapping[str, Any]) -> None:
        write_record(self.path / "metrics.json", "metrics", VERSION, {"results": results})

    def results(self) -> dict[str, Any]:
        return dict(*self._read("metrics", "results"))

    def _read(self, kind: str, *keys: str) -> list[Any]:
        path = self.path / f"{kind}.json"
        record = read_record(path, kind, VERSION)
        if not all(isinstance(record.get(key), dict) for key in keys):
            raise SerrateError(f"{path} is damaged. Restore it from a copy.")
        return [record[key] for key in keys]

    def _check_usable(self) -> None:
        if self.started:
            self._read("run")  # Anyone may have a file of that name.
        if self.started or not self.path.exists():
            return
        if not self.path.is_dir():
            raise SerrateError(f"{self.path} is a file. Give --out a new or empty folder.")
        for entry in self.path.iterdir():
            if not (
                DRAFT.fullmatch(entry.name) or (entry.name == LOCK and not entry.stat().st_size)
            ):
                raise SerrateError(
                    f"{self.path} holds files that are not a run's, such as {entry.name}. Give"
                    " --out a new or empty folder."
                )

    def _erase(self, made: list[Path]) -> None:
        """Remove only our own names: somebody may have put a file here meanwhile."""
        with suppress(OSError):
            remove_drafts(self.path)
            remove_files(self.checkpoints, re.escape(LOCK))
            for name in (self.log.name, "recipe.toml", "run.json", LOCK):
                (self.path / name).unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()


def with_rules(recipe: Recipe, rules: int) -> Recipe:
    """The recipe with these rules for reading data, unless it names its own."""
    return parse_recipe(overlay({"data": {"rules": rules}}, recipe.given()), "the recipe")


def _deciding(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude={"checkpoints"})
