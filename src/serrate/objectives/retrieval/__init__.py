"""Retrieval: each user's best items among all, learnt from events with no label.

The encoder describes items, and its context holds the events. A server imports this, so what reads
files or recipes is imported where it is used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from serrate.data.encoder import Encoder
from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.metrics.retrieval import NAMES
from serrate.models.base import Spec, TableSpec
from serrate.objectives.base import (
    Bar,
    Bars,
    Calibration,
    Closing,
    Course,
    Exhibit,
    Knob,
    Objective,
    Score,
)
from serrate.objectives.retrieval.index import Index, export_index
from serrate.objectives.retrieval.judging import MAIN, Answer, Comparison, Trial
from serrate.objectives.retrieval.lists.blend import Cases
from serrate.objectives.retrieval.routes import RECOMMEND, SIMILAR
from serrate.objectives.retrieval.sequences import user_features
from serrate.objectives.retrieval.spec import MODELS, RetrieverSpec
from serrate.objectives.routes import Runner

if TYPE_CHECKING:
    from serrate.data.settings import Reading
    from serrate.objectives.evaluation import Evaluation, Slicing
    from serrate.objectives.explanation import Explanation, Write
    from serrate.recipe import Recipe

_CLOSING_SHARE, _CLOSING_STEPS = 0.15, 200  # of a run's own length, and the least for a short one
_CASES = 12_000  # users at most, on whom the blend is fitted


class Retrieval(Objective):
    spec = RetrieverSpec
    models = MODELS
    model_arguments = 2  # tables, dense_in_features
    model_settings = (
        "max_length", "windows", "negatives", "popularity", "id_dropout", "repeats", "blend",
    )  # fmt: skip
    routes = RECOMMEND, SIMILAR
    advice = "Or, to train a recommender, name the columns of --user and --item."
    modes = dict.fromkeys(NAMES, "max")
    gates = (MAIN,)

    def suits(self, recipe: Recipe) -> bool:
        return bool(recipe.data.user and recipe.data.item)

    def prepare(
        self,
        recipe: Recipe,
        train: Any,
        valid: Any,
        base: Encoder | None,
        rare: Path | None = None,
        **tables: Any,
    ) -> Any:
        """Every item gets a row at once, so there are no counts to carry over."""
        from serrate.objectives.retrieval.preparation import prepare_events

        return prepare_events(recipe, train, valid, base, tables)

    def reopen(self, folder: Path) -> Any:
        from serrate.objectives.retrieval.preparation import PreparedEvents

        return PreparedEvents.open(folder)

    def observe(self, prepared: Any) -> Any:
        return prepared.observe()

    def defaults(
        self, recipe: Recipe, prepared: Any, earlier_batch_size: int | None
    ) -> dict[str, Any]:
        from serrate.objectives.retrieval.settings import retriever_defaults

        return retriever_defaults(recipe, prepared, earlier_batch_size)

    def search_space(self, recipe: Recipe) -> dict[str, Knob]:
        return {
            "optimizer.tables.lr": Knob("times", 0.3, 5),
            "optimizer.dense.lr": Knob("times", 0.25, 3),
            "model.dropout": Knob("plus", -0.3, 0.3),
            "model.temperature": Knob("times", 0.5, 4),
            "model.width": Knob("doublings", -1, 1),
        }

    def describe(
        self, recipe: Recipe, encoder: Encoder, tables: list[TableSpec], earlier: Spec | None
    ) -> RetrieverSpec:
        model, given, (keys, dense) = recipe.model, recipe.model.options, user_features(encoder)
        assert model.name and model.init_std is not None
        if dense and not keys:
            raise SerrateError("--users needs a column of categories. Name one with --categorical.")
        for table in tables:
            if len({feature in keys for feature in table.features}) > 1:
                raise SerrateError(f"users and items share the table {table.name!r}. Part them.")
        options = {key: value for key, value in given.items() if key not in self.model_settings}
        if model.name.lower() in ("hstu", "sasrec"):
            options["max_length"] = given["max_length"]
        return RetrieverSpec(
            model.name,
            tables,
            len(encoder.dense_names) - len(dense),
            options,
            keys,
            len(dense),
            model.init_std,
            encoder.weighted,
            given["max_length"],
            given["repeats"],
            float(given["blend"]) if "blend" in given else None,
        )

    def loaders(self, recipe: Recipe, prepared: Any, rank: int, world_size: int) -> tuple[Any, Any]:
        from serrate.objectives.retrieval.batches import Batches, validation

        train = Batches(recipe, prepared, rank, world_size).training(prepared.train)
        return train, validation(prepared, recipe.model.options["repeats"], rank, world_size)

    def calibrate(
        self, spec: Any, model: Any, prepared: Any, score: Score, former: Calibration | None
    ) -> Calibration:
        """Fit the blend. It stays in the model, as a later run may have nothing to fit it on."""
        from serrate.objectives.retrieval.batches import validation

        if spec.blend is None:
            share = ranks.rank(), ranks.world_size()
            score(validation(prepared, spec.repeats, *share, _CASES) or (), cases := Cases())
            model.blend.load_state_dict(cases.best_blend(model.blend).state_dict())
        return Calibration({}, [])

    def closing(
        self, recipe: Recipe, prepared: Any, course: Course, rank: int, world_size: int
    ) -> Closing:
        from serrate.objectives.retrieval.batches import Batches

        events = prepared.only_held() if course.harmful else prepared.whole
        share = min(max(_CLOSING_SHARE, _CLOSING_STEPS / course.steps), 1)
        batches = Batches(recipe, prepared, rank, world_size).training(events)
        return Closing(batches, math.ceil(share * course.epochs))

    def metrics(self, encoder: Encoder, watched: Sequence[str] | None = None) -> Comparison:
        return Comparison(encoder, watched)

    def updates(self) -> Callable[..., Any]:
        from serrate.objectives.retrieval.reading import Update

        return Update.read

    def with_test(self, encoder: Encoder, test: Any, reading: Reading) -> Encoder:
        return encoder

    def scan(self, encoder: Encoder, sources: Any, reading: Reading) -> Any:
        from serrate.objectives.retrieval.reading import Trials

        return Trials(encoder, sources, reading)

    def judge(self, model: Runner, batch: Any) -> Answer:
        index: Index = Index.of(model)
        trial: Trial = batch
        search = index.search(trial.ids, trial.history, trial.times, index.spec.repeats)
        return Answer(trial, search, index.blend)

    def slicing(
        self, encoder: Encoder, sources: Any, reading: Reading, user: str | None, by: str | None
    ) -> Slicing:
        from serrate.objectives.retrieval.evaluation import slice_events

        return slice_events(encoder, sources, reading, user, by)

    def evaluate(
        self, model: Runner, sources: Any, reading: Reading, slicing: Any = None
    ) -> Evaluation:
        from serrate.objectives.retrieval.evaluation import evaluate_lists

        if slicing is None:
            return super().evaluate(model, sources, reading)
        return evaluate_lists(self, model, sources, reading, slicing)

    def export(self, model: Runner, folder: Path) -> list[str]:
        return export_index(model, folder)

    def exhibits(self, evaluations: Mapping[str, Comparison]) -> Iterator[Exhibit]:
        for part, comparison in evaluations.items():
            values = comparison.compute(quiet=True).items()
            bars = [
                Bar(n.partition("/")[2] or "all users", v)
                for n, v in values
                if n.split("/")[0] == MAIN
            ]
            yield Bars("Slices", f"{MAIN}: {part}", "the model's, and the baselines'", bars)
            yield from comparison.exhibits(part)

    def exhibit_model(self, model: Runner, prepared: Any) -> Iterator[Exhibit]:
        from serrate.objectives.retrieval.explanation import exhibit_model

        return exhibit_model(model)

    def explain(
        self,
        model: Runner,
        sources: Any,
        reading: Reading,
        write: Write | None,
        keep: Sequence[str],
        label: str | None,
    ) -> Explanation:
        from serrate.objectives.retrieval.explanation import explain_pairs

        if keep or label:
            raise SerrateError("--keep and --label are for a ranker. Leave them out.")
        return explain_pairs(model, sources, reading, write)
