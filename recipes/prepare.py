"""Turn a downloaded data set into Parquet files of train, valid and test rows.

python recipes/prepare.py movielens-1m data/movielens-1m --source ml-1m/
python recipes/prepare.py next-movielens data/next-movielens --source ml-1m/ratings.dat
python recipes/prepare.py numbers data/numbers

A ranker's rows have a `label`. A recommender's have a `user`, an `item` and any `time`.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import exp, floor, sin
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

Rows = Iterator[tuple[str, dict[str, Any]]]  # each with the part that it belongs to


def movielens(folder: Path, rng: random.Random) -> Rows:
    """Ratings of 4 and 5 against those of 1 and 2, split 80/10/10 at random."""

    def read(name: str) -> list[list[str]]:
        return [line.split("::") for line in (folder / name).read_text("latin-1").splitlines()]

    users = {
        user: {"age": int(age), "gender": gender, "occupation": int(occupation)}
        for user, gender, age, occupation, _ in read("users.dat")
    }
    movies = {
        movie: {"genres": genres.split("|"), "release_year": int(title.strip()[-5:-1])}
        for movie, title, genres in read("movies.dat")
    }
    for user, movie, rating, _ in read("ratings.dat"):
        if rating != "3":
            row = {"label": int(rating in "45"), "user_id": int(user), "movie_id": int(movie)}
            [part] = rng.choices(["train", "valid", "test"], [8, 1, 1])
            yield part, row | users[user] | movies[movie]


def frappe(folder: Path, _: random.Random) -> Rows:
    for part in "train", "valid", "test":
        for row in _read_csv(folder, part).to_pylist():
            yield part, row


def census(folder: Path, _: random.Random) -> Rows:
    """The label is an income over $50,000."""
    for part in "train", "test":
        for row in _read_csv(folder, part, [f"c{n}" for n in range(42)]).to_pylist():
            cells = {name: v.strip() if isinstance(v, str) else v for name, v in row.items()}
            label = int("+" in cells.pop("c41"))
            yield part, cells | {"label": label}


def histories(file: Path, rng: random.Random) -> Rows:
    """From lines of `user item item ...`: each next item, and one that the user never chose.

    A user's last item is for testing, and the one before it for validation.
    """
    users = [items for _, *items in _read_words(file)]
    catalogue = sorted({item for items in users for item in items})
    for items in users:
        for place in range(1, len(items)):
            part = {1: "test", 2: "valid"}.get(len(items) - place, "train")
            draws = (rng.choice(catalogue) for _ in range(100))
            other = next((item for item in draws if item not in items), None)
            for label, item in (1, items[place]), (0, other):
                if item is not None:
                    yield part, {"label": label, "item": item, "history": items[:place]}


def numbers(_: Path, rng: random.Random) -> Rows:
    """A generated table of 20 numbers and a category. Ten of the numbers tell nothing."""
    for part in ["train"] * 30_000 + ["test"] * 30_000:
        x, kind = [rng.gauss(0, 1) for _ in range(20)], rng.randrange(8)
        smooth = x[0] - 0.8 * abs(x[1]) + 0.9 * x[3] * x[4] + sin(3 * x[5]) + 0.6 * x[6]
        steps = 1.2 * (x[2] > 0.5) + 1.5 * (x[7] > 0 and x[8] < -0.3)
        logit = smooth + steps + 0.3 * x[9] + kind / 7 - 2
        row: dict[str, Any] = {f"x{n}": value for n, value in enumerate(x)}
        row |= {"x0": 1e6 + 1e4 * x[0], "x6": exp(8 + 2 * x[6]), "x9": floor(exp(1 + x[9]))}
        row["x1"] = x[1] if rng.random() > 0.1 else None
        label = int(rng.random() < 1 / (1 + exp(-logit)))
        yield part, row | {"kind": "abcdefgh"[kind], "label": label}


def next_movielens(file: Path, _: random.Random) -> Rows:
    """From `ratings.dat`: every rating is an event, whatever its stars."""
    yield from _leave_last_out(
        (user, item, time) for user, item, _, time in _read_words(file, "::")
    )


def next_beauty(file: Path, _: random.Random) -> Rows:
    """From lines of `user item item ...`. An event's time is its place in the line."""
    for user, *items in _read_words(file):
        yield from _leave_last_out((user, item, place) for place, item in enumerate(items))


def gowalla(folder: Path, _: random.Random) -> Rows:
    """LightGCN's own split, in `train.txt` and `test.txt`. Training holds out what it validates."""
    for part in "train", "test":
        for user, *items in _read_words(folder / f"{part}.txt"):
            yield from ((part, {"user": int(user), "item": int(item)}) for item in items)


def _leave_last_out(events: Iterable[tuple[Any, Any, Any]]) -> Rows:
    """A user's last event is the test, and the one before validates. Ties keep their order."""
    users = defaultdict(list)
    for user, item, time in events:
        users[user].append({"user": int(user), "item": int(item), "time": int(time)})
    for rows in users.values():
        for place, row in enumerate(sorted(rows, key=lambda row: row["time"])):
            yield {1: "test", 2: "valid"}.get(len(rows) - place, "train"), row


def _read_words(file: Path, separator: str | None = None) -> list[list[str]]:
    return [line.split(separator) for line in pa.input_stream(file).read().decode().splitlines()]


def _read_csv(folder: Path, part: str, names: list[str] | None = None) -> pa.Table:
    path = next(folder.glob(f"{part}.csv*"), folder / f"{part}.csv")
    return csv.read_csv(path, csv.ReadOptions(column_names=names))


READERS = {
    "movielens-1m": movielens,
    "frappe": frappe,
    "census-income": census,
    "amazon-beauty": histories,
    "numbers": numbers,
    "next-movielens": next_movielens,
    "next-beauty": next_beauty,
    "gowalla": gowalla,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=READERS)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--source", type=Path, default=Path(), help="what was downloaded")
    given = parser.parse_args()
    parts = defaultdict(list)
    try:
        for part, row in READERS[given.name](given.source, random.Random(0)):
            parts[part].append(row)
        given.out.mkdir(parents=True)
    except OSError as error:
        parser.error(str(error))
    for part, rows in parts.items():
        pq.write_table(pa.Table.from_pylist(rows), given.out / f"{part}.parquet")
        print(f"{given.out / part}.parquet: {len(rows):,} rows")
