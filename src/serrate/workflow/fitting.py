"""What each rank does with encoded data: train, then store the model and its results."""

import math
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from serrate.checkpoint.files import read_tensors
from serrate.checkpoint.state import load_state, merge_weights, save_state
from serrate.data.preparation import RARE, Prepared
from serrate.data.summary import is_warning
from serrate.distributed import ranks
from serrate.distributed.launch import process_group
from serrate.metrics import Meter
from serrate.models.base import Spec
from serrate.objectives import Objective
from serrate.objectives.base import Calibration, Course, Exhibit
from serrate.recipe import Recipe
from serrate.serving.folder import WEIGHTS
from serrate.serving.served import ServedModel
from serrate.serving.stored import save_model
from serrate.sparse import Batch
from serrate.storage import atomic, draft_of, remove_drafts
from serrate.training import Hook, Task, Trainer
from serrate.training.console import say
from serrate.training.hooks import BestWeights, Progress, Schedule
from serrate.training.hooks.best import Watcher
from serrate.workflow.assembly import make_hooks, make_model, make_optimizers
from serrate.workflow.continuing import Start
from serrate.workflow.report import write_report
from serrate.workflow.run_folder import RunFolder
from serrate.workflow.scoring import measure, results_of

_CLOSE = 0.05  # Earlier weights that win by a smaller share of the metric may well do so by chance.


@dataclass(frozen=True)
class Job:
    """All that a rank needs, in a form that can be sent to a new process."""

    run: RunFolder
    objective: Objective
    recipe: Recipe  # with its defaults filled in
    spec: Spec
    encoded: Path
    test: Any
    start: Start | None
    device: str
    encoding_seconds: float
    referee: Hook | None = None  # A search's, which stands in the place of the progress.
    trial: bool = False  # Whether to end once validated, with only checkpoints stored.


class _Outcome(NamedTuple):
    task: Task
    evaluations: dict[str, Meter]
    calibration: Calibration
    notes: list[str]
    trained_at: float
    slices: Sequence[Exhibit]


def fit(job: Job) -> dict[str, Any]:
    # The run is seeded, but its caller's random numbers should not be.
    with process_group(job.device) as device, torch.random.fork_rng([]):
        prepared, training = job.objective.reopen(job.encoded), job.recipe.training
        assert training.epochs
        model = make_model(job.recipe, job.spec, prepared.encoder, device)
        trainer = _make_trainer(job, model, device, prepared)
        if job.start and job.start.load:
            like_row = job.objective.new_rows_like if training.keep_earlier else None
            with ranks.together():
                load_state(
                    job.start.run.state, model, trainer.optimizers, grow=True, like_row=like_row
                )
        notes = job.start.warnings() if job.start else []
        if ranks.rank() == 0 and not job.trial:
            print(prepared.summary, *notes, "", _describe(job, device), sep="\n", flush=True)

        train, valid = job.objective.loaders(job.recipe, prepared, ranks.rank(), ranks.world_size())
        task = trainer.fit(train, valid, training.epochs)
        course, closing = _course_of(task), training.learn_held_out and prepared.whole is not None
        notes += job.start.verdicts(task.history[0], course, bool(closing)) if job.start else []

        started, evaluations, calibration = perf_counter(), {}, Calibration({}, [])
        score, slices = partial(_score, trainer), list[Exhibit]()
        if valid is not None:
            if training.calibrate:
                calibration = job.objective.calibrate(job.spec, model, prepared, score, None)
            with _calibrated(model, calibration):
                evaluations["valid"] = job.objective.metrics(prepared.encoder)
                score(valid, evaluations["valid"])
                if job.trial:
                    values = evaluations["valid"].compute(quiet=True)
                    return {
                        "valid": values,
                        "history": task.history,
                        "stop_reason": task.stop_reason,
                    }
                slices += job.objective.exhibit_slices(prepared, score)
        if closing:
            _learn_held_out(job, prepared, trainer, course)
            if calibration.buffers:
                calibration = job.objective.calibrate(job.spec, model, prepared, score, calibration)
        ranks.on_first_rank(job.run.clear_state)
        save_state(job.run.state, model, trainer.optimizers)  # The next day learns uncalibrated.
        notes += calibration.notes
        outcome = _Outcome(task, evaluations, calibration, notes, started, slices)
        return ranks.on_first_rank(lambda: _finish(job, prepared, outcome))


def _chooser(task: Task) -> BestWeights | None:
    return next((hook for hook in task.hooks if isinstance(hook, BestWeights)), None)


def _course_of(task: Task) -> Course:
    epochs, chooser = {each["step"]: 1 + each["epoch"] for each in task.history}, _chooser(task)
    if not chooser or chooser.best.step != 0:
        kept = epochs[(chooser and chooser.best.step) or task.step]
        return Course(task.step, epochs[task.step], kept, harmful=False)
    judged = [
        each.get(chooser.metric, math.nan) for each in task.history if each["phase"] == "valid"
    ]
    close = any(math.isclose(value, judged[0], rel_tol=_CLOSE) for value in judged[1:])
    return Course(task.step, epochs[task.step], 0, harmful=not close)


