"""Serrate's defaults against logistic regression and LightGBM, on the same rows.

python recipes/baselines.py data/movielens-1m --categorical user_id,movie_id,occupation --rows 30000

The folder holds train.parquet and test.parquet, with a `label` of 0 or 1. Serrate is told only
the label. For the others, text, lists and --categorical are categories, and a tenth of the rows
chooses the penalty and the number of trees; logistic regression is then fitted again on all.
Needs pandas, scikit-learn and lightgbm.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder

from serrate import Predictor, workflow


def tabulate(frame: pd.DataFrame, categorical: list[str]) -> pd.DataFrame:
    """Categories and numbers only: a list becomes a column of 0 or 1 for each of its values."""
    for name in list(frame):
        if isinstance(frame[name].iloc[0], np.ndarray):
            frame = frame.join(frame.pop(name).str.join("|").str.get_dummies().add_prefix(name))
        elif name in categorical or not pd.api.types.is_numeric_dtype(frame[name]):
            frame[name] = pd.Categorical(pd.factorize(frame[name], use_na_sentinel=False)[0])
    return frame.set_axis(range(frame.shape[1]), axis=1)


def logistic_regression(frame, labels, fit, held):
    categories = frame.select_dtypes("category")
    numbers = frame.drop(columns=categories.columns).astype(float)
    known = numbers.iloc[: len(labels)]
    parts = [sparse.csr_array(((numbers - known.mean()) / known.std().replace(0, 1)).fillna(0))]
    parts += [OneHotEncoder().fit_transform(categories)] if categories.shape[1] else []
    x = sparse.hstack(parts, format="csr")

    model, losses = LogisticRegression(max_iter=300, warm_start=True), {}
    for model.C in 0.03, 0.1, 0.3, 1, 3, 10:
        scores = model.fit(x[fit], labels[fit]).predict_proba(x[held])
        losses[model.C] = log_loss(labels[held], scores)
    model.C = min(losses, key=losses.get)
    return model.fit(x[: len(labels)], labels).predict_proba(x[len(labels) :])[:, 1]


def boosted_trees(frame, labels, fit, held):
    model = lightgbm.train(
        {"objective": "binary", "learning_rate": 0.05, "verbose": -1},
        lightgbm.Dataset(frame.iloc[fit], labels[fit]),
        num_boost_round=2000,
        valid_sets=[lightgbm.Dataset(frame.iloc[held], labels[held])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return model.predict(frame.iloc[len(labels) :])


def score(train: pd.DataFrame, test: pd.DataFrame, categorical: list[str]) -> dict[str, np.ndarray]:
    frame = tabulate(pd.concat([train, test], ignore_index=True).drop(columns="label"), categorical)
    labels = train["label"].to_numpy()
    rows = train_test_split(np.arange(len(train)), test_size=0.1, stratify=labels, random_state=0)
    return {
        "logistic regression": logistic_regression(frame, labels, *rows),
        "LightGBM": boosted_trees(frame, labels, *rows),
    }


def serrate_defaults(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(sys.stderr):
        workflow.train(train, run, label="label")
        return Predictor.load(run).predict(test)


def describe(labels: pd.Series, scores: np.ndarray) -> str:
    """ECE is the mean gap between score and outcome, over ten bins with equal numbers of rows."""
    gaps = (scores - labels.to_numpy())[np.argsort(scores)]
    ece = np.mean([abs(part.mean()) for part in np.array_split(gaps, 10)])
    return (
        f"AUC {roc_auc_score(labels, scores):.4f}, log loss {log_loss(labels, scores):.4f},"
        f" mean score / mean label {scores.mean() / labels.mean():.3f}, ECE {ece:.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--categorical", default="", help="columns of integer codes, as A,B")
    parser.add_argument("--rows", type=int, help="train on a sample of this size")
    given = parser.parse_args()
    train, test = (pd.read_parquet(given.folder / f"{part}.parquet") for part in ("train", "test"))
    if given.rows:
        train = train.sample(given.rows, random_state=0).reset_index(drop=True)
    results = {"Serrate": serrate_defaults(train, test)}
    for name, scores in (results | score(train, test, given.categorical.split(","))).items():
        print(f"{name}: {describe(test['label'], scores)}")
