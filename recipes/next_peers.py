"""implicit or RecTools on a recommender's folder from `prepare.py`, with the whole catalogue.

python recipes/next_peers.py data/next-movielens --peer rectools --minutes 30

implicit runs ALS. RecTools runs HSTU with its tutorial's MovieLens settings if times are real,
SASRec if they only number the events, and its ALS with no times. Validation chooses the settings
or the epoch, and the test is scored once. With no times, a tenth of the training events
validate, and the best settings are fitted again on all.
Needs pandas, pyarrow, and implicit or rectools[torch], which brings a fork of implicit.
"""

import argparse
import copy
import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

K = 20
HSTU = {"n_factors": 50, "loss": "sampled_softmax", "n_negatives": 128}
HSTU["lightning_module_kwargs"] = {"logits_t": 0.05}
SASREC = {"n_factors": 64, "loss": "softmax"}


def measure(lists: pd.DataFrame, targets: pd.DataFrame) -> dict[str, float]:
    """Means over the users of `targets`. `lists` has a user, an item and a rank from 1."""
    ranks = targets.merge(lists, "left", ["user", "item"]).set_index("user")["rank"]
    gains = (1 / np.log2(ranks + 1)).where(ranks <= 10, 0).groupby("user")
    ideal = np.cumsum(1 / np.log2(np.arange(2, 12)))[gains.size().clip(upper=10) - 1]
    return {
        "HR@10": (gains.sum() > 0).mean(),
        "NDCG@10": (gains.sum() / ideal).mean(),
        "Recall@20": (ranks <= 20).groupby("user").mean().mean(),
    }


def validate(recommend, train, valid, name) -> float:
    """On 10,000 users at most, as Serrate does."""
    users = valid["user"].drop_duplicates().sample(frac=1, random_state=0)[:10_000]
    valid, metric = valid[valid["user"].isin(users)], "NDCG@10" if "time" in valid else "Recall@20"
    value = measure(recommend(train, valid), valid)[metric]
    print(f"{name}: validation {metric} {value:.4f}", file=sys.stderr)
    return value


def as_dataset(events: pd.DataFrame):
    from rectools.dataset import Dataset

    return Dataset.construct(as_interactions(events))


def as_interactions(events: pd.DataFrame) -> pd.DataFrame:
    moments = pd.to_datetime(events.get("time", 0), unit="s")
    columns = {"user_id": events["user"], "item_id": events["item"], "datetime": moments}
    return pd.DataFrame(columns | {"weight": 1.0})


def rectools_lists(model, history, asked) -> pd.DataFrame:
    from rectools.dataset.context import get_context

    context = get_context(as_interactions(asked)) if model.require_recommend_context else None
    users, options = asked["user"].unique(), {"on_unsupported_targets": "ignore"}
    lists = model.recommend(users, as_dataset(history), K, True, context=context, **options)
    return lists.rename(columns={"user_id": "user", "item_id": "item"})


def fit_als(peer: str, events: pd.DataFrame, settings: dict):
    from implicit.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(**settings, use_gpu=False, random_state=0)
    if peer == "rectools":
        from rectools.models import ImplicitALSWrapperModel

        wrapper = ImplicitALSWrapperModel(model).fit(as_dataset(events))
        return lambda history, asked: rectools_lists(wrapper, history, asked)
    users, items = (pd.Index(events[name].unique()) for name in ("user", "item"))

    def matrix(history):
        history = history[history["item"].isin(items)]
        places = users.get_indexer(history["user"]), items.get_indexer(history["item"])
        return sparse.csr_matrix((np.ones(len(history), "f"), places), (len(users), len(items)))

    def recommend(history, asked):
        rows = np.flatnonzero(users.isin(asked["user"]))
        fresh = len(history) > len(events)
        found = model.recommend(rows, matrix(history)[rows], K, recalculate_user=fresh)[0]
        lists = {"user": users[rows].repeat(K), "item": items[found.ravel()]}
        return pd.DataFrame(lists | {"rank": np.tile(np.arange(1, K + 1), len(rows))})

    model.fit(matrix(events), show_progress=False)
    return recommend


def best_als(peer: str, train, valid, history, deadline: float, given: dict):
    """The penalty and the confidence at one width, and then the width."""
    best = -1.0, {"factors": 128}, None
    pairs = itertools.product((30, 3, 150), (10, 2, 50))
    first = [{"factors": 128, "regularization": r, "alpha": a} for r, a in pairs]
    for change in [*first, *({"factors": factors} for factors in (32, 64, 256, 512))]:
        settings = best[1] | change | given
        recommend = fit_als(peer, train, settings)
        if (value := validate(recommend, train, valid, settings)) > best[0]:
            best = value, settings, recommend
        if time.monotonic() > deadline:
            break
    print(f"ALS with {best[1]}")
    return best[2] if "time" in train else fit_als(peer, history, best[1])


def best_transformer(train, valid, deadline: float, given: dict):
    import pytorch_lightning as lightning
    from rectools.models import HSTUModel, SASRecModel

    best = {"value": -1.0}

    def recommend(history, asked):
        return rectools_lists(model, history, asked)

    class Watch(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= time.monotonic() > deadline

        def on_train_epoch_end(self, trainer, module):
            model.is_fitted, epoch = True, trainer.current_epoch + 1
            if (value := validate(recommend, train, valid, f"epoch {epoch}")) > best["value"]:
                best.update(value=value, epoch=epoch, weights=copy.deepcopy(module.state_dict()))
            trainer.should_stop |= epoch - best["epoch"] >= 20
            module.train()

    def get_trainer():
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        return lightning.Trainer(accelerator="cpu", max_epochs=-1, callbacks=[Watch()], **quiet)

    lightning.seed_everything(0)
    lengths = train.groupby("user").size()
    kind, own = (HSTUModel, HSTU) if train["time"].max() > lengths.max() else (SASRecModel, SASREC)
    window = min(200, int(lengths.quantile(0.95)))  # Every row is padded to it.
    settings = {"session_max_len": window, "n_blocks": 2, "n_heads": 1} | own | given
    model = kind(**settings, get_trainer_func=get_trainer)
    model.fit(as_dataset(train))
    model.lightning_model.load_state_dict(best["weights"])
    print(f"{kind.__name__} with {settings}, at epoch {best['epoch']}")
    return recommend


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", choices=["implicit", "rectools"], required=True)
    parser.add_argument("--minutes", type=float, default=30, help="after which no training starts")
    parser.add_argument("--settings", type=json.loads, default={}, help="the model's, as JSON")
    given = parser.parse_args()
    start = time.monotonic()
    deadline = start + 60 * given.minutes
    train, test = (pd.read_parquet(given.folder / f"{part}.parquet") for part in ("train", "test"))
    if "time" in train:
        valid = pd.read_parquet(given.folder / "valid.parquet")
        history = pd.concat([train, valid], ignore_index=True)
    else:
        history, valid = train, train.sample(frac=0.1, random_state=0)
        train = history.drop(valid.index)
    if given.peer == "rectools" and "time" in train:
        recommend = best_transformer(train, valid, deadline, given.settings)
    else:
        threadpool_limits(1, "blas")  # implicit's advice, as it has threads of its own
        recommend = best_als(given.peer, train, valid, history, deadline, given.settings)
    results = measure(recommend(history, test), test)
    told = ", ".join(f"{name} {value:.4f}" for name, value in results.items())
    print(f"{given.peer}: {told}, {time.monotonic() - start:.0f} s")
