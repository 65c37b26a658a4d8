import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data import Encoder
from serrate.data.events.reading import Update
from serrate.data.scan import Scan
from serrate.data.values.frames import as_arrow
from serrate.errors import SerrateError


def test_the_join_gives_what_a_table_joined_by_hand_does(fit, shop, same):
    users = {int(row.pop("user")): row for row in shop.users.to_pylist()}
    items = {row.pop("item"): row for row in shop.items.to_pylist()}
    events = shop.events.to_pylist()
    by_hand = [e | users.get(e["user"], {}) | items.get(e["item"], {}) for e in events]
    ours = fit(history_length=0)
    theirs = fit(by_hand, users=None, items=None, history_length=0)
    assert ours.encoder.keys == theirs.encoder.keys
    rows = np.arange(len(theirs.train))
    same(ours.train.take(rows)[0], theirs.train.take(rows)[0])
    same(ours.encoder.encode_arrays(events), theirs.encoder.encode_arrays(as_arrow(by_hand)))
    lacking = sum(event["item"] == "i20" for event in events)
    assert f"{lacking} of 600 rows ({lacking / 600:.1%}) found no row in the items" in str(
        ours.summary
    )


def test_each_event_gets_the_row_that_held_at_its_time(fit, shop):
    rng, events = np.random.default_rng(1), shop.events.to_pylist()
    times = sorted({event["ts"] for event in events})
    prices = [
        {"item": f"i{item}", "ts": int(time), "price": rng.random()}
        for item in range(20)
        for time in rng.choice(times, 4, replace=False)
    ]
    context = fit(items=prices).encoder.context
    for row in context.fill([*events, {"user": 1, "item": "i3"}]):
        held = [p for p in prices if p["item"] == row["item"] and p["ts"] <= (row["ts"] or np.inf)]
        assert row["price"] == (max(held, key=lambda p: p["ts"])["price"] if held else None)


def test_later_rows_replace_a_key_from_their_time_on(fit, shop):
    start = 1_700_000_000
    prices = [
        {"item": f"i{item}", "ts": start + step, "price": item + step + 0.5}
        for item in range(20)
        for step in (0, 100)
    ]
    encoder = fit(items=prices).encoder

    def prices_of(item, rows):
        context = Update.read(encoder, {"items": rows}, None, None).apply(encoder).context
        asked = [{"user": 1, "item": item, "ts": start + step} for step in (0, 50, 100)]
        return [row["price"] for row in context.fill(asked)]

    assert prices_of("i0", [{"item": "i0", "ts": start + 50, "price": 9}]) == [0.5, 9, 9]
    assert prices_of("i0", [{"item": "i0", "price": 9}]) == [9, 9, 9]
    assert prices_of("i1", [{"item": "i0", "price": 9}]) == [1.5, 1.5, 101.5]
    assert prices_of("new", [{"item": "new", "price": 9}]) == [9, 9, 9]


def test_a_column_of_the_request_overrides_the_stored_one(fit, same):
    encoder = fit().encoder
    rows = [{"user": 1, "item": "i1", "Brand": "b2"}, {"user": 1, "item": "i1"}]
    assert [row["brand"] for row in encoder.context.fill(rows)] == ["b2", "b1"]
    same(encoder.encode_arrays(pa.Table.from_pylist(rows[:1])), encoder.encode_arrays(rows[:1]))


def test_columns_of_one_name_are_told_apart(fit, shop):
    events = shop.events.append_column("brand", shop.events["item"])
    items = shop.items.append_column("Age", pa.array(np.arange(20) / 7))
    encoder = fit(events, items=items).encoder
    (row,) = encoder.context.fill([{"user": 2, "item": "i7", "brand": "own"}])
    names = "brand", "items.brand", "users.age", "items.Age"
    assert [row[name] for name in names] == ["own", "b3", 22.5, 1.0]
    assert set(names) <= set(encoder.inputs)


def test_a_side_file_is_read_in_its_own_notation(fit, tmp_path):
    lines = [f"{user};{user},25;{user + 14}/02/2020" for user in range(12)]
    (tmp_path / "users.csv").write_text("\n".join(["user;height;joined", *lines]))
    fit(users=tmp_path / "users.csv").encoder.save(tmp_path)
    (row,) = Encoder.load(tmp_path).context.fill([{"user": 3.0, "item": "i1"}])
    assert (row["height"], str(row["joined"])) == (3.25, "2020-02-17 00:00:00")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,age\n1,2.5", r"users.csv has no column 'user'.*'id', 'age'. --users is joined by it"),
        ("user,age\n1,2.5\n2,3\n1.0,4", r"users.csv, line 4.*'1' is repeated from .*line 2.*Keep"),
        ("user,age\n1,2.5\n,3", r"users.csv, line 3, column 'user': the row has no key"),
        ("user,age\nu1,2.5\nu2,3", r"No event finds.*\(int64\).*users.csv, line 2 has 'u1'"),
        ("user,age\n01,2.5\n11,3", r"different types.*has '1'.*users.csv, line 2 has '01'"),
        ("user,ts,age\n1,2020-01-01,2.5\n1,soon,3", r"users.csv, line 3, column 'ts': 'soon'"),
        ("user,ts,age\n1,2020-01-01,2.5\n1,2020-01-01,3", r"line 3.*at the same time"),
        ("user,ts,age\n1,2030-01-01,2.5\n2,2030-01-01,3", r"all later than their events"),
        ("user,age\n", r"users.csv has no rows"),
    ],
)
def test_a_bad_table_is_refused_by_file_row_and_fix(fit, tmp_path, text, message):
    (tmp_path / "users.csv").write_text(text)
    with pytest.raises(SerrateError, match=message):
        fit(users=tmp_path / "users.csv")


