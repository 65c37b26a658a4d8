"""An objective with no label and no logits, defined here and added to the table, works throughout.

It learns which item each user takes, and answers with the best items.
"""

import json
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from serrate import EmbeddingBagCollection, Predictor, SerrateError, objectives
from serrate.metrics import Means
from serrate.models.base import Spec
from serrate.objectives.base import Line, Listing, Objective, Plot
from serrate.objectives.routes import Refusal, Route
from serrate.serving.exporting import export_model
from serrate.serving.served import ServedModel
from serrate.workflow import evaluate, train


class Guess(nn.Module):
    def __init__(self, users, items, place=None):
        super().__init__()
        self.users = EmbeddingBagCollection([users.pooled(0.1)], device=place)
        self.items = nn.Linear(users.width, items.rows)

    def forward(self, batch):
        scores = self.items(self.users(batch.sparse_features).values())
        taken = batch.sparse_features["item"].values().long()
        return F.cross_entropy(scores, taken), scores.argmax(1) == taken


@dataclass(frozen=True)
class GuessSpec(Spec):
    objective = "guessing"

    @property
    def outputs(self):
        return {"queries": self.tables[0].width}

    def build(self, device=None):
        return Guess(*self.tables, torch.device(device or "cpu"))

    def with_loss(self, model):
        return model

    def infer(self, model, dense, sparse, **fields):
        return (model.users(sparse).values(),)


def item_scores(model, rows):
    return model.module.items(model.outputs(rows)[0])


class Recommend(Route):
    name = "recommend"

    def parse(self, request, max_rows):
        if "user" not in request:
            raise Refusal(422, "name a user.")
        return [request], None

    def answer(self, model, rows, shared):
        batch = model.encoder.encode([{"user": row["user"], "item": None} for row in rows])
        best = item_scores(model, batch).topk(2).indices
        return best.tolist()

    def reply(self, results):
        return {"items": results[0]}

    def schemas(self, encoder, max_rows):
        return {"type": "object", "required": ["user"]}, {"items": {"type": "array"}}


class Guessing(Objective):
    spec, routes, advice = GuessSpec, (Recommend(),), "Or give --model guess."
    model_arguments = 3
    models, modes = {"guess": Guess}, {"hit_rate": "max"}

    def suits(self, recipe):
        return recipe.model.name == "guess"

    def defaults(self, recipe, prepared, earlier_batch_size):
        return {
            "model": {"width": 8},
            "training": {"epochs": 8, "batch_size": 50, "metric": "hit_rate", "patience": 3},
            "optimizer": {key: {"name": "Adam", "lr": 0.1} for key in ("tables", "dense")},
        }

    def describe(self, recipe, encoder, tables, earlier):
        named = {table.name: table for table in tables}
        return GuessSpec(recipe.model.name, [named["user"], named["item"]], 0)

    def metrics(self, encoder, watched=None):
        return Means(hit_rate=lambda hits: hits)

    def judge(self, model, batch):
        return item_scores(model, batch).argmax(1) == batch.sparse_features["item"].values()

    def exhibits(self, evaluations):
        yield Plot("hits by rank", "rank", [Line("valid", [1, 2], [0.5, 1])])
        yield Listing("Examples", ["data"], [[f"<{name}>"] for name in evaluations])


def events(shift=0, rows=600):
    """User n always takes item (n + shift) % 5."""
    users = [n % 20 for n in range(rows)]
    return pa.table(
        {"user": [f"u{n}" for n in users], "item": [f"i{(n + shift) % 5}" for n in users]}
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objectives, "OBJECTIVES", [*objectives.OBJECTIVES, Guessing()])
        folder = tmp_path_factory.mktemp("guessing") / "run"
        train(events(), folder, test=events(rows=40), recipe={"model": {"name": "guess"}})
        yield folder


def test_it_trains_and_is_measured_by_its_own_metric(run):
    results = json.loads((run / "metrics.json").read_text())["results"]
    assert results["valid"]["hit_rate"] == 1 and results["test"] == {"rows": 40, "hit_rate": 1}
    assert evaluate(run, events(shift=1, rows=40)) == {"rows": 40, "hit_rate": 0}


def test_the_report_shows_its_metrics_and_exhibits_and_none_of_a_ranker(run):
    page = (run / "report.html").read_text()
    for part in ('aria-label="hit_rate"', 'aria-label="hits by rank"', "Examples", "&lt;test&gt;"):
        assert part in page
    assert "ROC" not in page


@pytest.mark.parametrize("options", [{"bits": 8}, {"format": "pt2"}])
def test_an_export_answers_as_the_run_does(run, options, tmp_path):
    export_model(run, tmp_path / "export", **options)
    model = ServedModel.load(tmp_path / "export", trust_code=True)
    assert model.format == options.get("format", "safetensors")
    assert evaluate(tmp_path / "export", events(), trust_code=True)["hit_rate"] == 1


def test_it_is_continued_and_served_on_its_own_route_through_a_delta(run, tmp_path):
    server = pytest.importorskip("serrate.serving.http.server")
    testclient = pytest.importorskip("fastapi.testclient")
    train(events(shift=1), tmp_path / "next", start_from=run)
    export_model(tmp_path / "next", tmp_path / "delta", since=[run])
    model = ServedModel.load(run)
    rows = model.encoder.encode(events(rows=5)).sparse_features["item"].values().tolist()
    with testclient.TestClient(server.build_app(model, server.Limits(1000, 10, 10))) as client:
        assert client.post("/recommend", json={"user": "u7"}).json()["items"][0] == rows[2]
        model.apply(tmp_path / "delta")
        assert client.post("/recommend", json={"user": "u7"}).json()["items"][0] == rows[3]
        assert client.post("/recommend", json={}).status_code == 422
        assert set(client.get("/openapi.json").json()["paths"]) == {
            "/recommend",
            "/health",
            "/metrics",
        }


def test_it_is_refused_by_name_where_it_is_no_ranker_or_is_unknown(run, monkeypatch):
    with pytest.raises(SerrateError, match="trained for guessing, and only a ranker"):
        Predictor.load(run)
    monkeypatch.setattr(objectives, "OBJECTIVES", objectives.OBJECTIVES[:-1])
    with pytest.raises(SerrateError, match=r"'guessing'.*Upgrade Serrate"):
        ServedModel.load(run)
