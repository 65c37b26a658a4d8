"""Ranking: a score for each row, learnt from one label or several."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from serrate.data.encoder import Encoder
from serrate.data.features.vocabulary import UNKNOWN
from serrate.errors import SerrateError
from serrate.metrics import Metrics, Scored
from serrate.metrics.metrics import usual_names
from serrate.metrics.tally import FORMULAS, Undefined
from serrate.models.base import Spec, TableSpec
from serrate.models.ranking.spec import MODELS, LabelSpec, RankerSpec
from serrate.objectives.base import Bars, Calibration, Knob, Line, Objective, Plot, Score
from serrate.objectives.ranking.defaults import ranker_defaults
from serrate.objectives.ranking.predict import PREDICT
from serrate.objectives.routes import Runner
from serrate.sparse import Batch

if TYPE_CHECKING:
    from serrate.data.preparation import Prepared
    from serrate.data.settings import Reading
    from serrate.objectives.evaluation import Evaluation, Slicing
    from serrate.objectives.explanation import Explanation, Write
    from serrate.recipe import Recipe


class Ranking(Objective):
    spec = RankerSpec
    models = MODELS
    model_arguments = 3  # tables, dense_in_features, out_features
    routes = (PREDICT,)
    advice = "there is no label. Name the column to predict with --label."
    new_rows_like = UNKNOWN  # So the earlier weights score a new id as the earlier run did.
    gates = "auc", "log_loss", "rmse"

    def suits(self, recipe: Recipe) -> bool:
        return bool(recipe.data.label)

    def defaults(
        self, recipe: Recipe, prepared: Prepared, earlier_batch_size: int | None
    ) -> dict[str, Any]:
        from serrate.objectives.ranking.cold_start import cold_start_defaults
        from serrate.recipe import overlay

        defaults = ranker_defaults(recipe, prepared.train, earlier_batch_size)
        if prepared.encoder.schema.rules < 2 or "masks" in recipe.training.model_fields_set:
            return defaults
        # A continued run keeps the earlier one's decays, as its optimizer has their groups.
        decay = None if earlier_batch_size else defaults["optimizer"]["tables"].get("weight_decay")
        return overlay(defaults, cold_start_defaults(prepared.train, prepared.valid, decay))

    def search_space(self, recipe: Recipe) -> dict[str, Knob]:
        deepfm = str(recipe.model.name).lower() == "deepfm"
        return {
            "optimizer.tables.lr": Knob("times", 0.3, 4),
            "optimizer.tables.eps": Knob("times", 0.1, 3),
            "optimizer.tables.weight_decay": Knob("times", 0.1, 30),
            "optimizer.dense.lr": Knob("times", 0.2, 3),
            "model.dropout": Knob("plus", -0.3, 0.3),
            "model.width": Knob("doublings", 0, 2),
            "model.layer_sizes": Knob("doublings", -1, 1),
            "model.pair_weight": Knob("times", 0.3, 6, 1.0 if deepfm else None),
        }

    def describe(
        self, recipe: Recipe, encoder: Encoder, tables: list[TableSpec], earlier: Spec | None
    ) -> RankerSpec:
        model = recipe.model
        assert model.name and model.init_std is not None and model.numeric_bins is not None
        labels = [
            LabelSpec(y.name, "poisson" if y.loss == "poisson" else y.kind, y.mean, y.std)
            for y in encoder.labels
        ]
        asked = recipe.features if recipe.data.rules >= 2 else {}
        ordered = [key for key in encoder.keys if key in asked and asked[key].ordered]
        return RankerSpec(
            model.name,
            tables,
            len(encoder.dense_names),
            # An earlier model's weights were trained around its own labels' means.
            earlier.labels if isinstance(earlier, RankerSpec) else labels,
            options=model.options,
            numeric_bins=model.numeric_bins,
            init_std=model.init_std,
            weighted=encoder.weighted,
            vector_width=encoder.vector_width,
            ordered=earlier.ordered if isinstance(earlier, RankerSpec) else ordered,
        )

    def metrics(self, encoder: Encoder, watched: Sequence[str] | None = None) -> Metrics:
        kinds = {label.name: label.kind for label in encoder.labels}
        possible = usual_names(kinds.values(), grouped=bool(encoder.group))
        if watched is None:
            return Metrics(possible, kinds)
        names: list[str] = [name for name in ("auc", "log_loss", "rmse") if name in possible]
        for metric in watched:
            name = metric.partition("/")[0]
            if (formula := name.partition("@")[0]) in possible:
                names.append(name)
            elif formula in FORMULAS:
                raise SerrateError(
                    f"{metric!r} cannot be measured on these data: grouped metrics need --group,"
                    " and each metric a label of its kind. Choose from loss,"
                    f" {', '.join(possible)}."
                )
        return Metrics(list(dict.fromkeys(names)), kinds)

    def calibrate(
        self, spec: Any, model: Any, prepared: Prepared, score: Score, former: Calibration | None
    ) -> Calibration:
        from serrate.objectives.ranking.calibration import calibrate

        assert prepared.valid
        return calibrate(
            spec,
            model,
            prepared.whole if former else prepared.valid,
            len(prepared.valid),
            score,
            former,
        )

    def judge(self, model: Runner, batch: Batch) -> Scored:
        assert batch.labels is not None
        return Scored(model.outputs(batch)[1], batch.labels, batch.weights, batch.groups)

    def slicing(
        self, encoder: Encoder, sources: Any, reading: Reading, user: str | None, by: str | None
    ) -> Slicing:
        from serrate.objectives.ranking.evaluation import slice_rows

        return slice_rows(encoder, sources, reading, user, by)

    def evaluate(
        self, model: Runner, sources: Any, reading: Reading, slicing: Slicing | None = None
    ) -> Evaluation:
        from serrate.objectives.ranking.evaluation import evaluate_rows

        if slicing is None:
            return super().evaluate(model, sources, reading)
        return evaluate_rows(self, model, sources, reading, slicing)

    def as_rival(self, old: Encoder, new: Encoder) -> Encoder:
        from serrate.objectives.ranking.evaluation import with_targets

        return with_targets(old, new)

    def exhibits(self, evaluations: Mapping[str, Metrics]) -> Iterator[Plot]:
        rocs, reliabilities = [], []
        for part, metrics in evaluations.items():
            for task, tally in metrics.tallies.items():
                name = f"{part} {task}" if len(metrics.tallies) > 1 else part
                if "curve" not in tally.needs:
                    continue
                with suppress(Undefined):
                    auc, curve = tally.measure("auc"), tally.curve
                    (false, true), (scores, labels) = curve.roc(), curve.reliability()
                    rocs.append(Line(f"{name} {auc:.4f}", false.tolist(), true.tolist()))
                    reliabilities.append(Line(name, scores.tolist(), labels.tolist(), "dotted"))
        yield Plot("ROC: true positive rate", "false positive rate", rocs, diagonal=True)
        title = "Calibration: share of positives"
        yield Plot(title, "mean score, in tenths of the rows", reliabilities, diagonal=True)

    def exhibit_slices(self, prepared: Prepared, score: Score) -> list[Bars]:
        from serrate.objectives.ranking.evaluation import exhibit_slices

        return exhibit_slices(prepared.valid, score) if prepared.valid else []

    def exhibit_model(self, model: Runner, prepared: Prepared) -> Iterator[Bars]:
        from serrate.objectives.ranking.explanation import explain_sample

        return explain_sample(model, prepared.valid or prepared.train).exhibits()

    def explain(
        self,
        model: Runner,
        sources: Any,
        reading: Reading,
        write: Write | None,
        keep: Sequence[str],
        label: str | None,
    ) -> Explanation:
        from serrate.objectives.ranking.explanation import explain_rows

        return explain_rows(model, sources, reading, write, keep, label)
