"""What a ranker adds to a recommender's lists, on MovieLens-1M's ratings.

python recipes/two_stages.py ml-1m work

The first folder is as for cold_start.py. Both models learn all but each user's last ten ratings,
which the lists are to find.
"""

import sys
from pathlib import Path

import pandas as pd
from cold_start import read

from serrate.workflow import recommend, train

USERS, HELD, EPOCHS = 1000, 10, 12
COLUMNS = {"user": "user_id", "item": "movie_id", "time": "timestamp"}


def main(folder: Path, work: Path) -> None:
    ratings = read(folder, "ratings").query(f"user_id <= {USERS}")
    ratings = ratings.sort_values("timestamp", kind="stable", ignore_index=True)
    held = ratings.groupby("user_id").cumcount(ascending=False) < HELD
    past, future = ratings[~held], ratings[held]
    asked = future.groupby("user_id", as_index=False)["timestamp"].min()

    first, second = work / "recommender", work / "ranker"
    train(past, first, **COLUMNS, recipe={"training": {"epochs": EPOCHS}}, resume=first.exists())
    tables = {"users": read(folder, "users"), "items": read(folder, "movies")}
    recipe = {"data": {"label": "rating", "positive": ">=4"}}
    train(past, second, **COLUMNS, **tables, recipe=recipe, resume=second.exists())

    print("candidates, found, rated 4 or 5, rated 1 or 2, mean rating, its standard error")
    for candidates in (None, 20, 50, 100):
        stage = {"ranker": second, "candidates": candidates} if candidates else {}
        recommend(first, work / "top.parquet", asked=asked, **stage)
        found = pd.read_parquet(work / "top.parquet").merge(future)["rating"]
        counts = len(found), (found >= 4).sum(), (found <= 2).sum()
        print(candidates, *counts, f"{found.mean():.2f} {found.sem():.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
