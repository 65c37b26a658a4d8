"""A shop whose users walk round a ring of items, so that each one's next item is known."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from serrate import Recommender
from serrate.workflow import train

ITEMS, USERS, LENGTH = 40, 120, 8
COLUMNS = {"user": "shopper", "item": "sku", "time": "at"}
START = 1_700_000_000


def walk(steps, users=range(USERS), stride=1):
    rows = [(user, step) for step in steps for user in users]
    return pa.table(
        {
            "shopper": [f"00{user}" for user, _ in rows],
            "sku": [100 + (user * 7 + step * stride) % ITEMS for user, step in rows],
            "at": pa.array([START + 3600 * step for _, step in rows], pa.timestamp("s")),
        }
    )


def small(**sections):
    recipe = {"model": {"width": 16}, "training": {"epochs": 6, "batch_size": 20}}
    recipe["optimizer"] = {"tables": {"lr": 0.02}}
    return {key: recipe.get(key, {}) | sections.get(key, {}) for key in recipe | sections}


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    skus = np.arange(100, 100 + ITEMS)
    items = {"sku": skus, "brand": [f"b{sku // 4}" for sku in skus], "stock": skus % 3 > 0}
    items = pa.table(items | {"name": [f"Item {sku}" for sku in skus]})
    run, events = tmp_path_factory.mktemp("shop") / "run", walk(range(LENGTH))
    results = train(events, run, **COLUMNS, items=items, test=walk([LENGTH]), recipe=small())
    facts = {"events": events, "items": items, "run": run, "results": results}
    return SimpleNamespace(
        **facts, model=Recommender.load(run), walk=walk, small=small, columns=COLUMNS
    )
