"""What a run makes of a list's order and length."""

import numpy as np
import pyarrow as pa
import pytest

from serrate import Predictor, SerrateError, shard
from serrate.embedding.dynamic.id_map import SortedIds
from serrate.serving.exporting import export_model
from serrate.workflow import assembly, train


@pytest.fixture(scope="module")
def log():
    """Every list holds the same five items, and the last decides the label."""
    random = np.random.default_rng(0)
    seen = [random.permutation(list("abcde")).tolist() for _ in range(1500)]
    clicked = [int(items[-1] in "ab") for items in seen]
    return pa.table({"item": list("abcde") * 300, "seen": seen, "clicked": clicked})


@pytest.mark.parametrize(("name", "rules"), [("deepfm", 2), ("din", 2), ("deepfm", 1)])
def test_an_ordered_list_teaches_by_its_order_unless_the_run_began_without(
    name, rules, log, quick, tmp_path
):
    model = {"name": name} | ({"target": "item", "history": "seen"} if name == "din" else {})
    features = {"seen": {"ordered": True, "table": "item"}}
    training = {"epochs": 4, "batch_size": 64}
    recipe = quick(data={"rules": rules}, features=features, model=model, training=training)
    train(log, tmp_path / "run", recipe=recipe)
    rows = [{"item": "a", "seen": list(order)} for order in ("cdeba", "abcde")]
    liked, other = Predictor.load(tmp_path / "run").predict(rows)
    assert liked > 0.8 > 0.2 > other if rules == 2 else liked == pytest.approx(other, abs=1e-5)


@pytest.mark.parametrize(("rules", "expected"), [(2, {"item": 1, "seen": 5}), (1, {})])
def test_the_planner_is_given_the_measured_lengths(
    rules, expected, log, quick, monkeypatch, tmp_path
):
    given = {}

    def watched(model, **options):
        given.update(options["bag_lengths"])
        return shard(model, **options)

    monkeypatch.setattr(assembly, "shard", watched)
    train(log, tmp_path / "run", recipe=quick(data={"rules": rules}, training={"epochs": 1}))
    assert given == expected


def test_a_graph_that_loses_known_dynamic_ids_is_not_written(log, quick, monkeypatch, tmp_path):
    train(log, tmp_path / "run", recipe=quick(features={"seen": {"dynamic": 9}}))
    monkeypatch.setattr(SortedIds, "forward", lambda _, ids: ids * 0 - 1)
    with pytest.raises(SerrateError, match="differs from the module"):
        export_model(tmp_path / "run", tmp_path / "export", "pt2")
