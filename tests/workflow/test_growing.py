"""Dynamic ids and row caches, asked for by a recipe."""

import numpy as np
import pyarrow as pa
import pytest

from serrate import Hook, Predictor, SerrateError
from serrate.serving.exporting import export_model
from serrate.serving.stored import StoredModel
from serrate.workflow import train


class Interrupt(Hook):
    at = None

    def on_step(self, task):
        if task.step == Interrupt.at:
            cached = [m.config.name for m in task.model.modules() if getattr(m, "cache", None)]
            raise OSError(f"the power failed, with {sorted(cached)} cached")


def day_of(users):
    """Odd users click."""
    users = np.tile(users, 30)
    return pa.table({"user_id": users + 2**60, "clicked": users % 2})


def users_with_rows(run, users):
    stored = StoredModel.open(run)
    [id_map] = [m.id_map for m in stored.build().modules() if getattr(m, "id_map", None)]
    ids = stored.encoder.encode(day_of(users)[: len(users)]).sparse_features.values()
    return users[id_map.find(ids).numpy() >= 0].tolist()


def test_new_ids_take_the_rows_of_those_that_stopped_coming(quick, tmp_path):
    users, (first, second, base, delta) = np.arange(80), (tmp_path / name for name in "abcd")
    recipe = quick(features={"user_id": {"dynamic": 40}}, training={"epochs": 8})
    train(day_of(users[:40]), first, recipe=recipe)
    assert users_with_rows(first, users) == [*range(40)]
    train(day_of(users[10:50]), second, start_from=first)
    assert users_with_rows(second, users) == [*range(10, 50)]

    rows = day_of(users)[:80]
    scores = Predictor.load(second).predict(rows)
    assert scores[11:50:2].min() > scores[10:50:2].max()
    np.testing.assert_allclose([*scores[:10], *scores[50:]], scores[0], rtol=1e-6)
    export_model(first, base)
    export_model(second, delta, since=[base])
    (served := Predictor.load(base)).apply(delta)
    np.testing.assert_array_equal(served.predict(rows.to_pylist()), scores)


def test_a_run_behind_a_cache_resumes_and_continues_as_one_in_memory(
    clicks, quick, tmp_path, monkeypatch
):
    features = {"user_id": {"dynamic": 300}, "tags": {"dynamic": 50, "eviction": "lfu"}}
    shared = {"features": features, "checkpoints": {"every_steps": 4}}
    train(clicks, tmp_path / "plain", recipe=quick(**shared, training={"average": 0}))
    recipe = quick(
        **shared,
        tables={"user_id": {"cache_rows": 270}, "item_id": {"cache_rows": 250}},
        training={"cache_folder": str(tmp_path / "scratch")},
        hooks=[{"name": f"{__name__}:Interrupt"}],
    )
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"item_id.*user_id"):
        patch.setattr(Interrupt, "at", 10)
        train(clicks, tmp_path / "cached", recipe=recipe)
    train(clicks, tmp_path / "cached", recipe=recipe, resume=True)
    for name in ("plain", "cached"):
        train(clicks[:1000], tmp_path / f"{name} next", start_from=tmp_path / name)
    for day in ("", " next"):
        plain, cached = (Predictor.load(tmp_path / (name + day)) for name in ("plain", "cached"))
        np.testing.assert_array_equal(cached.predict(clicks), plain.predict(clicks))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tables": {"user_id": {"cache_rows": 99}}}, "Add cache_folder"),
        ({"features": {"user_id": {"dynamic": 9, "hash": 9}}}, "hashed, so it has no dynamic"),
        ({"features": {"user_id": {"eviction": "lfu"}}}, "dynamic and eviction"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(sections, message, clicks, quick, tmp_path):
    with pytest.raises(SerrateError, match=message):
        train(clicks, tmp_path / "run", recipe=quick(**sections), device="cpu")
