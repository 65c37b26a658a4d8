import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data.events import spill
from serrate.data.events.reading import Update
from serrate.errors import SerrateError


@pytest.fixture
def items():
    """Of every form, with gaps."""
    rng, count = np.random.default_rng(0), 700
    gaps = rng.random(count) < 0.2
    columns = {
        "item": [f"i{item}" for item in rng.permutation(count)],
        "brand": pa.array(
            [f"b\N{LATIN SMALL LETTER E WITH ACUTE}{n % 4}" for n in range(count)], mask=gaps
        ),
        "tags": [[f"t{tag}" for tag in range(n % 3)] if n % 7 else None for n in range(count)],
        "added": pa.array(1_700_000_000 - 9000 * np.arange(count), pa.timestamp("s"), mask=gaps),
        "price": pa.array(rng.random(count), mask=gaps),
        "image": [None, *rng.normal(size=(count - 1, 4)).tolist()],
    }
    return pa.table(columns)


def test_a_table_on_disk_gives_what_one_in_memory_does(
    fit, shop, items, same, tmp_path, monkeypatch
):
    def results(table):
        prepared = fit(items=table)
        encoder = prepared.encoder
        newer = items[::50].set_column(0, "item", [[f"i{item}" for item in range(10, 24)]])
        updated = Update.read(encoder, {"items": newer}, None, None).apply(encoder)
        rows = prepared.train.take(np.arange(len(prepared.train)))[0]
        return rows, encoder.encode_arrays(shop.events), updated.encode_arrays(shop.events)

    expected = results(items)
    for at in range(0, len(items), 99):
        pq.write_table(items[at : at + 99], tmp_path / f"{at}.parquet")
    monkeypatch.setattr(spill, "HELD_BYTES", 0)
    for ours, theirs in zip(results(str(tmp_path / "*.parquet")), expected, strict=True):
        same(ours, theirs)


def test_a_cache_that_cannot_take_a_table_is_named(fit, items, tmp_path, monkeypatch):
    encoder = fit(items=items).encoder
    (tmp_path / "file").touch()
    monkeypatch.setenv("SERRATE_CACHE", str(tmp_path / "file"))
    Update.read(encoder, {"items": items}, None, None)  # A small one needs no cache.
    monkeypatch.setattr(spill, "HELD_BYTES", 0)
    with pytest.raises(SerrateError, match=r"side table cannot be written.*SERRATE_CACHE"):
        Update.read(encoder, {"items": items}, None, None)


WATCHED = """
import re, sys, threading, time
import numpy as np, pyarrow.parquet as pq
from serrate.data import DataSettings, prepare
from serrate.data.events.reading import Update

def resident():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

def watch():
    while True:
        sizes.append(resident())
        time.sleep(0.005)

def dense(items):
    data = DataSettings(label="clicked", item="item", holdout=0)
    prepared = prepare("events.parquet", data=data, items=items)
    encoder, events = prepared.encoder, pq.read_table("events.parquet")
    updated = Update.read(encoder, {"items": "used.parquet"}, None, None).apply(encoder)
    scored = [each.encode_arrays(events) for each in (encoder, updated)]
    rows = [prepared.train.take(np.arange(len(events)))[0], *scored]
    return [array for arrays in rows for array in arrays]

expected, sizes = dense("used.parquet"), [resident()]
threading.Thread(target=watch, daemon=True).start()
np.testing.assert_equal(dense("items.parquet"), expected)
print(max(sizes) - sizes[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_table_takes_far_less_memory_than_its_size(tmp_path):
    rng, rows, parts = np.random.default_rng(0), 10_000, 32
    numbers = {f"number{at}": rng.random(rows) for at in range(16)}
    texts = {f"text{at}": [f"{n % 50:x>200}" for n in range(rows)] for at in range(4)}
    image = spill.vectors_column(rng.random((rows, 768), np.float32))
    part, used = pa.table({**numbers, **texts, "image": image}), []
    schema = part.append_column("item", [np.arange(rows)]).schema
    with pq.ParquetWriter(tmp_path / "items.parquet", schema, use_dictionary=False) as writer:
        for at in range(parts):
            writer.write_table(keyed := part.append_column("item", [at * rows + np.arange(rows)]))
            used.append(keyed.take(rng.choice(rows, 10, replace=False)))
    pq.write_table(used := pa.concat_tables(used), tmp_path / "used.parquet")
    events = {"item": rng.choice(used["item"], 1000), "clicked": rng.integers(2, size=1000)}
    pq.write_table(pa.table(events), tmp_path / "events.parquet")

    environment = os.environ | {"SERRATE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-c", WATCHED]
    grown = int(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert grown < parts * part.nbytes / 4
    print(grown, parts * part.nbytes)
