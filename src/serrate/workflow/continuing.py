"""A run that starts from the tables, weights and optimizer state of an earlier one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from serrate.data.drift import Profile
from serrate.data.preparation import RARE
from serrate.data.settings import Reading
from serrate.errors import SerrateError
from serrate.objectives.base import Course
from serrate.recipe import Recipe, overlay, parse_recipe
from serrate.serving.stored import StoredModel
from serrate.workflow.run_folder import RunFolder

# What is said about one day's files and how they are split, and so may differ on the next day.
_OF_THE_FILES = {*Reading.model_fields, "holdout", "split_by"}
# What all rows share is learnt already. At its first rate, one unusual day would overwrite it.
_DENSE_RATE_SHARE = 0.1
_FIXED: dict[str, Any] = {
    "data": True,
    "features": True,
    "model": True,
    "tables": True,
    "optimizer": {"tables": {"name"}, "dense": {"name"}},
}


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    model: StoredModel

    @classmethod
    def open(cls, path: Path, out: Path) -> Self:
        folder = RunFolder(path)
        if out.resolve().is_relative_to(path.resolve()):
            raise SerrateError(f"--from leaves {path} untouched. Give --out a folder outside it.")
        if not folder.finished:
            advice = "Finish it with --resume." if folder.started else "Give the --out of a run."
            raise SerrateError(f"--from needs a finished run, and {path} is not one. {advice}")
        return cls(folder, StoredModel.open(path))

    def inherit(self, recipe: Recipe, trust_code: bool) -> Recipe:
        """Lay `recipe` over the earlier run's. Hooks are not inherited, since they may be code."""
        asked, resolved = self.folder.recipes()
        kept = {k: v for k, v in resolved.given().items() if k in ("model", "tables", "optimizer")}
        former = asked.given() | kept
        former.pop("hooks", None)
        if "lr" in (dense := former["optimizer"]["dense"]) and not self.folder.continued:
            dense["lr"] = float(f"{dense['lr'] * _DENSE_RATE_SHARE:.6g}")
        former["data"] = {k: v for k, v in former["data"].items() if k not in Reading.model_fields}
        if self.model.spec.runs_user_code:
            former["model"]["name"] = recipe.model.name or self._user_class(trust_code)
        merged = parse_recipe(overlay(former, recipe.given()), "the recipe")
        old, new = _fixed(parse_recipe(former, str(self.folder.path))), _fixed(merged)
        for key in new:
            if str(old.get(key)).casefold() != str(new[key]).casefold():
                raise SerrateError(
                    f"--from keeps the features, model and optimizers of {self.folder.path}, where"
                    f" {key} is {old.get(key)!r}, not {new[key]!r}. Leave that setting out, or"
                    " train afresh."
                )
        return merged

    @property
    def batch_size(self) -> int:
        """Smaller batches give larger gradients, beside which the optimizers' sums would vanish."""
        return self.folder.recipes()[1].training.batch_size or 1

    @property
    def rare(self) -> Path | None:
        """Its counts of the values that have no row, if it kept any."""
        return path if (path := self.folder.state / RARE).exists() else None

    @property
    def profile(self) -> Profile:
        """Of a run that stored none, only the labels are known."""
        labels = self.model.encoder.labels
        known = {"rows": math.inf, "missing": 0}
        profiles = {y.name: known | {"mean": y.mean, "deviation": y.std} for y in labels}
        return self.folder.profile or {"profiles": profiles}

    def _user_class(self, trust_code: bool) -> str:
        name = self.model.spec.model
        if not trust_code:
            raise SerrateError(
                f"the model of {self.folder.path} is the class {name!r}, and loading it runs that"
                " code. Name the class in a recipe, or pass --trust-code."
            )
        return f"{self.model.code}:{name.rpartition(':')[2]}" if self.model.code else name


@dataclass(frozen=True)
class Start:
    """What each rank knows of the earlier run."""

    run: RunFolder
    load: bool  # Not if there is a checkpoint to resume.
    moved: dict[str, str]  # How, for each column that did.

    def warnings(self) -> list[str]:
        since = f"has moved since {self.run.path}"
        return [f"Warning: {name!r} {since}: {how}." for name, how in self.moved.items()]

    def verdicts(self, first: dict[str, Any], course: Course, closing: bool) -> Iterator[str]:
        """What came of the earlier weights, whose evaluation is the `first`."""
        earlier = f"the weights of {self.run.path}"
        now, then = first.get("auc"), self.run.results().get("valid", {}).get("auc")
        # Labels that were swapped or shuffled may have their usual rate, but not their usual rows.
        if now is not None and then and now - 0.5 < (then - 0.5) / 3 - 2 / first["rows"] ** 0.5:
            yield (
                f"Warning: {earlier} have an AUC of {now:.3f} on these validation rows, and had"
                f" {then:.3f} on their own. Check the labels."
            )
        if not course.kept_epochs:
            sequel = "and nothing new is learnt"
            if closing:
                rows = "only the held-out rows" if course.harmful else "all the new rows"
                sequel = f"and then learn {rows}, at a falling rate"
            yield (
                f"Warning: the earlier weights won. No step did better on the validation rows than"
                f" {earlier}, so those are kept, {sequel}."
            )


def _fixed(recipe: Recipe) -> dict[str, Any]:
    """The settings that shape the stored state, by dotted name."""
    free: dict[str, Any] = {
        "data": _OF_THE_FILES,
        "tables": {"__all__": {"sharding", "cache_rows"}},
    }
    return _flat(recipe.model_dump(include=_FIXED, exclude=free, exclude_none=True), "")


def _flat(keys: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in keys.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
