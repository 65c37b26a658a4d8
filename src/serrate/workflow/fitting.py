"""What each rank does with encoded data: train, then store the model and its results."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn

from serrate.checkpoint.files import read_tensors
from serrate.checkpoint.state import load_state, merge_weights, save_state
from serrate.data.preparation import Prepared
from serrate.data.summary import is_warning
from serrate.distributed import ranks
from serrate.distributed.launch import process_group
from serrate.metrics import Meter
from serrate.models.base import Spec
from serrate.objectives import Objective
from serrate.recipe import Recipe
from serrate.serving.served import ServedModel
from serrate.serving.stored import WEIGHTS, save_model
from serrate.storage import draft_of, remove_drafts
from serrate.training import Task, Trainer
from serrate.training.console import say
from serrate.training.hooks import BestWeights, Progress, Schedule
from serrate.training.hooks.best import Watcher
from serrate.workflow.assembly import make_hooks, make_model, make_optimizers
from serrate.workflow.report import write_report
from serrate.workflow.run_folder import RunFolder
from serrate.workflow.scoring import measure, results_of

_CLOSING_SHARE, _CLOSING_STEPS = 0.15, 200  # of a run's own length, and the least for a short one


@dataclass(frozen=True)
class Job:
    """All that a rank needs, in a form that can be sent to a new process."""

    run: RunFolder
    objective: Objective
    recipe: Recipe  # with its defaults filled in
    spec: Spec
    encoded: Path
    test: Any
    earlier_state: Path | None
    device: str
    encoding_seconds: float


def fit(job: Job) -> dict[str, Any]:
    # The run is seeded, but its caller's random numbers should not be.
    with process_group(job.device) as device, torch.random.fork_rng([]):
        prepared, training = job.objective.reopen(job.encoded), job.recipe.training
        assert training.epochs
        model = make_model(job.recipe, job.spec, prepared.encoder, device)
        trainer = _make_trainer(job, model, device, prepared)
        if job.earlier_state:
            with ranks.together():
                load_state(job.earlier_state, model, trainer.optimizers, grow=True)
        if ranks.rank() == 0:
            print(prepared.summary, "", _describe(job, device), sep="\n", flush=True)

        train, valid = job.objective.loaders(job.recipe, prepared, ranks.rank(), ranks.world_size())
        task = trainer.fit(train, valid, training.epochs)

        started, evaluations = perf_counter(), {}
        if valid is not None:
            trainer.metrics = evaluations["valid"] = job.objective.metrics(prepared.encoder)
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                trainer.evaluate(valid)  # `results_of` says why a metric is undefined.
        _learn_held_out(job, prepared, trainer, task)
        ranks.on_first_rank(job.run.clear_state)
        save_state(job.run.state, model, trainer.optimizers)
        return ranks.on_first_rank(lambda: _finish(job, prepared, task, evaluations, started))


def _learn_held_out(job: Job, prepared: Prepared, trainer: Trainer, task: Task) -> None:
    """Some more epochs, at a rate that falls to nothing. A resumed run repeats them whole."""
    batches = job.objective.closing(job.recipe, prepared, ranks.rank(), ranks.world_size())
    if batches is not None:
        say("learning what was held out, with the rest")
        torch.manual_seed(job.recipe.training.seed + ranks.rank())
        trainer.hooks, trainer.evaluate_every = [Schedule("linear"), Progress()], None
        share = min(max(_CLOSING_SHARE, _CLOSING_STEPS / task.step), 1)
        trainer.fit(batches, epochs=math.ceil(share * (1 + task.history[-1]["epoch"])))


def _make_trainer(job: Job, model: nn.Module, device: torch.device, data: Prepared) -> Trainer:
    training = job.recipe.training
    hooks = make_hooks(job.objective, job.recipe, job.run, validating=data.valid is not None)
    watched = [hook.metric for hook in hooks if isinstance(hook, Watcher)]
    return Trainer(
        job.spec.with_loss(model).to(device),
        make_optimizers(job.recipe, model),
        hooks,
        metrics=job.objective.metrics(data.encoder, watched),
        evaluate_every=training.evaluate_every,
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


def _finish(
    job: Job, prepared: Prepared, task: Task, evaluations: dict[str, Meter], started: float
) -> dict[str, Any]:
    """Store the model before reading the test data, so that a fault in those loses nothing."""
    run, summary = job.run, prepared.summary
    weights = draft_of(run.path / WEIGHTS)
    merge_weights(run.state, weights)
    spec = job.objective.settle(job.spec, evaluations.get("valid"))
    save_model(run.path, spec, prepared.encoder, read_tensors(weights))
    remove_drafts(run.path)

    best = next((hook.best.step for hook in task.hooks if isinstance(hook, BestWeights)), None)
    results: dict[str, Any] = {"steps": task.step, "best_step": best}
    if "valid" in evaluations:
        results["valid"] = results_of(evaluations["valid"], summary.valid_rows)
    if job.test is not None:
        model = ServedModel.load(run.path, trust_code=True)
        model.runner.encoder = job.objective.with_test(model.encoder, job.test, job.recipe.data)
        tested = measure(model, job.test, job.recipe.data)
        evaluations["test"], results["test"] = (
            tested.metrics,
            results_of(tested.metrics, tested.rows),
        )

    write_report(
        run.report,
        title=run.path.resolve().name,
        log=run.log,
        evaluations=evaluations,
        exhibits=job.objective.exhibits(evaluations),
        features=summary.columns,
        notes=summary.notes,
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
    for note in filter(is_warning, summary.notes):  # The epochs have pushed them off the screen.
        say(note)
    return results
