"""Rows on their way to a model, and scores on their way to a file."""

import csv
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data.scan import Scan
from serrate.data.scores import write_scores
from serrate.data.sources import delimited
from serrate.errors import SerrateError


@pytest.fixture
def score(fit, tmp_path):
    """Write the column `x` of a source as its score."""
    rows = pa.table({"x": [0.5, 1.5], "y": [0, 1]})
    encoder = fit(rows, label="y", features={"x": {"scaling": "none"}}).encoder

    def run(source, name, keep=()):
        with write_scores(tmp_path / name, encoder) as write:
            for arrays, _, kept in Scan(encoder, source, keep=keep, batch_size=7).arrays():
                write(arrays.dense[:, 0], kept)
        return tmp_path / name

    return run


def test_scores_keep_the_order_of_the_input(score, save, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
    files = [
        save(
            "id,x\n" + "".join(f"{at:05d},{at}\n" for at in range(start, start + 500)),
            f"{start}.csv",
        )
        for start in (500, 0)
    ]
    expected = [f"{at:05d},{at}" for at in [*range(500, 1000), *range(500)]]
    assert score(files, "out.csv", ["id"]).read_text().splitlines() == ["id,score", *expected]


def test_a_feature_may_be_kept_under_another_spelling(score, save):
    assert score(save("X,y\n2,0\n"), "out.csv", ["X"]).read_text() == "X,score\n2,2\n"
    assert score(save("x,y\n2,0\n"), "out.csv", ["X"]).read_text() == "X,score\n2,2\n"


def test_batches_of_any_size_hold_the_same_rows(log, fit):
    encoder = fit(log, label="clicked").encoder
    for at, (arrays, _, _) in enumerate(Scan(encoder, log, batch_size=30).arrays()):
        np.testing.assert_equal(arrays, encoder.encode_arrays(log[30 * at : 30 * at + 30]))
    assert at == 6


def test_kept_cells_come_out_as_they_went_in_but_never_as_formulas(score, save, as_csv):
    same = ["007", " padded ", 'a,"b"', "two\nlines", "a\rb", "-5", "+1.5e3", "", "1.50", "é"]
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx"]
    path = save(as_csv([{"=id": text, "x": 1} for text in same + formulas], lineterminator="\r\n"))
    with gzip.open(score(path, "out.csv.gz", ["=id"]), "rt", encoding="utf-8", newline="") as file:
        found = [row[0] for row in csv.reader(file)]
    assert found == ["'=id", *same, *(f"'{text}" for text in formulas)]
    table = pq.read_table(score(path, "out.parquet", ["=id"]))
    assert table["=id"].fill_null("").to_pylist() == same + formulas


def test_parquet_keeps_the_types_of_kept_columns(score):
    table = pa.table(
        {"id": pa.array([2**64 - 1, None], pa.uint64()), "tags": [["a"], []], "x": [1, 2]}
    )
    written = pq.read_table(score(table, "out.parquet", ["id", "tags"]))
    assert written.select(["id", "tags"]).to_pylist() == table.select(["id", "tags"]).to_pylist()
    assert written.schema.field("id").type == pa.uint64()


def test_no_rows_give_a_header(score, save):
    assert score(save("id,x\n"), "out.csv", ["id"]).read_text() == "id,score\n"


def test_a_late_failure_leaves_the_older_file_and_nothing_else(score, save, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
    path, out = save("id,x\n" + "a,1\n" * 1000 + "b,oops\n"), save("older", "out/scores.csv")
    with pytest.raises(SerrateError, match="line 1002, column 'x'"):
        score(path, "out/scores.csv")
    assert list(out.parent.iterdir()) == [out]
    assert out.read_text() == "older"


def test_unknown_values_are_counted_and_many_are_warned_of(log, fit):
    scan = Scan(fit(log, label="clicked").encoder, [r | {"item_id": "new"} for r in log])
    list(scan.arrays())
    assert "200 in 'item_id'" in scan.notes[0]
    assert "100% of the values of 'item_id' are unknown" in scan.notes[1]


def test_kept_moments_past_the_year_9999_are_written(score):
    moments = pa.array([0, 253_402_300_800, None], pa.timestamp("s"))
    lists = pa.ListArray.from_arrays([0, 2, 2, 3], moments)
    table = pa.table({"at": moments, "all": lists, "x": [1, 2, 3]})
    with score(table, "out.csv", ["at", "all"]).open() as file:
        rows = list(csv.DictReader(file))
    both = ["1970-01-01 00:00:00", "10000-01-01 00:00:00"]
    assert [row["at"] for row in rows] == [*both, ""]
    assert json.loads(rows[0]["all"]) == both
