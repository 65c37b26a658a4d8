"""Features, against values worked out on paper."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data import Encoder
from serrate.errors import SerrateError

UNKNOWN, MISSING = 0, 1


def words(encoder, table):
    return encoder.vocabularies[table].cells().to_arrow().to_pylist()


def ids(encoder, column, values):
    return encoder.encode_arrays([{column: value} for value in values]).values.tolist()


def test_rare_and_unseen_values_share_a_row_and_null_has_another(fit):
    encoder = fit(pa.table({"x": ["a", "a", "b", None]}), min_count=2).encoder
    assert ids(encoder, "x", ["a", "b", "z", None]) == [2, UNKNOWN, UNKNOWN, MISSING]
    assert encoder.tables[0].rows == 3


def test_ids_are_distinct_and_kept_as_written(save, fit):
    written = ["007", "7", "68301e12", "10000169349117863715", "10000169349117863716"]
    path = save("ad,y\n" + "".join(f"{text},{y}\n" for text in written for y in (0, 1)))
    assert sorted(words(fit(path, label="y").encoder, "ad")) == sorted(written)


def test_a_size_cap_keeps_the_commonest_values(fit):
    encoder = fit(pa.table({"x": list("abbcccdddd")}), min_count=1, max_values=2).encoder
    assert words(encoder, "x") == ["d", "c"]


def test_a_large_vocabulary_equals_a_count_by_numpy(fit, contents):
    values = np.random.default_rng(0).zipf(1.2, 150_000) % 10**9
    prepared = fit(pa.table({"item_id": values}), min_count=3)
    distinct, counts = np.unique(values, return_counts=True)
    vocabulary = np.array([-1, -1, *map(int, words(prepared.encoder, "item_id"))])
    assert sorted(vocabulary[2:]) == distinct[counts >= 3].tolist()
    expected = np.where(np.isin(values, vocabulary), values, -1)
    assert vocabulary[contents(prepared.train)[1]].tolist() == expected.tolist()


def test_a_hashed_column_has_no_vocabulary_and_the_same_rows_everywhere(fit, contents):
    values = [f"v{at}" for at in range(500)]
    prepared = fit(pa.table({"x": values}), features={"x": {"hash": 10}})
    other = fit(pa.table({"x": ["other"]}), features={"x": {"hash": 10}}).encoder
    assert not prepared.encoder.vocabularies
    assert contents(prepared.train)[1] == ids(other, "x", values)
    assert set(ids(other, "x", values)) == set(range(2, 12))


def test_lists_in_parquet_and_in_text_are_alike(save, fit, contents, tmp_path):
    lists = pa.table({"tags": [["a", "b"], [], None, ["a"]], "y": [0, 1, 0, 1]})
    pq.write_table(lists, tmp_path / "log.parquet")
    for path in (tmp_path / "log.parquet", save("tags,y\na|b,0\n,1\n,0\na,1\n")):
        _, values, lengths, *_ = contents(fit(path, label="y", min_count=1).train)
        assert (values, lengths) == ([2, 3, 2], [2, 0, 0, 1])


def test_an_ordered_list_shares_a_table_and_keeps_its_last_items(fit, contents):
    rows = pa.table({"item": list("aaaab"), "seen": ["c b a", "", "b", "a", "a"]})
    seen = {"table": "item", "ordered": True, "max_length": 2, "separator": " "}
    prepared = fit(rows, features={"seen": seen}, min_count=1)
    assert [(t.name, t.features) for t in prepared.encoder.tables] == [("item", ("item", "seen"))]
    assert prepared.encoder.sparse[1].ordered
    _, values, lengths, *_ = contents(prepared.train)
    assert (values, lengths[5:]) == ([2, 2, 2, 2, 3, 3, 2, 3, 2, 2], [2, 0, 1, 1, 1])


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"tags": ["a:10|b:0.5", "a"]}, {"weight_separator": ":"}),
        ({"tags": ["a|b", "a"], "w": ["10|0.5", "1"]}, {"weights": "w"}),
        ({"tags": [["a", "b"], ["a"]], "w": [[10, 0.5], [1]]}, {"weights": "w"}),
    ],
)
def test_items_have_weights(columns, settings, fit, contents):
    table = pa.table(columns)
    prepared = fit(table, features={"tags": settings}, min_count=1)
    expected = [[2, 3, 2], [2, 1], [10, 0.5, 1]]
    assert contents(prepared.train)[1:4] == expected
    assert [a.tolist() for a in prepared.encoder.encode_arrays(table.to_pylist())[1:]] == expected


def test_weights_must_match_their_list(save, fit):
    with pytest.raises(SerrateError, match=r"line 3, column 'w'.*differ in length"):
        fit(save("tags,w\na|b,1|2\na|b,1\n"), features={"tags": {"weights": "w"}})


def test_numbers_are_scaled_as_asked_and_a_gap_is_marked(fit):
    values = np.random.default_rng(0).lognormal(size=1000).astype(np.float32)
    table = pa.table({"x": [*values.tolist(), None]})

    def encoded(scaling):
        arrays = fit(table, features={"x": {"scaling": scaling}}).encoder.encode_arrays(table)
        assert (arrays.dense[-1, 0], arrays.values[-1], arrays.values[0]) == (0, MISSING, 2)
        return arrays.dense[:-1, 0]

    def standard(numbers):
        return ((numbers - numbers.mean()) / numbers.std()).clip(-8, 8)

    np.testing.assert_array_equal(encoded("none"), values)
    np.testing.assert_allclose(encoded("standard"), standard(values), atol=1e-5)
    np.testing.assert_allclose(encoded("log"), standard(np.log1p(values)), atol=1e-5)
    quartiles = np.quantile(encoded("quantile"), [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [-0.674, 0, 0.674], atol=0.01)


def test_buckets_hold_equal_shares_and_take_any_number(fit, contents):
    prepared = fit(pa.table({"x": np.arange(100) + 0.5}), features={"x": {"buckets": 4}})
    assert contents(prepared.train)[1] == np.repeat([2, 3, 4, 5], 25).tolist()
    extremes = [-np.inf, 1e300, 10**400, None]
    with pytest.warns(UserWarning, match="infinite"):
        arrays = prepared.encoder.encode_arrays([{"x": x} for x in extremes])
    assert arrays.values.tolist() == [2, 5, 5, MISSING]
    assert np.isfinite(arrays.dense).all()


def test_a_timestamp_gives_its_parts(fit):
    parts = ["hour", "weekday", "day", "month"]
    encoder = fit(pa.table({"at": ["2024-01-01"]}), features={"at": {"parts": parts}}).encoder
    assert encoder.keys == [f"at.{part}" for part in parts]
    thursday = "2024-02-29T23:30:00-02:00"  # In UTC it is 01:30 on Friday, 1 March.
    assert ids(encoder, "at", [thursday]) == [2 + 1, 2 + 4, 2 + 0, 2 + 2]
    assert ids(encoder, "at", [None]) == [MISSING] * 4


def test_a_cross_has_a_row_for_each_pair(fit, contents):
    rows = pa.table({"a": list("xxyyxxyy"), "b": list("xyxyxyxy")})
    prepared = fit(rows, features={"ab": {"cross": ["a", "b"]}})
    crossed = contents(prepared.train)[1][16:]
    assert crossed[:4] == crossed[4:]
    assert len(set(crossed)) == 4


def test_records_frames_and_the_cache_agree_whatever_the_batch(log, fit, contents):
    prepared = fit(log, label="clicked", features={"pair": {"cross": ["country", "price"]}})
    encoder, expected = prepared.encoder, contents(prepared.train)[:3]
    for rows in (log, pa.Table.from_pylist(log), pandas.DataFrame(log), polars.DataFrame(log)):
        assert [part.tolist() for part in encoder.encode_arrays(rows)[:3]] == expected
    with ThreadPoolExecutor(4) as pool:
        for at, alone in enumerate(pool.map(encoder.encode_arrays, ([row] for row in log))):
            cached, _ = prepared.train.take(np.array([at]))
            assert [part.tolist() for part in alone[:3]] == [part.tolist() for part in cached[:3]]
    assert len(encoder.encode([])) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "cheap"}, "row 1, field 'price': 'cheap' is not a number"),
        ({"country": {"a": 1}}, "row 1, field 'country': .* is not a single value"),
        ({"country": "\ud800"}, "row 1, field 'country': the text is not valid Unicode"),
        ({"seen_at": "soon"}, "row 1, field 'seen_at'"),
        ({"tags": [["a"]]}, "row 1, field 'tags'"),
    ],
)
def test_a_bad_record_is_named_by_row_and_field(change, message, log, fit):
    with pytest.raises(SerrateError, match=message):
        fit(log, label="clicked").encoder.encode([log[0], log[1] | change])


def test_an_absent_field_is_not_taken_for_a_missing_value(log, fit):
    with pytest.raises(SerrateError, match="row 0, field 'country': the field is absent"):
        fit(log, label="clicked").encoder.encode([{"User ID": 1}])


def test_a_stored_encoder_encodes_alike_and_damage_is_named(log, fit, tmp_path):
    encoder = fit(log, label="clicked").encoder
    encoder.save(tmp_path)
    np.testing.assert_equal(Encoder.load(tmp_path).encode_arrays(log), encoder.encode_arrays(log))
    record, arrays = encoder.state()
    with pytest.raises(SerrateError, match="damaged"):
        Encoder.from_state(record, arrays | {"country.offsets": np.array([0, 10**9])})
    path = tmp_path / "encoder.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(SerrateError, match="Upgrade"):
        Encoder.load(tmp_path)


def test_continuing_keeps_known_rows_and_scaling_and_adds_new_values(fit, contents):
    base = fit(pa.table({"x": list("aab"), "n": [1.5, 2.5, 3.5]}), min_count=1).encoder
    prepared = fit(pa.table({"x": list("bcc"), "n": [100.0, 2.5, 7.0], "z": [1] * 3}), base=base)
    assert [c.name for c in prepared.summary.columns if c.role == "left out"] == ["z"]
    assert words(base, "x") == ["a", "b"]
    assert words(prepared.encoder, "x") == ["a", "b", "c"]
    assert prepared.encoder.schema.numbers == base.schema.numbers
    assert contents(prepared.train)[1] == [3, 4, 4]
