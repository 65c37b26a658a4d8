from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from serrate.data.encoder import Encoder
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.models.base import TableSpec
from serrate.models.ranking.spec import LabelSpec, RankerSpec, build_model
from serrate.optim import RowWiseAdagrad
from serrate.serving.stored import save_model

FEATURES = {
    "history": FeatureSettings(table="item", ordered=True),
    "tags": FeatureSettings(role="list", weight_separator=":"),
    "user_by_price": FeatureSettings(cross=["user", "price"], hash=50),
}


def make_log(users=range(40), count=600):
    random = np.random.default_rng(0)

    def some(form):
        return [form.format(n, n / 4) for n in random.integers(1, 9, random.integers(4))]

    return [
        {
            "user": f"u{random.choice(users)}",
            "item": f"i{random.integers(1, 9)}",
            "history": some("i{}"),
            "tags": "|".join(some("t{}:{}")),
            "price": random.normal(),
            "click": int(random.random() < 0.4),
            "spent": random.normal(),
        }
        for _ in range(count)
    ]


@dataclass
class Run:
    folder: Path
    spec: RankerSpec
    encoder: Encoder
    model: torch.nn.Module

    def scores(self, rows):
        """As the model that was trained gives them, with no trip through a folder."""
        batch = self.encoder.encode(rows)
        with torch.no_grad():
            logits = self.model(batch.dense_features, batch.sparse_features)
        return self.spec.scores(logits).squeeze(1).numpy()


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Train a small model for a few steps, perhaps onward from `base`, and store it as a run."""
    cache = tmp_path_factory.mktemp("cache")

    def train(name="deepfm", users=range(40), base=None, labels=("click",), code=None, only=None):
        log = pa.Table.from_pylist(make_log(users))
        log = log.select([*(only or ["user", "item", "history", "tags", "price"]), *labels])
        data = DataSettings(label=list(labels), holdout=0, buckets=0 if only else None)
        features = {"tags": FEATURES["tags"]} if "tags" in log.column_names else {}
        features = features if only else FEATURES
        prepared = prepare(
            log, data=data, features=features, base=base and base.encoder, cache=cache
        )
        encoder, folder = prepared.encoder, tmp_path_factory.mktemp("run")
        if code:
            (folder / "own.py").write_text(code)
        spec = RankerSpec(
            name,
            [TableSpec(table.name, table.rows, 8, table.features) for table in encoder.tables],
            len(encoder.dense_names),
            [LabelSpec(label.name, label.kind, label.mean, label.std) for label in encoder.labels],
            {"target": "item", "history": "history"} if name == "din" else {},
            numeric_bins=0 if name == "dlrm" else 4,
            init_std=0.2,
            weighted=encoder.weighted,
            ordered=["history"] if name in ("din", "mmoe") and not only else (),
        )
        torch.manual_seed(0)
        model = build_model(spec, folder=folder)
        for key, old in base.model.state_dict().items() if base else ():
            model.state_dict()[key][: len(old)] = old
        optimizer, with_loss = RowWiseAdagrad(model.parameters(), lr=0.01), spec.with_loss(model)
        for batch in prepared.train.loader(50):
            with_loss(batch)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
        save_model(folder, spec, encoder, model.state_dict())
        return Run(folder, spec, encoder, model.eval())

    return train


@pytest.fixture(scope="session")
def run(train):
    return train()


@pytest.fixture(scope="session")
def days(train, run):
    """`run`, and two runs that each continue the one before on a few users, old and new."""
    second = train(users=[0, 1, 40, 41], base=run)
    return run, second, train(users=[2, 41, 42], base=second)


@pytest.fixture(scope="session")
def rows():
    """Known, new and unseen values, missing ones, empty bags and weights."""
    nothing = dict.fromkeys(["user", "item", "history", "tags", "price"])
    unseen = {"user": "who", "item": 7, "history": ["?", "i1"], "tags": ["t1:9", "?"], "price": 1e9}
    return [nothing, unseen, *make_log(range(43), 40), *make_log([0, 2, 40, 41, 42], 20)]
