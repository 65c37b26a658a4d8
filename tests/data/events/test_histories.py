import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from serrate.data import DataSettings, FeatureSettings, prepare
from serrate.data.events.reading import Update, with_events
from serrate.data.scan import Scan
from serrate.data.settings import Reading
from serrate.errors import SerrateError


def lists_of(encoder, arrays, name):
    """A list feature's rows, as the items' own ids."""
    ids = ["?", "", *encoder.vocabularies["item"].cells().to_arrow().to_pylist()]
    bags = arrays.to_batch(encoder.keys).sparse_features[name]
    return [[ids[row] for row in bag.tolist()] for bag in bags.to_dense()]


def earlier(events, row):
    own = (e for e in events if e["user"] is not None and e["user"] == row["user"])
    return sorted((e for e in own if e["ts"] < row["ts"]), key=lambda event: event["ts"])


def test_rows_of_both_sets_get_the_strictly_earlier_items_with_ties_in_file_order(fit, shop):
    prepared, events = fit(history_labels=True), shop.events.to_pylist()
    start = sorted(event["ts"] for event in events)[len(prepared.train)]
    for dataset, late in ((prepared.train, False), (prepared.valid, True)):
        pasts = [earlier(events, event) for event in events if (event["ts"] >= start) == late]
        arrays = dataset.take(np.arange(len(dataset)))[0]
        seen = [[event["item"] for event in past][-5:] for past in pasts]
        liked = [[event["item"] for event in past if event["clicked"]][-5:] for past in pasts]
        assert lists_of(prepared.encoder, arrays, "history") == seen
        assert lists_of(prepared.encoder, arrays, "history.positives") == liked
    assert 50 <= len(prepared.valid) <= 70


def test_counts_and_recencies_are_those_of_the_earlier_events(fit, shop):
    context, events = fit(history_labels=True).encoder.context, shop.events.to_pylist()
    for row in context.fill(events):
        past = earlier(events, row)
        repeats = [event for event in past if event["item"] == row["item"]]
        expected = {
            "count": len(past),
            "recency": row["ts"] - past[-1]["ts"] if past else np.nan,
            "repeats": len(repeats),
            "repeat_recency": row["ts"] - repeats[-1]["ts"] if repeats else np.nan,
            "mean_label": np.mean([event["clicked"] for event in past]) if past else np.nan,
        }
        found = {name: row[f"history.{name}"] for name in expected}
        assert found == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("seed", range(3))
def test_changing_any_later_event_changes_no_earlier_row(fit, shop, seed):
    rng, events = np.random.default_rng(seed), shop.events.to_pylist()
    moment, changed = events[seed]["ts"], []
    for event in events:
        if event["ts"] >= moment:
            other = {"item": f"i{rng.integers(21)}", "user": int(rng.integers(12))}
            event = other | {"ts": moment + int(rng.integers(3)), "clicked": 1 - event["clicked"]}
        changed.append(event)
    rows = [event for event in events if event["ts"] <= moment]

    def features(log):
        encoder = fit(log, history_labels=True, min_count=1).encoder
        numbers = [name for name in encoder.context.derived if name not in encoder.context.spans]
        lists = [lists_of(encoder, encoder.encode_arrays(rows), n) for n in encoder.context.spans]
        return lists, [[row[name] for name in numbers] for row in encoder.context.fill(rows)]

    np.testing.assert_equal(features(changed), features(events))


def test_cache_files_frames_and_records_give_the_same_rows(fit, shop, same):
    prepared = fit(holdout=0, history_labels=True)
    cached, encoder = prepared.train.take(np.arange(len(shop.events)))[0], prepared.encoder
    same(encoder.encode_arrays(shop.events), cached)
    same(encoder.encode_arrays(shop.events.to_pylist()), cached)
    same(next(Scan(encoder, shop.events).arrays())[0], cached)
    assert not len(next(Scan(encoder, shop.events[:0]).arrays())[0].dense)


def test_a_request_with_no_time_comes_after_every_event(fit, shop, same):
    encoder, events = fit().encoder, shop.events.to_pylist()
    rows = [{"user": 3, "item": "i1"}, {"user": "new", "item": "i1"}, {"user": None, "item": "i1"}]
    past = earlier(events, {"user": 3, "ts": np.inf})
    arrays = encoder.encode_arrays(rows)
    assert lists_of(encoder, arrays, "history") == [[e["item"] for e in past[-5:]], [], []]
    recency = max(event["ts"] for event in events) - past[-1]["ts"]
    assert encoder.context.fill(rows)[0]["history.recency"] == recency
    same(encoder.encode_arrays([{**row, "User": row.pop("user")} for row in rows]), arrays)


