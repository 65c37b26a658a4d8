"""Turn a downloaded data set into the train, valid and test files that its recipe expects.

python recipes/prepare.py movielens-1m ml-1m/ data/movielens-1m
python recipes/prepare.py amazon-beauty Beauty.txt data/amazon-beauty
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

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


def histories(file: Path, rng: random.Random) -> Rows:
    """From lines of `user item item ...`: each next item, and one that the user never chose.

    A user's last item is for testing, and the one before it for validation.
    """
    users = [line.split()[1:] for line in pa.input_stream(file).read().decode().splitlines()]
    catalogue = sorted({item for items in users for item in items})
    for items in users:
        for place in range(1, len(items)):
            part = {1: "test", 2: "valid"}.get(len(items) - place, "train")
            draws = (rng.choice(catalogue) for _ in range(100))
            other = next((item for item in draws if item not in items), None)
            for label, item in (1, items[place]), (0, other):
                if item is not None:
                    yield part, {"label": label, "item": item, "history": items[:place]}


READERS = {"movielens-1m": movielens, "amazon-beauty": histories}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=READERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    given = parser.parse_args()
    parts: dict[str, list[dict[str, Any]]] = {"train": [], "valid": [], "test": []}
    try:
        for part, row in READERS[given.name](given.source, random.Random(0)):
            parts[part].append(row)
        given.out.mkdir(parents=True)
    except OSError as error:
        parser.error(str(error))
    for part, rows in parts.items():
        pq.write_table(pa.Table.from_pylist(rows), given.out / f"{part}.parquet")
        print(f"{given.out / part}.parquet: {len(rows):,} rows")
