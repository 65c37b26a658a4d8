"""What training, the report and the server ask of an objective.

A server imports this, and should load no file readers: they are imported where they are used.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn

from serrate import data
from serrate.data.encoder import Encoder
from serrate.errors import SerrateError
from serrate.metrics import Meter
from serrate.models.base import Spec, TableSpec, find_model
from serrate.objectives.routes import Route, Runner
from serrate.sparse import Batch

if TYPE_CHECKING:
    from serrate.data.drift import Observed
    from serrate.data.preparation import Prepared
    from serrate.data.scan import Scan
    from serrate.data.settings import Reading
    from serrate.objectives.evaluation import Evaluation, Slicing
    from serrate.objectives.explanation import Explanation, Write
    from serrate.recipe import Recipe

_LEAST_EVALUATION_BATCH = 4096
# The held-out rows may be of one hour or a few users, which what all rows share should not take on.
_OTHERS, _PASSES, _DENSE_SHARE = 3, 3, 0.1


class Line(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["plain", "dotted", "faint"] = "plain"


class Plot(NamedTuple):
    """A figure of the report. With `diagonal` both axes share a range; without, x is a count."""

    title: str
    x_title: str
    lines: Sequence[Line]
    diagonal: bool = False
    section: str = "Curves"


class Listing(NamedTuple):
    """A table of the report, in a section of its own."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Bar(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float] | None = None


class Bars(NamedTuple):
    """A figure of the report, in a `section` with others. Its bars grow from the `origin`."""

    section: str
    title: str
    x_title: str
    bars: Sequence[Bar]
    origin: float = 0.0


Exhibit = Plot | Listing | Bars


class Knob(NamedTuple):
    """How far `tune` may turn a setting from its default, which is `unset` if no recipe has it."""

    how: Literal["times", "doublings", "plus"]
    low: float
    high: float
    unset: float | None = None

    def turned(self, default: Any, by: float) -> Any:
        """Doublings are for sizes, and sums for shares."""
        if isinstance(default, list):
            return [self.turned(each, by) for each in default]
        if self.how == "doublings":
            return max(round(default * 2**by), 1)
        return float(
            f"{default * by if self.how == 'times' else min(max(default + by, 0), 0.8):.3g}"
        )


class Course(NamedTuple):
    """How a run's training went."""

    steps: int
    epochs: int
    kept_epochs: int  # Those behind the best weights: 0 if an earlier run's won.
    harmful: bool  # Whether they won by so much that the training rows are suspect.


class Closing(NamedTuple):
    batches: Iterable[Batch]
    epochs: int
    dense_share: float = 1.0  # of the dense layers' rate


class Calibration(NamedTuple):
    """Values for some of a model's buffers, which its stored weights take, and what they do."""

    buffers: Mapping[str, Tensor]
    notes: Sequence[str]


Score = Callable[[Iterable[Batch], Meter], None]  # Fills a meter, over all ranks.


