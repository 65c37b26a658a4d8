"""From raw data to a finished run folder."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from serrate.data.drift import Profile, compare
from serrate.data.events.context import SIDES
from serrate.data.preparation import side_tables
from serrate.data.sources import expand, fingerprint
from serrate.distributed import ranks
from serrate.distributed.launch import process_group, run_workers
from serrate.errors import SerrateError
from serrate.objectives import Objective, objective_for
from serrate.recipe import Recipe, RecipeSource, overlay, parse_recipe, read_recipe
from serrate.training.console import say
from serrate.workflow.assembly import describe_model
from serrate.workflow.continuing import EarlierRun, Start
from serrate.workflow.fitting import Job, fit
from serrate.workflow.run_folder import EARLIER_DIGEST, RunFolder, with_rules

_SWITCHES = "learn_held_out", "calibrate", "keep_earlier", "carry_counts"
_JUDGES = 100  # Fewer held-out rows would throw a day away by chance.


def train(
    data: Any,
    out: str | os.PathLike[str],
    *,
    label: str | list[str] | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    users: Any = None,
    items: Any = None,
    valid: Any = None,
    test: Any = None,
    recipe: RecipeSource = None,
    workers: int = 1,
    device: str = "auto",
    resume: bool = False,
    start_from: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    search: Callable[[Job, Any], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """Do what `serrate train` does, and return the results that it stores in `metrics.json`.

    `data`, `valid`, `test`, `users` and `items` are each a path, a URI, a glob, a data frame or an
    Arrow stream, or a list of them. `recipe` is a TOML file, or a dict of the same shape.
    `search` is for `tune`, and is given the job and what runs one.
    """
    columns = {"label": label, "user": user, "item": item, "time": time}
    asked, run = read_recipe(recipe, {"data": columns}), RunFolder(Path(out))
    tables, asked = side_tables(asked.data, users, items), _without_files(asked)
    earlier = None if start_from is None else EarlierRun.open(Path(start_from), run.path)
    if earlier:
        asked = earlier.inherit(asked, trust_code)
    objective = objective_for(asked)
    if asked.model.name:
        objective.find_model(asked.model.name)  # A misspelt name should not wait for the data.

    with process_group(device), _claimed(run, resume):
        if ranks.in_group() and workers != 1:
            raise SerrateError("torchrun has started the workers already. Leave out --workers.")
        with ranks.together():
            if resuming := run.has_progress:
                asked = with_rules(asked, run.recipes()[1].data.rules)
            rules = asked.data.rules  # A stream may come only once, and a folder may change.
            data, valid, test = (x if x is None else expand(x, rules) for x in (data, valid, test))
            inputs = _digests(data, valid, tables, asked, earlier)
            if resuming:
                run.require_same(asked, inputs)
        first, *others = ranks.gather((inputs, run.finished))
        if any(other != first for other in others):
            raise SerrateError(
                "the ranks see different data, or different run folders. Give every host the same"
                " files, and an --out on a file system that they share."
            )
        if run.finished:
            say(f"{run.path} is finished already: there is nothing to resume.")
            return run.results()
        if run.has_progress and run.trials.exists() != bool(search):
            command = "train" if search else "tune"
            raise SerrateError(f"serrate {command} began {run.path}. Resume it with that command.")
        with ranks.together():  # Hosts need not share a cache, so each encodes for itself.
            job, profile = _plan(run, objective, asked, data, valid, test, tables, earlier, device)
        if not resuming:
            ranks.on_first_rank(lambda: run.start(asked, job.recipe, inputs, profile))
        work = fit if workers == 1 else partial(run_workers, fit, workers, device=device)
        return search(job, work) if search else work(job)


@contextmanager
def _claimed(run: RunFolder, resume: bool) -> Iterator[None]:
    with ExitStack() as held:
        ranks.on_first_rank(lambda: held.enter_context(run.claim(resume)))
        yield


def _without_files(recipe: Recipe) -> Recipe:
    """A run knows its side tables as it knows its other data: by their content, not their names."""
    keys = recipe.given()
    keys["data"] = {key: value for key, value in keys["data"].items() if key not in SIDES}
    return parse_recipe(keys, "the recipe")


def _digests(
    data: Any, valid: Any, tables: dict[str, Any], recipe: Recipe, earlier: EarlierRun | None
) -> dict[str, Any]:
    """What decides a run's result, besides its recipe."""
    code, rules = Path(str(recipe.model.name).rpartition(":")[0]), recipe.data.rules
    digests = {
        "the training data's digest": fingerprint(data, rules),
        "the validation data's digest": None if valid is None else fingerprint(valid, rules),
        **{f"the digest of --{side}": fingerprint(files) for side, files in tables.items()},
        EARLIER_DIGEST: earlier and earlier.model.fingerprint,
        "the digest of the model's code": (
            hashlib.sha256(code.read_bytes()).hexdigest() if code.suffix == ".py" else None
        ),
    }
    return {name: digest[:16] for name, digest in digests.items() if digest}


def _plan(
    run: RunFolder,
    objective: Objective,
    asked: Recipe,
    data: Any,
    valid: Any,
    test: Any,
    tables: dict[str, Any],
    earlier: EarlierRun | None,
    device: str,
) -> tuple[Job, Profile]:
    started = perf_counter()
    if run.has_progress:  # A later release may choose other defaults than the run began with.
        recipe = run.recipes()[1].model_copy(update={"checkpoints": asked.checkpoints})
        switches = recipe.training.model_dump(include={*_SWITCHES}, exclude_none=True)
    else:
        switches = dict.fromkeys(_SWITCHES, asked.data.rules >= 2)
    early = parse_recipe(overlay({"training": switches}, asked.given()), "the recipe")
    base = earlier.model.encoder if earlier else None
    rare = earlier.rare if earlier and early.training.carry_counts else None
    prepared = objective.prepare(early, data, valid, base, rare, **tables)
    seconds, encoder = perf_counter() - started, prepared.encoder
    if test is not None:  # A missing column should not wait for the end.
        objective.scan(encoder, test, asked.data)
    if not run.has_progress:
        defaults = objective.defaults(asked, prepared, earlier.batch_size if earlier else None)
        if earlier and valid is None and prepared.summary.valid_rows < _JUDGES:
            switches["keep_earlier"] = False
        defaults = overlay({"training": switches}, defaults)
        recipe = parse_recipe(overlay(defaults, asked.given()), "the recipe")
    spec = describe_model(objective, recipe, encoder, earlier.model.spec if earlier else None)
    observed, former = objective.observe(prepared), earlier.profile if earlier else None
    profile, moved = compare(prepared.summary.header, observed, former)
    start = Start(earlier.folder, not run.has_progress, moved) if earlier else None
    return Job(run, objective, recipe, spec, prepared.folder, test, start, device, seconds), profile
