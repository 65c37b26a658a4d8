"""A preparation that is killed, or shared, ends as an unbroken one of one process does."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from filelock import FileLock

from serrate.data import DataSettings, FeatureSettings, prepare
from serrate.data.cache import dataset, staging
from serrate.data.parsing import Parser
from serrate.errors import SerrateError

ROWS, FILES = 3000, 6
SETTINGS = {
    "random": {"label": "y", "weight": "w", "group": "user", "skip_bad_rows": True},
    "by time": {"label": "y", "split_by": "seen_at", "skip_bad_rows": True},
}
FEATURES = {
    "seen": {"table": "item"},
    "tags": {"weight_separator": ":"},
    "device": {"hash": 50},
    "price": {"role": "numeric"},
}

# Prepares as the tests do. With a number, it is killed as it comes to make that many marks.
PROCESS = """
import json, os, signal, sys
from pathlib import Path
from serrate.data import DataSettings, FeatureSettings, prepare
from serrate.data.cache import dataset, journal, staging

log, cache, data, features, marks = json.loads(sys.argv[1])
staging._MARK_SECONDS, dataset._HUGE_PAGE, mark, made = 0, 1 << 16, journal.Journal.mark, []

def mark_or_die(self, facts):
    made.append(facts)
    if len(made) == marks:
        os.kill(os.getpid(), signal.SIGKILL)
    mark(self, facts)

journal.Journal.mark = mark_or_die
features = {name: FeatureSettings(**keys) for name, keys in features.items()}
prepare(log, data=DataSettings(**data), features=features, cache=Path(cache))
"""


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("days"), np.random.default_rng(0)
    for day in range(FILES):
        items = [[f"é{item}" for item in row] for row in rng.zipf(1.3, (ROWS, 4))]
        columns = {
            "user": [f"u{user}" if user else None for user in rng.integers(5000, size=ROWS)],
            "item": [row[0] for row in items],
            "seen": ["|".join(row[at % 5 :]) for at, row in enumerate(items)],
            "tags": [f"a:0.5|t{tag}:2" for tag in rng.integers(9, size=ROWS)],
            "device": [f"d{device}" for device in rng.integers(99, size=ROWS)],
            "price": ["?!", *map(str, rng.random(ROWS - 1))],
            "seen_at": pa.array(1_700_000_000 + day * 9000 + rng.integers(20_000, size=ROWS)),
            "w": rng.random(ROWS),
            "y": rng.normal(size=ROWS),
        } | ({"late": rng.choice(["x", "y"], ROWS)} if day > 1 else {})
        pyarrow.csv.write_csv(pa.table(columns), folder / f"day_{day}.csv")
    return folder


@pytest.fixture
def finish(days, monkeypatch):
    """Prepare in this process. Gives the entry's bytes, and how many files' rows were parsed."""
    monkeypatch.setattr(staging, "_MARK_SECONDS", 0)
    monkeypatch.setattr(dataset, "_HUGE_PAGE", 1 << 16)
    parse, parsed = Parser.parse, set()
    monkeypatch.setattr(Parser, "parse", lambda s, c, **k: parsed.add(c.place) or parse(s, c, **k))

    def run(cache, settings):
        parsed.clear()
        features = {name: FeatureSettings(**keys) for name, keys in FEATURES.items()}
        prepared = prepare(days, data=DataSettings(**settings), features=features, cache=cache)
        assert [path for path in cache.glob("data/*") if path.is_dir()] == [prepared.folder]
        files = {path.name: path.read_bytes() for path in prepared.folder.iterdir()}
        return files, len(parsed), prepared.folder.name

    return run


@contextmanager
def process(days, cache, settings, marks=0):
    arguments = json.dumps([str(days), str(cache), settings, FEATURES, marks])
    child = subprocess.Popen([sys.executable, "-c", PROCESS, arguments])
    try:
        yield child
    finally:
        child.kill()
        child.wait()


@pytest.mark.parametrize("split", SETTINGS)
def test_a_killed_preparation_goes_on_from_the_last_finished_file(split, days, finish, tmp_path):
    unbroken, parsed, _ = finish(tmp_path / "unbroken", SETTINGS[split])
    with process(days, tmp_path / "cache", SETTINGS[split], marks=5) as child:
        assert child.wait(600) == -signal.SIGKILL
    left = 2
    if split == "by time":  # As if the machine had lost the last two files' rows.
        (rows,), left = tmp_path.glob("cache/data/.progress*/*/rows/train.rows"), 3
        os.truncate(rows, rows.stat().st_size * 7 // 10)
    assert parsed == FILES
    assert finish(tmp_path / "cache", SETTINGS[split])[:2] == (unbroken, left)


@pytest.mark.parametrize("split", SETTINGS)
def test_a_process_that_would_wait_parses_files_for_the_other(split, days, finish, tmp_path):
    alone, _, key = finish(tmp_path / "alone", SETTINGS[split])
    cache = tmp_path / "cache"
    with FileLock(cache / f"data/{key}.lock"), process(days, cache, SETTINGS[split]) as helper:
        while not list(cache.glob("data/.progress*/*/pieces/1")):
            assert helper.poll() is None
            time.sleep(0.05)
    assert finish(cache, SETTINGS[split])[:2] == (alone, 1)


def test_bad_data_leaves_no_progress(days, fit, tmp_path):
    with pytest.raises(SerrateError, match=r"day_0\.csv, line 2"):
        fit(days, label="y", numeric="price")
    assert not [path for path in tmp_path.glob(".cache/data/*") if path.is_dir()]