@pytest.mark.parametrize(("cell", "reason"), [("soon", "'soon' is not"), ("", "the row has no")])
def test_a_time_that_cannot_be_read_is_refused_by_its_line(fit, tmp_path, cell, reason):
    lines = [f"{day % 3},i{day % 2},2024-01-{day:02},{day % 2}" for day in range(1, 29)]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,ts,clicked", *lines, f"1,i1,{cell},0"]))
    with pytest.raises(SerrateError, match=f"log.csv, line 30, column 'ts': {reason}"):
        fit(tmp_path / "log.csv")
    assert "Skipped 1 bad row" in str(fit(tmp_path / "log.csv", skip_bad_rows=True).summary)


def test_a_table_needs_its_key_named(fit):
    with pytest.raises(SerrateError, match="Name its column with --user"):
        fit(user=None)


def test_a_bad_row_of_a_table_is_skipped_and_counted_on_request(fit, tmp_path):
    lines = [f"{user},{'#REF!' if user == 2 else user + 0.5}" for user in range(12)]
    (tmp_path / "users.csv").write_text("\n".join(["user,height", *lines]))
    with pytest.raises(SerrateError, match=r"users.csv, line 4, column 'height'"):
        fit(users=tmp_path / "users.csv", numeric="height")
    prepared = fit(users=tmp_path / "users.csv", numeric="height", skip_bad_rows=True)
    rows = prepared.encoder.context.fill([{"user": user, "item": "i1"} for user in (1, 2, 3)])
    assert [row["height"] for row in rows] == [1.5, None, 3.5]
    assert "Skipped 1 bad row" in str(prepared.summary)


def test_a_tables_vectors_are_stored_once_and_not_for_each_event(fit, shop, same, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(20, 64)).astype(np.float32)
    items = pa.table({"item": shop.items["item"], "image": [None, *vectors[1:].tolist()]})
    ours = fit(items=items, holdout=0)
    images = dict(zip(*items.to_pydict().values(), strict=True))
    column = pa.array(map(images.get, shop.events["item"].to_pylist()))
    theirs = fit(shop.events.append_column("image", column), items=None, holdout=0)
    expected = theirs.train.take(np.arange(600))[0]
    same(ours.train.take(np.arange(600))[0], expected)
    for rows in (shop.events, shop.events.to_pylist()):
        same(ours.encoder.encode_arrays(rows), expected)
    continued = fit(users=None, items=items[:5], holdout=0, base=ours.encoder)
    same(continued.train.take(np.arange(600))[0], expected)
    assert (ours.folder / "train.rows").stat().st_size < 600 * vectors[0].nbytes / 2

    uneven = items.set_column(1, "image", [[*vectors[1:].tolist(), [0.5, 0.25]]])
    pq.write_table(uneven, tmp_path / "items.parquet")
    with pytest.raises(SerrateError, match=r"items.parquet, row 20, column 'image'.*2 number"):
        fit(items=tmp_path / "items.parquet")


def test_further_rows_may_lack_what_came_from_folders_or_only_some_files(fit, shop, tmp_path):
    sized = shop.items[10:].append_column("size", pa.array(np.arange(10) / 3))
    for shelf, rows in {"a": shop.items[:10], "b": sized}.items():
        (folder := tmp_path / "items" / f"shelf={shelf}").mkdir(parents=True)
        pq.write_table(rows, folder / "part.parquet")
    encoder = Encoder.load(fit(items=tmp_path / "items").folder)
    new = shop.items[11:12]
    update = Update.read(encoder, {"items": new}, None, None)
    rows = update.apply(encoder).context.fill([{"user": 1, "item": i} for i in ("i11", "i13")])
    np.testing.assert_equal([(r["shelf"], r["size"]) for r in rows], [("", np.nan), ("b", 1)])
    assert [note.split(" row")[0] for note in update.notes] == [
        f"Column {name!r} is absent from 1" for name in ("shelf", "size")
    ]
    with pytest.raises(SerrateError, match=r"no column 'brand'.*Add it"):
        Update.read(encoder, {"items": new.drop_columns("brand")}, None, None)


def test_what_is_passed_over_among_further_rows_is_named(fit, shop, tmp_path):
    pq.write_table(shop.items.append_column("colour", shop.items["brand"]), tmp_path / "a.parquet")
    pq.write_table(shop.items[:0], tmp_path / "b.parquet")
    assert Update.read(fit().encoder, {"items": tmp_path}, None, None).notes == [
        f"Passed over {tmp_path / 'b.parquet'}: no rows.",
        "Passed over the column 'colour': not read by the model.",
    ]


def test_a_column_that_scoring_does_not_read_is_named(fit):
    row = {"User": 1, "item": "i1", "Brand": "b2", "brnad": "b3", "clicked": 1, "order": 7}
    list(scan := Scan(fit().encoder, [row], keep=["Order"]))
    assert scan.notes[0] == "Passed over the column 'brnad': not read by the model."


def test_a_missing_column_is_not_told_by_those_that_are_joined(fit, shop):
    encoder = fit(shop.events.append_column("page", shop.events["item"])).encoder
    with pytest.raises(SerrateError, match=r"'page'. Its columns: 'user', 'item'\. .*add it"):
        Scan(encoder, [{"user": 1, "item": "i1"}])


def test_a_history_cannot_be_kept_beside_the_scores(fit, shop):
    with pytest.raises(SerrateError, match="Leave it out of --keep"):
        Scan(fit().encoder, shop.events, keep=["history"])
