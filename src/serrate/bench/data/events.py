"""Generated events in order of time, a table of users and a table of items, as Parquet.

Each contender joins them and builds the histories in a fresh process, with its own library alone.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.storage import atomic

if TYPE_CHECKING:
    from serrate.data.preparation import Prepared

HISTORY = 50

_ROWS_AT_ONCE = 1_000_000
_START, _YEAR = 1_700_000_000, 365 * 86400


def write_events(folder: Path, rows: int, vocabulary: int) -> None:
    """At most `vocabulary` users, and a tenth as many items. A few of each have most events."""
    rng, users = np.random.default_rng(0), min(vocabulary, rows)
    items = users // 10 + 1

    def words(prefix: str, distinct: int, size: int) -> pa.Array:
        texts = pa.array([f"{prefix}{number}" for number in range(distinct)])
        return texts.take(rng.integers(distinct, size=size))

    def events(start: int) -> pa.Table:
        size = min(_ROWS_AT_ONCE, rows - start)
        seconds = _START + np.arange(start, start + size) * _YEAR // rows
        columns = {
            "user": (users * rng.random(size) ** 2).astype(np.int64),
            "item": (items * rng.random(size) ** 3).astype(np.int64),
            "time": pa.array(seconds, pa.timestamp("s")),
            "clicked": (rng.random(size) < 0.1).astype(np.int8),
        }
        return pa.table(columns)

    tables = {
        "users": {
            "user": rng.permutation(users),
            "age": rng.integers(18, 80, users),
            "country": words("country", 50, users),
            "plan": words("plan", 3, users),
        },
        "items": {
            "item": rng.permutation(items),
            "price": rng.lognormal(3, 1, items).round(2),
            "brand": words("brand", 1000, items),
            "category": words("category", 100, items),
        },
    }
    with atomic(folder) as draft:
        draft.mkdir()
        for name, columns in tables.items():
            pq.write_table(pa.table(columns), draft / f"{name}.parquet")
        with pq.ParquetWriter(draft / "events.parquet", events(rows).schema) as writer:
            for start in range(0, rows, _ROWS_AT_ONCE):
                writer.write_table(events(start))


def join_with_serrate(folder: Path, cache: Path) -> tuple[int, "Prepared"]:
    from serrate.data import DataSettings, prepare

    events, users, items = (folder / f"{name}.parquet" for name in ("events", "users", "items"))
    data = DataSettings(
        label=["clicked"], user="user", item="item", time="time", history_length=HISTORY
    )
    prepared = prepare(events, data=data, users=users, items=items, cache=cache)
    return prepared.summary.train_rows + prepared.summary.valid_rows, prepared


def join_with_pandas(folder: Path, cache: Path) -> tuple[int, Any]:
    """Gives the joined frame, and the histories as [N, HISTORY] codes of items, after any -1."""
    import pandas

    frame = pandas.read_parquet(folder / "events.parquet")
    frame = frame.merge(pandas.read_parquet(folder / "users.parquet"), "left", "user")
    frame = frame.merge(pandas.read_parquet(folder / "items.parquet"), "left", "item")
    for name in ("user", "item", "country", "plan", "brand", "category"):
        frame[name] = frame[name].astype("category").cat.codes
    frame["hour"], frame["weekday"] = frame["time"].dt.hour, frame["time"].dt.day_of_week
    frame = frame.sort_values(["user", "time"], kind="stable")

    times, places = frame["time"].to_numpy(), np.arange(len(frame))
    ends = places - frame.groupby(["user", "time"], sort=False).cumcount().to_numpy()
    counts = frame.groupby("user", sort=False).cumcount().to_numpy() - (places - ends)
    frame["count"], frame["recency"] = counts, (frame["time"] - times[ends - 1]).where(counts > 0)
    pairs = frame.groupby(["user", "item"], sort=False)["time"]
    frame["repeats"], frame["repeat_recency"] = pairs.cumcount(), pairs.diff()

    padded = np.append(np.full(HISTORY, -1, np.int32), frame["item"].to_numpy(np.int32))
    histories = np.lib.stride_tricks.sliding_window_view(padded, HISTORY)[ends]
    histories[np.arange(HISTORY, 0, -1) > counts[:, None]] = -1
    return len(frame), (frame, histories)
