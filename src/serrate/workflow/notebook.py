"""Training in one call, with no folder to manage."""

import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any

from serrate.errors import SerrateError
from serrate.recipe import RecipeSource, read_recipe
from serrate.serving import Predictor, Recommender
from serrate.serving.served import ServedModel
from serrate.serving.stored import StoredModel
from serrate.storage import LOCK, output
from serrate.workflow.run_folder import RunFolder
from serrate.workflow.training import train


class Fitted(ServedModel):
    """A model with its run, which lasts as long as it does. It is also that run's path."""

    _run: RunFolder

    @property
    def results(self) -> dict[str, Any]:
        """As `train` returns them."""
        return self._run.results()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run as it was trained, without checkpoints, to a new or empty folder."""
        out = Path(folder)
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise SerrateError(f"{out} already exists. Choose another folder, or delete it first.")
        with output(out) as draft:
            shutil.copytree(self._run.path, draft, ignore=shutil.ignore_patterns(LOCK))

    def __fspath__(self) -> str:
        return str(self._run.path)

    def _repr_html_(self) -> str:
        """In a frame, since the report's styles would apply to the whole notebook."""
        page = escape(self._run.report.read_text(encoding="utf-8"))
        size = "width: 100%; height: 720px; border: 0"
        return f'<iframe sandbox title="Report" style="{size}" srcdoc="{page}"></iframe>'


class FittedPredictor(Fitted, Predictor):
    pass


class FittedRecommender(Fitted, Recommender):
    pass


_KINDS = {"ranking": FittedPredictor, "retrieval": FittedRecommender}


def fit(
    data: Any,
    label: str | list[str] | None = None,
    *,
    users: Any = None,
    items: Any = None,
    valid: Any = None,
    test: Any = None,
    recipe: RecipeSource = None,
    model: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    workers: int = 1,
    device: str = "auto",
    start_from: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
    **columns: Any,
) -> Any:
    """Train a `Predictor` or, with `user` and `item` and no label, a `Recommender`.

    The arguments are the flags of `serrate train`, and `columns` any keys of a recipe's `[data]`.

    >>> model = fit(frame, label="clicked", ignore=["session"])
    >>> model.predict(frame)
    >>> model.save("run")
    """
    training = {"epochs": epochs, "batch_size": batch_size, "seed": seed}
    flags = {"data": {"label": label, **columns}, "model": {"name": model}, "training": training}
    settings, sets = read_recipe(recipe, flags).given(), {"valid": valid, "test": test}
    with ExitStack() as held:
        run = RunFolder(Path(held.enter_context(tempfile.TemporaryDirectory()), "run"))
        train(
            data,
            run.path,
            users=users,
            items=items,
            **sets,
            recipe=settings,
            workers=workers,
            device=device,
            start_from=start_from,
            trust_code=trust_code,
        )
        shutil.rmtree(run.checkpoints)
        stored = StoredModel.open(run.path, copy=True)
        # Any class of the caller's own has just been run, to train it.
        fitted = _KINDS.get(stored.spec.objective, Fitted)(stored, trust_code=True)
        fitted._run = run
        weakref.finalize(fitted, held.pop_all().close)
    return fitted
