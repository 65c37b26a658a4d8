"""Arrow streams of every kind give what their table gives."""

import gc
import tempfile

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from serrate.data.scan import Scan
from serrate.data.sources import fingerprint
from serrate.errors import SerrateError


def once(table):
    return pa.RecordBatchReader.from_batches(table.schema, iter(table.to_batches(64)))


class Foreign:
    def __init__(self, table):
        self._reader = once(table)

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


STREAMS = {
    "reader": once,
    "any library's": Foreign,
    "dataset": ds.dataset,
    "scanner": lambda table: ds.Scanner.from_batches(once(table)),
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "duckdb": duckdb.from_arrow,
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_is_learnt_and_scored_as_its_table(kind, log, fit, contents):
    table, settings = pa.Table.from_pylist(log), {"holdout": 0.2, "split_by": "seen_at"}
    whole, streamed = (fit(x, label="clicked", **settings) for x in (table, STREAMS[kind](table)))
    assert contents(streamed.train) == contents(whole.train)
    assert contents(streamed.valid) == contents(whole.valid)
    dense = [arrays.dense for arrays, _, _ in Scan(whole.encoder, STREAMS[kind](table)).arrays()]
    np.testing.assert_equal(
        np.concatenate(dense), whole.encoder.encode_arrays(STREAMS[kind](table)).dense
    )


def test_a_stream_has_the_digest_of_its_table(log):
    table = pa.table(once(pa.Table.from_pylist(log)))
    assert fingerprint(once(table)) == fingerprint(table) != fingerprint(once(table[1:]))


def test_a_stream_is_never_whole_in_memory_and_leaves_no_file(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "serrate-stream-killed").mkdir()
    (tmp_path / "serrate-stream-killed/batches").touch()
    rows, held = np.arange(20_000), []

    def batches():
        for _ in range(50):
            held.append(pa.total_allocated_bytes())
            yield pa.record_batch({"item": pa.array(rows % 9).cast(pa.string()), "y": rows % 2})

    stream = pa.RecordBatchReader.from_batches(next(batches()).schema, batches())
    assert len(fit(stream, label="y").train) == 50 * len(rows)
    assert max(held) - min(held) < 5 * next(batches())["item"].nbytes
    gc.collect()
    assert not list(tmp_path.glob("serrate-*"))


def test_a_stream_that_breaks_is_not_learnt_in_part(log, fit):
    table = pa.Table.from_pylist(log)

    def batches():
        yield from table.to_batches()
        raise OSError("the connection was lost")

    with pytest.raises(SerrateError, match="the connection was lost"):
        fit(pa.RecordBatchReader.from_batches(table.schema, batches()), label="clicked")