def test_any_number_orders_events_and_is_no_feature(fit, shop):
    steps = pc.divide(pc.subtract(shop.events["ts"], 1_700_000_000), 7200.0)
    events = shop.events.set_column(2, "step", steps)
    encoder, dated = fit(events, time="step").encoder, fit().encoder
    expected = lists_of(dated, dated.encode_arrays(shop.events), "history")
    assert lists_of(encoder, encoder.encode_arrays(events), "history") == expected
    assert "step" not in encoder.dense_names


def test_disk_does_not_grow_with_the_length_of_a_history(fit):
    short, long = (fit(history_length=length).folder / "train.rows" for length in (1, 500))
    sizes = [sum(file.stat().st_size for file in f.parent.iterdir()) for f in (short, long)]
    assert abs(sizes[0] - sizes[1]) < 100


def test_a_continued_run_keeps_the_old_events_and_counts_an_overlap_once(fit, shop):
    events = shop.events.sort_by("ts")
    first = fit(events[:400]).encoder
    second = fit(events[300:], users=None, items=None, base=first).encoder
    whole = fit(events).encoder
    for name in ("history.count", "history.repeats", "brand"):
        ours, theirs = (each.context.fill(events.to_pylist()) for each in (second, whole))
        assert [row[name] for row in ours] == [row[name] for row in theirs]


def test_events_with_no_user_are_counted(fit, shop):
    note = f"{shop.events['user'].null_count} events lack a user or an item"
    assert note in str(fit().summary)


def test_a_column_named_history_keeps_its_name(fit, shop):
    events = shop.events.append_column("History", shop.events["item"])
    assert {"History", "history1"} <= set(fit(events).encoder.keys)
    with pytest.raises(SerrateError, match="cut from the stored events"):
        fit().encoder.encode([{"user": 1, "item": "i1", "history": ["i2"]}])


@pytest.mark.parametrize(("rules", "earned"), [(1, {"a", "b", "once"}), (2, {"a", "b"})])
def test_an_item_earns_no_row_by_standing_in_a_list(rules, earned):
    rows = {"item": ["once", *"abababab"], "seen": ["", *["once|a"] * 8], "y": [1, *[0, 1] * 4]}
    data = DataSettings(label="y", holdout=0, rules=rules)
    features = {"seen": FeatureSettings(role="list", table="item")}
    texts = prepare(pa.table(rows), data=data, features=features).encoder.vocabularies["item"]
    assert set(texts.cells().to_arrow().to_pylist()) == earned


def test_given_histories_replace_the_stored_ones_and_need_no_labels(fit):
    encoder, row = fit(history_labels=True).encoder, {"user": 3, "item": "i1"}
    log = [{"user": "3", "item": f"i{at}", "ts": 1_700_000_009 - at} for at in range(3)]
    update = Update.read(encoder, {"history": log}, None, None)
    fresh = update.apply(encoder)
    assert lists_of(fresh, fresh.encode_arrays([row]), "history") == [["i2", "i1", "i0"]]
    assert lists_of(fresh, fresh.encode_arrays([row]), "history.positives") == [[]]
    assert update.notes == ["3 events of the histories have no 'clicked'."]
    for rows, added in (([row], 0), ([{**row, "ts": None}, log[0]], 1)):
        more = with_events(encoder, rows, Reading()).context.histories
        assert len(more) == len(encoder.context.histories) + added


def test_the_times_are_read_in_the_form_that_a_recipe_gives(fit):
    days = ["02/01/2024", "01/02/2024", "03/01/2024"] * 4
    log = [{"user": 1, "item": "a", "ts": day, "clicked": at % 2} for at, day in enumerate(days)]
    features = {"ts": FeatureSettings(format="%d/%m/%Y")}
    context = fit(log, users=None, items=None, features=features).encoder.context
    assert [row["history.count"] for row in context.fill(log[:3])] == [0, 8, 4]


@pytest.mark.parametrize(
    ("other", "kind"),
    [("int32", "int32"), ("int64", "int64"), ("double", "int64"), ("string", "string")],
)
def test_numbered_ids_stay_numbers_across_files_and_days(fit, other, kind, tmp_path):
    for day, own in enumerate(["int32", other]):
        ids = pa.array(np.arange(40) % 5 + 3 * day).cast(own)
        events = {"user": ids, "item": ids, "ts": np.arange(40) + 40 * day, "clicked": [0, 1] * 20}
        pq.write_table(pa.table(events), tmp_path / f"{day}.parquet")
    alone = {"users": None, "items": None}
    first = fit(tmp_path / "0.parquet", **alone).encoder
    for prepared in fit(tmp_path, **alone), fit(tmp_path / "1.parquet", base=first, **alone):
        histories = prepared.encoder.context.histories
        assert histories.items.type == histories.timeline.ids.type == kind
