import csv
import io
import random
import sys
from datetime import datetime, timedelta

import numpy as np
import pytest

from serrate.cli import main
from serrate.data import DataSettings, FeatureSettings, prepare
from serrate.data.settings import Reading
from serrate.data.sources import find_jobs, open_sources


@pytest.fixture
def log():
    """The records of a small click log, with a column of each role."""
    rng, start = random.Random(0), datetime(2024, 1, 1)
    return [
        {
            "user_id": rng.randrange(1000, 1020),
            "item_id": f"{rng.randrange(15):04d}",
            "country": rng.choice(["France", "Côte d'Ivoire", "Korea, South", 'The "Rock"']),
            "price": round(rng.lognormvariate(5, 1.5), 2) if rng.random() < 0.9 else None,
            "tags": "|".join(rng.sample(["red", "blue", "small", "large"], rng.randrange(4))),
            "seen_at": str(start + timedelta(seconds=rng.randrange(9_000_000))),
            "clicked": int(rng.random() < 0.3),
        }
        for _ in range(200)
    ]


@pytest.fixture
def as_csv():
    def text(records, **options):
        out = io.StringIO()
        writer = csv.DictWriter(out, records[0], **{"lineterminator": "\n", **options})
        writer.writeheader()
        writer.writerows(records)
        return out.getvalue()

    return text


@pytest.fixture
def save(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def fit(tmp_path):
    """`prepare`, with settings as keywords. No row is held out unless a test asks."""

    def run(train, valid=None, features=None, seed=0, base=None, **settings):
        data = DataSettings(**{"holdout": 0, **settings})
        features = {name: FeatureSettings(**keys) for name, keys in (features or {}).items()}
        cache = tmp_path / ".cache"
        return prepare(
            train, valid, data=data, features=features, seed=seed, base=base, cache=cache
        )

    return run


@pytest.fixture
def contents():
    """All that a model would get from a dataset, as plain lists."""

    def take(dataset):
        arrays, targets = dataset.take(np.arange(len(dataset)))
        return [None if part is None else part.tolist() for part in (*arrays, *targets)]

    return take


@pytest.fixture
def read():
    """A file's rows as lists of cells, and the line on which each starts."""

    def run(path, **options):
        sources = open_sources(path, Reading(**options))
        names, rows, lines = sources[0].columns, [], []
        for job in find_jobs(sources, names):
            chunk = job()
            rows += map(list, zip(*(chunk.array(name).to_pylist() for name in names), strict=True))
            lines += chunk.positions.tolist()
        return rows, lines

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `serrate ...` in this process. Gives what it printed, and its exit status or message."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["serrate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return capsys.readouterr().out, stopped.value.code

    return run
