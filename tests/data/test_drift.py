import json

import numpy as np
import pyarrow as pa
import pytest

from serrate.data.drift import compare, observe
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings

DATA = DataSettings(label=["y", "spend"], holdout=0, categorical=["shop", "user"])


def day(seed, rows=2000, **changed):
    rng = np.random.default_rng(seed)
    columns = {
        "shop": rng.zipf(1.5, rows) % 50,
        "user": rng.integers(500, size=rows),
        "tags": [["a", "b", "c"][:count] for count in rng.integers(4, size=rows)],
        "count": rng.poisson(0.5, rows) + 0.5,
        "at": pa.array(1_700_000_000 + 86_400 * seed + 40 * np.arange(rows), pa.timestamp("s")),
        "y": rng.random(rows) < 0.1,
        "spend": rng.normal(0, 10, rows),
    }
    return pa.table(columns | changed)


@pytest.fixture(scope="module")
def moved():
    first = prepare(day(0), data=DATA)
    profile = json.loads(json.dumps(compare([], observe(first.train), None)[0]))
    return lambda rows: compare(
        [], observe(prepare(rows, data=DATA, base=first.encoder).train), profile
    )[1]


def test_other_days_of_the_same_shop_raise_no_alarm(moved):
    assert [moved(day(seed, rows)) for seed, rows in enumerate([20, 60, 200, 2000], 1)] == [{}] * 4


@pytest.mark.parametrize(
    ("column", "values", "said"),
    [
        ("shop", np.arange(2000) % 500 + 100, "100% of its values are new"),
        ("shop", pa.nulls(2000, pa.int64()), "100% of it is missing (0% before)"),
        ("tags", [["c"]] * 2000, "'c' went from 1"),
        (
            "count",
            np.full(2000, 0.5),
            "its median went from 0.5 (most from 0.5 to 1.5) to 0.5 (most",
        ),
        ("count", pa.nulls(2000, pa.float64()), "100% of it is missing (0% before)"),
        ("y", np.zeros(2000, bool), "% to 0.00%"),
        ("spend", np.arange(2000) % 11.0, "its mean went from"),
    ],
)
def test_the_column_that_moved_is_named_and_no_other(moved, column, values, said):
    found = moved(day(1, **{column: values}))
    assert list(found) == [column] and said in found[column]
