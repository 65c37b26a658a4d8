import tomllib

import pyarrow.compute as pc
import pytest
import torch
from safetensors.torch import load_file

from serrate import Predictor, SerrateError
from serrate.workflow import evaluate, train
from serrate.workflow.click_log import generate_clicks


def user_state(run):
    """The user table's weights and its optimizer's sums, as stored."""
    tensors = load_file(run / "state" / "tensors-0.safetensors")
    return [value for name, value in sorted(tensors.items()) if ".user_id.weight" in name]


def with_new_users(log):
    return log.set_column(0, "user_id", pc.add(log["user_id"], 10_000))


def test_known_values_keep_their_rows_and_state_and_new_ones_are_added(
    run, clicks, tmp_path, contents
):
    before = contents(run)
    train(with_new_users(clicks), tmp_path, start_from=run)
    assert contents(run) == before

    (old_weights, old_sums), (weights, sums) = user_state(run), user_state(tmp_path)
    known = slice(2, len(old_weights))  # Rows 0 and 1 are for unknown and missing values.
    assert torch.equal(weights[known], old_weights[known])
    assert torch.equal(sums[known], old_sums[known])
    assert old_sums[known].all()
    assert len(sums) > known.stop and sums[known.stop :].all()

    old, new = (Predictor.load(folder).encoder.encode(clicks) for folder in (run, tmp_path))
    assert torch.equal(*(batch.sparse_features["user_id"].values() for batch in (old, new)))


@pytest.mark.slow
def test_a_day_of_only_new_users_costs_the_old_ones_little(tmp_path):
    log = generate_clicks(60_000)[0]
    old = log.filter(pc.field("user_id") <= 350)
    train(old[8000:], tmp_path / "first", label="clicked")
    before = evaluate(tmp_path / "first", old[:8000])["auc"]
    assert before > 0.7
    for last_user in (360, 500):  # A small day, and a large one.
        new = log.filter((pc.field("user_id") > 350) & (pc.field("user_id") <= last_user))
        train(new, out := tmp_path / str(last_user), start_from=tmp_path / "first")
        assert evaluate(out, old[:8000])["auc"] > before - 0.01
        assert evaluate(out, new)["auc"] > evaluate(tmp_path / "first", new)["auc"] + 0.02


def test_the_dense_rate_falls_once_and_batches_do_not_shrink(clicks, tmp_path):
    days = [tmp_path / str(day) for day in range(3)]
    train(clicks, days[0], label="clicked", recipe={"training": {"epochs": 1}})
    train(clicks[:200], days[1], start_from=days[0])
    train(clicks[:200], days[2], start_from=days[1])
    first, *later = (tomllib.loads((day / "recipe.toml").read_text()) for day in days)
    for recipe in later:
        assert recipe["training"]["batch_size"] == first["training"]["batch_size"]
        rate = first["optimizer"]["dense"]["lr"]
        assert recipe["optimizer"]["dense"]["lr"] == pytest.approx(rate / 10)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"model": {"width": 4}}, r"model\.width is \d+, not 4"),
        ({"data": {"label": "device"}}, r"data\.label"),
        ({"data": {"ignore": "price"}}, r"data\.ignore"),
        ({"optimizer": {"tables": {"name": "SGD"}}}, r"optimizer\.tables\.name"),
    ],
)
def test_settings_that_the_stored_state_rules_out_are_refused(
    run, clicks, tmp_path, recipe, message
):
    with pytest.raises(SerrateError, match=message):
        train(clicks, tmp_path / "next", start_from=run, recipe=recipe)
    assert not list(tmp_path.iterdir())


def test_the_earlier_run_must_be_finished_and_apart_from_the_new_one(run, clicks, tmp_path):
    for out in (run, run / "next"):
        with pytest.raises(SerrateError, match="untouched"):
            train(clicks, out, start_from=run, resume=True)
    with pytest.raises(SerrateError, match="finished run"):
        train(clicks, tmp_path / "next", start_from=tmp_path / "absent")
