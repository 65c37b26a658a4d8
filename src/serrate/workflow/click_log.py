"""A made-up click log in which the chance of each click is known."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_USERS, _ITEMS, _TASTES = 500, 200, 2
_DEVICES = {"phone": 0.3, "laptop": -0.3, "tablet": 0.0}
_TAGS = {"new": 0.4, "sale": 0.6, "gift": 0.1, "eco": 0.2, "used": -0.6, "bulky": -0.4}


def generate_clicks(rows: int, seed: int = 0) -> tuple[pa.Table, NDArray[np.float64]]:
    """A log with ids, a number with gaps, a list and a label, and each row's true log-odds.

    The odds add up a user's and an item's own appeal, the match between their tastes, which only
    embeddings can learn, and plain effects of the device, the price and the tags.
    """
    random = np.random.default_rng(seed)
    user, item = random.integers(_USERS, size=rows), _popular(random, _ITEMS, rows)
    users = random.normal(size=(_USERS, 1 + _TASTES))
    items = random.normal(size=(_ITEMS, 1 + _TASTES))
    device = random.integers(len(_DEVICES), size=rows)
    price, unpriced = random.lognormal(3, 1, rows).round(2), random.random(rows) < 0.05
    tagged = random.random((_ITEMS, len(_TAGS))) < 0.3

    match = (users[user, 1:] * items[item, 1:]).sum(axis=1)
    odds = -1.5 + 0.6 * users[user, 0] + 0.6 * items[item, 0] + 0.7 * match
    odds += np.array([*_DEVICES.values()])[device] + tagged[item] @ [*_TAGS.values()]
    odds -= np.where(unpriced, 0, 0.5 * (np.log1p(price) - 3))

    tags = np.array(["|".join(np.array([*_TAGS])[row]) for row in tagged])
    columns = {
        "user_id": user + 1,
        "item_id": item + 1,
        "device": np.array([*_DEVICES])[device],
        "price": pa.array(price, mask=unpriced),
        "tags": tags[item],
        "clicked": (random.logistic(size=rows) < odds).astype(np.int8),
    }
    return pa.table(columns), odds


def _popular(random: np.random.Generator, count: int, rows: int) -> NDArray[np.int64]:
    """Draws in which a few values are common and most are rare."""
    shares = 1 / np.arange(10, count + 10)
    return random.choice(count, rows, p=shares / shares.sum())