def _score(trainer: Trainer, batches: Iterable[Batch], meter: Meter) -> None:
    trainer.metrics = meter
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        trainer.evaluate(batches)  # `results_of` says why a metric is undefined.


@contextmanager
def _calibrated(model: nn.Module, calibration: Calibration) -> Iterator[None]:
    plain = {name: model.get_buffer(name).clone() for name in calibration.buffers}
    for name, values in calibration.buffers.items():
        model.get_buffer(name).copy_(values)
    yield
    for name, values in plain.items():
        model.get_buffer(name).copy_(values)


def _learn_held_out(job: Job, prepared: Prepared, trainer: Trainer, course: Course) -> None:
    """Some more epochs, at a rate that falls to nothing. A resumed run repeats them whole."""
    share = ranks.rank(), ranks.world_size()
    closing = job.objective.closing(job.recipe, prepared, course, *share)
    for group in trainer.optimizers[-1].param_groups:
        group["initial_lr"] = closing.dense_share * group.get("initial_lr", group["lr"])
    say("learning what was held out")
    torch.manual_seed(job.recipe.training.seed + ranks.rank())
    trainer.hooks, trainer.evaluate_every = [Schedule("linear"), Progress()], None
    trainer.fit(closing.batches, epochs=closing.epochs)


def _make_trainer(job: Job, model: nn.Module, device: torch.device, data: Prepared) -> Trainer:
    training = job.recipe.training
    hooks = make_hooks(job.objective, job.recipe, job.run, data.valid is not None, bool(job.start))
    hooks = [(job.referee or hook) if isinstance(hook, Progress) else hook for hook in hooks]
    watched = [hook.metric for hook in hooks if isinstance(hook, Watcher)]
    return Trainer(
        job.spec.with_loss(model).to(device),
        make_optimizers(job.recipe, model),
        hooks,
        metrics=job.objective.metrics(data.encoder, watched),
        evaluate_every=training.evaluate_every,
        evaluate_first=bool(job.start and training.keep_earlier),
        ahead=training.ahead,
        device=device,
        accumulate=training.accumulate,
        clip_norm=training.clip_norm,
        autocast=torch.bfloat16 if training.precision == "bf16" else None,
    )


def _describe(job: Job, device: torch.device) -> str:
    model, training = job.recipe.model, job.recipe.training
    where = device.type + f" with {ranks.world_size()} workers" * (ranks.world_size() > 1)
    return (
        f"training {Path(job.spec.model).name} of width {model.width} on {where}, in batches of"
        f" {training.batch_size:,}; every setting is in {job.run.path / 'recipe.toml'}"
    )


def _finish(job: Job, prepared: Prepared, outcome: _Outcome) -> dict[str, Any]:
    """Store the model before reading the test data, so that a fault in those loses nothing."""
    run, summary = job.run, prepared.summary
    task, evaluations, calibration, notes, started, slices = outcome
    if (prepared.folder / RARE).exists():
        with atomic(run.state / RARE) as draft:
            shutil.copyfile(prepared.folder / RARE, draft)
    weights = draft_of(run.path / WEIGHTS)
    merge_weights(run.state, weights)
    save_model(
        run.path, job.spec, prepared.encoder, {**read_tensors(weights), **calibration.buffers}
    )
    remove_drafts(run.path)

    chooser = _chooser(task)
    best, notes = chooser.best.step if chooser else None, [*summary.notes, *notes]
    results: dict[str, Any] = {"steps": task.step, "best_step": best}
    if job.start:
        results["moved"] = job.start.moved
    if "valid" in evaluations:
        results["valid"] = results_of(evaluations["valid"], summary.valid_rows)
    if job.test is not None:
        model = ServedModel.load(run.path, trust_code=True)
        model.runner.encoder = job.objective.with_test(model.encoder, job.test, job.recipe.data)
        tested = measure(model, job.test, job.recipe.data)
        evaluations["test"] = tested.metrics
        results["test"] = results_of(tested.metrics, tested.rows)

    exhibits = [*job.objective.exhibits(evaluations), *slices]
    try:
        runner = ServedModel.load(run.path, trust_code=True, verify=False).runner
        exhibits += job.objective.exhibit_model(runner, prepared)
    except Exception as error:  # A user's class may not run here, and pictures are not worth a run.
        notes.append(f"Warning: the report has no explanations: {error}")
    write_report(
        run.report,
        title=run.path.resolve().name,
        log=run.log,
        evaluations=evaluations,
        exhibits=exhibits,
        features=summary.columns,
        notes=notes,
        seconds={"encoding": job.encoding_seconds, "finishing": perf_counter() - started},
        facts={
            "model": Path(job.spec.model).name,
            "training rows": f"{summary.train_rows:,}",
            "batch size": f"{job.recipe.training.batch_size:,}",
            "workers": str(ranks.world_size()),
        },
        best_step=best,
    )
    run.finish(results)
    # The epochs have pushed the first warnings off the screen.
    for note in [*calibration.notes, *filter(is_warning, notes)]:
        say(note)
    return results
