import numpy as np
import pyarrow as pa
import pytest
import torch

from serrate import Recommender
from serrate.objectives.retrieval.batches import Negatives
from serrate.objectives.retrieval.lists.neighbours import Counts
from serrate.objectives.retrieval.sequences import Sequences
from serrate.serving.exporting import export_model
from serrate.workflow import evaluate, train

IDLE = {key: {"lr": 1e-9} for key in ("tables", "dense")}


def rows_of(*rows):
    items = np.array([item for row in rows for item in row], np.int64)
    offsets = np.cumsum([0, *map(len, rows)])
    return Sequences(offsets, items, np.zeros(len(items)), np.ones(len(items), np.float32))


def nearness(counts, *histories):
    ids, signals = counts.near(rows_of(*histories))
    assert signals.isfinite().all() and (signals >= 0).all()
    found = np.zeros((len(ids), counts.size + 1))
    np.put_along_axis(found, ids, signals[..., 0].numpy(), 1)
    return found[:, :-1]


def test_with_no_order_nearness_is_a_damped_walk_through_the_users():
    taken = np.random.default_rng(0).random((40, 30)) < 0.2
    taken[:, 29] = False
    counts = Counts(rows_of(*map(np.flatnonzero, taken)), 30, ordered=False, repeats=False)
    histories, popularity = [[3, 7, 7, 29], [], [29], [0]], taken.sum(0).clip(1)
    steps = (taken / popularity).T @ (taken / taken.sum(1, keepdims=True).clip(1) ** 0.7)
    had = np.array([np.isin(range(30), history) for history in histories])
    wanted = had @ steps / popularity**0.3 * ~had
    np.testing.assert_allclose(nearness(counts, *histories), wanted, rtol=1e-4)


def test_in_order_what_followed_a_like_history_is_nearest():
    counts = Counts(rows_of([0, 1, 2, 3], [4, 1, 5], [6, 7]), 9, ordered=True, repeats=False)
    first, second, blank, unseen = nearness(counts, [0, 1], [4, 1], [], [8])
    assert (first.argmax(), second.argmax()) == (2, 5)
    assert first[2] > first[3] > 0 and not first[[0, 1, 6, 7]].any()
    assert not blank.any() and not unseen.any()


@pytest.mark.parametrize("ordered", [False, True])
def test_with_repeats_a_users_own_items_are_near_by_how_often_they_came(ordered):
    counts = Counts(rows_of([0, 1], [2, 3]), 6, ordered, repeats=True)
    (found,) = nearness(counts, [4, 4, 4, 5])
    assert found[4] > found[5] > 0


@pytest.mark.parametrize("ordered", [False, True])
def test_a_batch_gives_what_each_history_does_alone_past_every_limit(ordered):
    random = np.random.default_rng(0)
    rows = [random.zipf(1.2, size) % 3000 for size in [2500, *random.integers(40, size=900)]]
    counts = Counts(rows_of(*rows), 3000, ordered, repeats=ordered)
    alone = np.concatenate([nearness(counts, row) for row in rows[:70]])
    np.testing.assert_array_equal(nearness(counts, *rows[:70]), alone)


def test_negatives_are_drawn_as_often_as_their_correction_says():
    shares = np.array([100, 0, 8, 4, 2, 1, 1, 0.0])
    negatives, random = Negatives(shares, 3), np.random.default_rng(0)
    drawn = torch.cat([negatives.draw(random) for _ in range(4000)]).bincount(minlength=8) / 4000
    wanted = torch.tensor([1, 0, 1, 0.5, 0.25, 0.125, 0.125, 0])
    torch.testing.assert_close(drawn, wanted, atol=0.025, rtol=0)
    torch.testing.assert_close(negatives.log_q.exp()[wanted > 0], wanted[wanted > 0])


def test_the_events_of_valid_make_no_neighbours(shop, tmp_path):
    later = shop.walk([8]).set_column(1, "sku", pa.array([999] * 120))
    recipe = shop.small(model={"blend": 16}, training={"epochs": 1}, optimizer=IDLE)
    train(shop.events, tmp_path / "run", **shop.columns, valid=later, recipe=recipe)
    gone = pa.table({"shopper": [f"00{user}" for user in range(40, 120)]})
    export_model(tmp_path / "run", tmp_path / "fewer", without_users=gone)
    for folder in "run", "fewer":
        model = Recommender.load(tmp_path / folder)
        assert model.recommend(history=[100, 101], k=41)["items"][0] == 102
        popular = model.recommend("nobody", k=41)
        assert popular["items"][-1] == 999 and len(set(popular["scores"])) == 2


def test_a_fitted_blend_finds_what_one_weight_cannot_and_is_stored(tmp_path, capfd):
    """Users go on to the item that came before theirs, which is never the nearest."""
    rows = [(user, (user + step) % 30, step) for user in range(300) for step in range(4)]
    rows += [(user, user % 30, 0) for user in range(300, 900)]
    later = [(user, (user - 1) % 30, 1) for user in range(300, 900)]
    events, later = (
        pa.table(dict(zip("uit", zip(*each, strict=True), strict=True))) for each in (rows, later)
    )
    recipe = {"model": {"width": 8}, "training": {"epochs": 1}, "optimizer": IDLE}
    given = {"user": "u", "item": "i", "time": "t", "recipe": recipe}
    valid = train(events, tmp_path, valid=later[:300], **given)["valid"]
    assert "fitted on validation" in capfd.readouterr().err
    assert valid["ndcg@10"] > 0.95 > 0.7 > valid["ndcg@10/neighbours"]
    assert evaluate(tmp_path, later[300:])["ndcg@10"] > 0.95
    model = Recommender.load(tmp_path)
    whole, some = (model.recommend(history=[5], k=30, only=only) for only in (None, [6, 20]))
    assert some["scores"] == [whole["scores"][whole["items"].index(i)] for i in some["items"]]


def test_a_blend_that_learnt_the_validation_users_by_heart_does_not_flatter_them(tmp_path):
    """Nothing foretells these items, so ten of the 50 that a user has not had find a fifth."""
    items = np.random.default_rng(0).random((240, 60)).argsort(1)[:, :11]
    users, times = np.indices(items.shape)
    log = pa.table({"u": users.T.ravel(), "i": items.T.ravel(), "t": times.T.ravel()})
    recipe = {"model": {"width": 8}, "training": {"epochs": 1}, "optimizer": IDLE}
    given = {"user": "u", "item": "i", "time": "t", "recipe": recipe}
    valid = train(log[:-240], tmp_path, valid=log[-240:], **given)["valid"]
    assert valid["hit_rate@10"] == pytest.approx(0.2, abs=0.08)
