"""Serrate's defaults on film ratings split by time, where most later rows are from new users.

python recipes/cold_start.py ml-1m --seeds 0,1,2

The folder is GroupLens's MovieLens-1M (Harper and Konstan 2015; for research only), unpacked from
https://files.grouplens.org/datasets/movielens/ml-1m.zip, or its three tables as Parquet files. Of
100,000 ratings in order of time, the last tenth is the test, and the tenth before it validates.
Needs pandas, scikit-learn and lightgbm.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from baselines import boosted_trees, describe, tabulate

from serrate import Predictor, workflow

COLUMNS = {
    "ratings": ["user_id", "movie_id", "rating", "timestamp"],
    "users": ["user_id", "gender", "age", "occupation", "zip"],
    "movies": ["movie_id", "title", "genres"],
}


def read(folder: Path, name: str) -> pd.DataFrame:
    if (folder / f"{name}.parquet").exists():
        return pd.read_parquet(folder / f"{name}.parquet")
    form = {"sep": "::", "engine": "python", "encoding": "latin-1", "names": COLUMNS[name]}
    lists = {"genres": lambda text: np.array(text.split("|"))}
    return pd.read_csv(folder / f"{name}.dat", converters=lists, **form)


def serrate_defaults(rows: pd.DataFrame, parts: list[np.ndarray], seed: int, **events):
    """The test rows' scores, by what is known of the users at that point."""
    train, valid, test = (rows.iloc[part] for part in parts)
    recipe = {"data": {"label": "rating", "positive": ">=4"}, "training": {"seed": seed}}
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(sys.stderr):
        workflow.train(train, run, valid=valid, recipe=recipe, **events)
        scores = {"": Predictor.load(run).predict(test)}
        if events:
            scores[", with the test's earlier events"] = Predictor.load(run, history=rows).predict(
                test
            )
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="ratings before the 100,000")
    parser.add_argument("--seeds", default="0", help="as A,B")
    given = parser.parse_args()
    ratings, users, movies = (read(given.folder, name) for name in COLUMNS)
    ratings = ratings.sort_values("timestamp", kind="stable").iloc[given.skip :][:100_000]
    joined = ratings.merge(users, how="left").merge(movies, how="left")
    parts = np.split(np.arange(len(joined)), [80_000, 90_000])
    labels = (joined["rating"] >= 4).astype(int)
    known, truth = labels[:90_000].to_numpy(), labels[90_000:]

    frame = tabulate(joined.drop(columns="rating"), ["user_id", "movie_id", "occupation"])
    print(f"LightGBM: {describe(truth, boosted_trees(frame, known, *parts[:2]))}", flush=True)
    events = {"user": "user_id", "item": "movie_id", "time": "timestamp"}
    ways = {
        "ids alone": (ratings.drop(columns="timestamp"), {}),
        "joined table": (joined, {}),
        "events and side tables": (ratings, events | {"users": users, "items": movies}),
    }
    for way, (rows, options) in ways.items():
        for seed in map(int, given.seeds.split(",")):
            for how, scores in serrate_defaults(rows, parts, seed, **options).items():
                print(f"{way}{how}, seed {seed}: {describe(truth, scores)}", flush=True)
