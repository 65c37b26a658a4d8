from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from serrate.data import DataSettings, prepare

START = 1_700_000_000


@pytest.fixture(scope="session")
def shop():
    """Events in no order, with ties, some from nobody, and some of an item that has no row."""
    rng, count = np.random.default_rng(0), 600
    events = {
        "user": pa.array(rng.integers(12, size=count), mask=rng.random(count) < 0.05),
        "item": [f"i{item}" for item in rng.integers(21, size=count)],
        "ts": START + 3600 * rng.integers(150, size=count),
        "clicked": rng.integers(2, size=count),
    }
    users = {"user": list(map(str, range(12))), "age": 20.5 + np.arange(12)}
    items = {
        "item": [f"i{item}" for item in range(20)],
        "brand": [f"b{item % 4}" for item in range(20)],
        "tags": [[f"t{tag}" for tag in range(item % 3)] for item in range(20)],
        "added": pa.array(START - 90_000 * np.arange(20), pa.timestamp("s")),
    }
    return SimpleNamespace(events=pa.table(events), users=pa.table(users), items=pa.table(items))


@pytest.fixture(scope="session")
def fit(shop):
    def fit(events=shop.events, valid=None, users=shop.users, items=shop.items, **settings):
        others = {key: settings.pop(key, None) for key in ("features", "base")}
        columns = {"label": "clicked", "user": "user", "item": "item", "time": "ts"}
        data = DataSettings(**columns | {"history_length": 5} | settings)
        return prepare(events, valid, data=data, users=users, items=items, **others)

    return fit


@pytest.fixture(scope="session")
def same():
    def same(ours, theirs):
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(one, other)

    return same