class Objective(ABC):
    """What is learnt, and what the stored model answers. The methods are in a run's order."""

    spec: ClassVar[type[Spec]]
    """Its stored description of a model, which builds the model and adds the loss."""
    models: ClassVar[Mapping[str, Callable[..., nn.Module]]]
    """What `--model` may name, besides a user's class."""
    model_arguments: ClassVar[int]
    """How many arguments a model's constructor gets before the recipe's options."""
    model_settings: ClassVar[Sequence[str]] = ()
    """Options under `[model]` that are the objective's own, and not that constructor's."""
    routes: ClassVar[Sequence[Route]]
    advice: ClassVar[str]
    """How to ask for this objective, said when a recipe suits none."""
    modes: ClassVar[Mapping[str, Literal["min", "max"]]] = {}
    """Which way is better, for each of its metrics that `Metrics` does not have."""
    new_rows_like: ClassVar[int | None] = None
    """The table row that a continued run's new rows start as, if they are not to be drawn."""
    gates: ClassVar[Sequence[str]] = ()
    """The metrics in which `evaluate --against` lets no model be worse."""

    @abstractmethod
    def suits(self, recipe: Recipe) -> bool:
        """Whether the recipe names the targets that this objective learns from."""

    def find_model(self, name: str) -> Callable[..., nn.Module]:
        return find_model(name, self.models)

    def prepare(
        self,
        recipe: Recipe,
        train: Any,
        valid: Any,
        base: Encoder | None,
        rare: Path | None = None,
        **tables: Any,
    ) -> Prepared:
        """Encode the raw data and its targets. `base` is the encoder of the run to continue,
        `rare` its counts of the values without a row, and `tables` are any `users` and `items`."""
        if recipe.data.weights:
            raise SerrateError("--weights is for a recommender. Give --weight a column of numbers.")
        options: Any = {"data": recipe.data, "features": recipe.features, "base": base}
        whole, seed = bool(recipe.training.learn_held_out), recipe.training.seed
        return data.prepare(train, valid, seed=seed, whole=whole, rare=rare, **options, **tables)

    def reopen(self, folder: Path) -> Prepared:
        """What `prepare` made, in each of the ranks."""
        from serrate.data.preparation import Prepared

        return Prepared.open(folder)

    def observe(self, prepared: Prepared) -> Mapping[str, Observed]:
        """The columns to compare with those of the run that this one continues."""
        from serrate.data.drift import observe

        return observe(prepared.train)

    @abstractmethod
    def defaults(
        self, recipe: Recipe, prepared: Prepared, earlier_batch_size: int | None
    ) -> dict[str, Any]:
        """The sections over which the recipe is laid. The batch size is that of a continued run.

        They give at least the model's `name` and `width`, both optimizers' `name`, and
        training's `epochs`, `batch_size` and `metric`.
        """

    def search_space(self, recipe: Recipe) -> Mapping[str, Knob]:
        """What `tune` searches, by dotted key, around a recipe whose defaults are filled in."""
        return {f"optimizer.{part}.lr": Knob("times", 0.2, 5) for part in ("tables", "dense")}

    @abstractmethod
    def describe(
        self, recipe: Recipe, encoder: Encoder, tables: list[TableSpec], earlier: Spec | None
    ) -> Spec:
        """The model of a recipe whose defaults are filled in. It may continue an `earlier` one."""

    def loaders(
        self, recipe: Recipe, prepared: Prepared, rank: int, world_size: int
    ) -> tuple[Iterable[Batch], Iterable[Batch] | None]:
        """One rank's batches for training, and for validation if any rows are held out."""
        size, seed = recipe.training.batch_size, recipe.training.seed
        assert size
        share: dict[str, Any] = {"rank": rank, "world_size": world_size}
        masks = recipe.training.masks
        train = prepared.train.loader(size, shuffle=True, seed=seed, masks=masks, **share)
        if prepared.valid is None:
            return train, None
        size = max(size, _LEAST_EVALUATION_BATCH)
        return train, prepared.valid.loader(size, shuffle=False, **share)

    @abstractmethod
    def metrics(self, encoder: Encoder, watched: Sequence[str] | None = None) -> Meter:
        """All its metrics; or, between epochs, the cheap ones and any that hooks have `watched`."""

    def calibrate(
        self,
        spec: Spec,
        model: nn.Module,
        prepared: Prepared,
        score: Score,
        former: Calibration | None,
    ) -> Calibration:
        """What suits its outputs to the validation rows. There is a `former` one if the model has
        learnt those rows since."""
        return Calibration({}, [])

    def closing(
        self, recipe: Recipe, prepared: Prepared, course: Course, rank: int, world_size: int
    ) -> Closing:
        """Once the model is judged, how it learns what was held out of `prepared.whole`. Rows
        that were harmful are not learnt again."""
        training, others = recipe.training, len(prepared.train)
        if course.kept_epochs or course.harmful:  # More of the others would be learnt by heart.
            others = min(others, _OTHERS * prepared.summary.valid_rows) * (not course.harmful)
        order = training.batch_size, training.seed, rank, world_size
        batches = prepared.whole.held_out(others, training.masks, *order)
        return Closing(batches, min(course.kept_epochs or 1, _PASSES), _DENSE_SHARE)

    def updates(self) -> Callable[..., Any]:
        """What reads the side tables and histories that are given at scoring."""
        from serrate.data.events.reading import Update

        return Update.read

    def with_test(self, encoder: Encoder, test: Any, reading: Reading) -> Encoder:
        """As in validation, a row sees the earlier ones of its own set. They are not stored."""
        from serrate.data.events.reading import with_events

        return with_events(encoder, test, reading)

    def scan(self, encoder: Encoder, sources: Any, reading: Reading) -> Scan:
        """Raw data with its targets, to evaluate on. A missing column raises at once."""
        from serrate.data.scan import Scan

        return Scan(encoder, sources, reading, labels=True)

    @abstractmethod
    def judge(self, model: Runner, batch: Batch) -> Any:
        """What the metrics take for a batch of the `scan`, as they take the loss's output."""

    def slicing(
        self, encoder: Encoder, sources: Any, reading: Reading, user: str | None, by: str | None
    ) -> Slicing | None:
        """How to resample and slice these data, if its metrics have intervals."""
        return None

    def evaluate(
        self, model: Runner, sources: Any, reading: Reading, slicing: Slicing | None = None
    ) -> Evaluation:
        """The metrics on raw data; with a `slicing`, their intervals and slices too."""
        from serrate.objectives.evaluation import Evaluation

        metrics, rows = self.metrics(model.encoder), 0
        scan = self.scan(model.encoder, sources, reading)
        for batch, _ in scan:
            metrics.update(self.judge(model, batch))
            rows += len(batch)
        return Evaluation(metrics, rows, scan.notes)

    def as_rival(self, old: Encoder, new: Encoder) -> Encoder:
        """An old model's encoder, with the targets of a new one that it is compared with."""
        return old

    def export(self, model: Runner, folder: Path) -> list[str]:
        """Write any further files of a whole export, and give what there is to tell of them."""
        return []

    def exhibits(self, evaluations: Mapping[str, Any]) -> Iterable[Exhibit]:
        """What the report shows besides their values, given each set's filled `metrics`."""
        return ()

    def exhibit_slices(self, prepared: Prepared, score: Score) -> Sequence[Exhibit]:
        """For the report, from a sample of the validation rows. Every rank calls this."""
        return ()

    def exhibit_model(self, model: Runner, prepared: Prepared) -> Iterable[Exhibit]:
        """For the report: what moves the stored model's scores, at a bounded cost."""
        return ()

    def explain(
        self,
        model: Runner,
        sources: Any,
        reading: Reading,
        write: Write | None,
        keep: Sequence[str],
        label: str | None,
    ) -> Explanation:
        """What moves the scores of raw data. `write` is given every row's explanation."""
        raise SerrateError(f"a model for {self.spec.objective} has no explanations.")
