"""A search for a run's settings, on Optuna.

A trial is a run in `trial-N/` that ends once it is validated. The best one's checkpoints then move
up, and the run finishes from them, so nothing is trained twice and only the winner sees test data.
`tuning.json` lists the trials, and each proposal follows from it and the seed alone.
"""

import math
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.metrics.metrics import direction_of
from serrate.objectives.base import Knob
from serrate.recipe import overlay, parse_recipe, read_recipe
from serrate.storage import read_record, write_record
from serrate.training import Hook, Task
from serrate.training.console import say, show
from serrate.workflow.assembly import describe_model
from serrate.workflow.fitting import Job
from serrate.workflow.run_folder import RunFolder
from serrate.workflow.training import train

VERSION = 1
Record = dict[str, Any]

_FINISHING, _FINISHING_STEPS = 0.3, 200  # kept to finish a run: of its time, or of a short one's
_RANDOM_TRIALS, _FEW_ROWS = 6, 1000
_PRUNED, _LATE = "it trails the median trial", "the search's time is up"


def tune(
    data: Any,
    out: str | os.PathLike[str],
    *,
    minutes: float = 10,
    trials: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Do what `serrate tune` does. The `options` and the results are those of `train`."""
    if not 0 < minutes < math.inf or (trials is not None and trials < 1):
        raise SerrateError("a search needs --minutes above 0, and --trials of 1 or more.")
    try:
        import optuna
    except ImportError:
        raise SerrateError("tuning needs Optuna: pip install 'serrate[tune]'.") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    fixed = read_recipe(options.get("recipe")).given()
    search = _Search(optuna, fixed, 60 * minutes, trials or math.inf, time.time())
    return train(data, out, **options, search=search)


@dataclass
class Referee(Hook):
    """Stops a trial that trails the others, or at the `deadline`.

    The first has its `seconds` from its first step on: compiling should not cost it the search.
    """

    trial: Any = None  # Optuna's
    metric: str = ""
    deadline: float = math.inf
    seconds: float = 0.0

    def on_step(self, task: Task) -> None:
        if self.seconds:
            self.deadline, self.seconds = time.time() + self.seconds, 0.0
        if time.time() > self.deadline:
            task.stop(_LATE)

    def on_phase_end(self, task: Task) -> None:
        if self.trial and task.judging and not task.stop_reason:
            curve = _curve(task.history, self.metric)
            self.trial.report(curve[-1], len(curve))
            show(f"trial {self.trial.number}, step {task.step:,}: {self.metric} {curve[-1]:.4f}")
            if self.trial.should_prune():
                task.stop(_PRUNED)


@dataclass
class _Search:
    optuna: Any
    fixed: Record  # what the user set
    seconds: float
    most: float
    started: float

    def __call__(self, job: Job, fit: Callable[[Job], Record]) -> Record:
        self._job, path = job, job.run.trials
        self._prepared = prepared = job.objective.reopen(job.encoded)
        self._knobs = knobs = self._free_knobs()
        if ranks.in_group():
            raise SerrateError("tune starts its own workers. Use --workers, not torchrun.")
        if prepared.valid is None:
            raise SerrateError("tune needs validation rows. Give --valid, or more data.")
        if not knobs and not path.exists():
            raise SerrateError("the recipe fixes all that tune would search. Leave some keys out.")
        measured = job.objective.metrics(prepared.encoder).compute(quiet=True)
        self._gates = [name for name in job.objective.gates if name in measured]
        if (named := _at(self.fixed, "training.metric")) in measured:
            self._gates = [named]

        record = read_record(path, "tuning", VERSION) if path.exists() else {}
        self._trials: list[Record] = record.get("trials", [])
        self._end = self.started + self.seconds - sum(each["seconds"] for each in self._trials)
        if not record.get("over"):
            self._save(over=False)
            say(f"{prepared.summary}\n\nsearching {', '.join(knobs)} for the best {self._gates[0]}")
            while not self._trials or self._may_go_on():
                self._trials.append(self._try(fit))
                self._save(over=False)
                self._tidy()
            self._save(over=True)
        return self._finish(fit)

    def _free_knobs(self) -> dict[str, Knob]:
        """A continued run keeps its model."""
        recipe = self._job.recipe
        return {
            key: knob
            for key, knob in self._job.objective.search_space(recipe).items()
            if _at(self.fixed, key) is None and _at(recipe.given(), key, knob.unset) is not None
            if not (self._job.start and key.startswith("model."))
        }

    def _may_go_on(self) -> bool:
        left = self._end - time.time() - self._finishing()
        quickest = min(each["seconds"] for each in self._trials if each["state"] != "failed")
        return len(self._trials) < self.most and left > min(quickest, self.seconds / 10)

    def _finishing(self) -> float:
        best = self._best()
        return float(best["seconds"] * min(max(_FINISHING, _FINISHING_STEPS / best["steps"]), 1))

    def _try(self, fit: Callable[[Job], Record]) -> Record:
        number, began, metric = len(self._trials), time.time(), self._gates[0]
        trial, left = self._ask(), self._end - began
        defaults = self._job.recipe.given()
        settings = {
            key: knob.turned(_at(defaults, key, knob.unset), trial.params[key])
            for key, knob in self._knobs.items()
            if number
        }
        referee = Referee(trial, metric, seconds=self.seconds / (1 + _FINISHING))
        if number:
            kept = max(self._finishing(), left * _FINISHING / (1 + _FINISHING))
            referee = Referee(trial, metric, self._end - kept)
        record = {"number": number, "params": trial.params, "settings": settings}
        try:
            found = fit(self._job_for(settings, self._folder(number), referee, trial=True))
            state = {_PRUNED: "pruned", _LATE: "cut short"}.get(found["stop_reason"], "complete")
            values = {name: found["valid"].get(name, math.nan) for name in self._gates}
            if not math.isfinite(values[metric]):
                raise SerrateError(f"{metric} is undefined on the validation rows. Give more.")
            curve, told = _curve(found["history"], metric), _describe(values)
            record |= {"state": state, "steps": found["history"][-1]["step"]}
            record |= {"valid": _finite(values), "curve": list(filter(math.isfinite, curve))}
        except SerrateError as error:  # Such as a rate at which the loss overflows.
            if isinstance(error.__cause__ or error, OSError):
                raise
            if not number:  # There is nothing to resume, so leave no trace.
                shutil.rmtree(self._folder(number).path, ignore_errors=True)
                self._job.run.trials.unlink()
                raise
            record, told = record | {"state": "failed"}, str(error)
        record["seconds"] = round(time.time() - began, 3)
        best = "; the best so far" * (number > 0 and self._best(record) is record)
        name = f"trial {number}" + " (the defaults)" * (not number)
        say(f"{name}, {record['state']} in {record['seconds']:.1f} s: {told}{best}")
        return record

    def _ask(self) -> Any:
        optuna, number, metric = self.optuna, len(self._trials), self._gates[0]
        kinds, states, space = optuna.distributions, optuna.trial.TrialState, {}
        for key, (how, low, high, _) in self._knobs.items():
            kind = kinds.IntDistribution if how == "doublings" else kinds.FloatDistribution
            space[key] = kind(low, high, log=how == "times")
        seed = (self._job.recipe.training.seed + 1000 * number) % 2**32
        patience = len(self._trials[0]["curve"]) // 3 if number else 0
        study = optuna.create_study(
            direction="maximize" if self._sign(metric) > 0 else "minimize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
            pruner=optuna.pruners.MedianPruner(2, max(patience, 2)),
        )
        for each in self._trials:
            state = {"complete": states.COMPLETE, "pruned": states.PRUNED}.get(each["state"])
            study.add_trial(
                optuna.trial.create_trial(
                    state=states.FAIL if state is None else state,
                    value=None if state is None else each["valid"][metric],
                    params=each["params"],
                    distributions=space,
                    intermediate_values=dict(enumerate(each.get("curve", ()), 1)),
                )
            )
        if not number:
            study.enqueue_trial(
                {key: int(knob.how == "times") for key, knob in self._knobs.items()}
            )
        return study.ask(space)

    def _best(self, *further: Record) -> Record:
        """By the first gate, of the whole trials that are as good as the defaults in all."""
        first, *others = [*self._trials, *further]
        metric = self._gates[0]
        fair = [
            each
            for each in others
            if each["state"] == "complete"
            and all(
                self._sign(name) * (each["valid"].get(name, math.nan) - value) >= 0
                for name, value in first["valid"].items()
            )
        ]
        return max([first, *fair], key=lambda each: self._sign(metric) * each["valid"][metric])

    def _finish(self, fit: Callable[[Job], Record]) -> Record:
        first, best, run = self._trials[0], self._best(), self._job.run
        self._tidy()
        if (folder := self._folder(best["number"]).path).exists():
            for entry in folder.iterdir():
                entry.replace(run.path / entry.name)
            folder.rmdir()
        job = self._job_for(best["settings"], run, Referee(), trial=False)
        run.revise(job.recipe)
        results = fit(job)
        changes = "".join(f"\n  {key} = {value}" for key, value in best["settings"].items())
        say(
            f"\nOf {len(self._trials)} trials, trial {best['number']} is kept. It has"
            f" {_describe(best['valid'])} on the validation rows, where the defaults have"
            f" {_describe(first['valid'])}.{changes}"
        )
        if best["state"] != "complete":
            say(
                "Warning: the time ran out before the defaults had finished, so this model is less"
                " trained than its recipe would leave it. Give more --minutes."
            )
        if best is not first and (rows := self._prepared.summary.valid_rows) < _FEW_ROWS:
            say(f"Warning: a gain on {rows:,} validation rows may well be chance. Give more.")
        return results

    def _job_for(self, settings: Record, run: RunFolder, referee: Referee, trial: bool) -> Job:
        job, keys, spec = self._job, self._job.recipe.given(), self._job.spec
        for key, value in settings.items():
            keys = overlay(keys, reduce(lambda own, part: {part: own}, key.split(".")[::-1], value))
        recipe = parse_recipe(keys, "the trial's recipe")
        if not job.start:
            spec = describe_model(job.objective, recipe, self._prepared.encoder, None)
        start = job.start and replace(job.start, load=trial and not run.has_progress)
        return replace(
            job, run=run, recipe=recipe, spec=spec, start=start, referee=referee, trial=trial
        )

    def _sign(self, metric: str) -> int:
        mode = self._job.objective.modes.get(metric.partition("/")[0].partition("@")[0])
        return 1 if (mode or direction_of(metric)) == "max" else -1

    def _folder(self, number: int) -> RunFolder:
        return RunFolder(self._job.run.path / f"trial-{number}")

    def _tidy(self) -> None:
        """Only the best trial's checkpoints are kept. One more may have been interrupted."""
        for number in {*range(len(self._trials) + 1)} - {self._best()["number"]}:
            shutil.rmtree(self._folder(number).path, ignore_errors=True)

    def _save(self, over: bool) -> None:
        best = self._best()["number"] if self._trials else None
        fields = {"metric": self._gates[0], "over": over, "best": best, "trials": self._trials}
        write_record(self._job.run.trials, "tuning", VERSION, fields, sealed=True)


def _at(keys: Mapping[str, Any], dotted: str, unset: Any = None) -> Any:
    *sections, key = dotted.split(".")
    return reduce(lambda own, part: own.get(part, {}), sections, keys).get(key, unset)


def _curve(history: list[Record], metric: str) -> list[float]:
    return [each.get(metric, math.nan) for each in history if each["phase"] == "valid"]


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}


def _describe(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in values.items())
