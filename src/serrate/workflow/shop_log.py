"""A made-up shop, whose users keep to a few aisles and often take an item's companion next."""

import numpy as np
import pyarrow as pa

_AISLES = ["tea", "coffee", "bread", "jam", "pasta", "rice", "soap", "socks", "pens", "seeds"]
_BRANDS = ["Alder", "Birch", "Cedar", "Hazel", "Larch", "Rowan"]
_SHELF, _USERS, _EVENTS, _DAYS = 30, 1200, 16, 90  # items in an aisle; events of each user


def generate_shop(seed: int = 0) -> tuple[pa.Table, pa.Table]:
    """The events, oldest first, and the items. Cheap items and some brands are better liked."""
    random, count = np.random.default_rng(seed), len(_AISLES) * _SHELF
    names = np.array([f"{aisle}-{n + 1}" for aisle in _AISLES for n in range(_SHELF)])
    brands, prices = random.integers(len(_BRANDS), size=count), random.lognormal(1.5, 0.6, count)
    items = {
        "item_id": names,
        "aisle": np.repeat(_AISLES, _SHELF),
        "brand": np.array(_BRANDS)[brands],
        "price": prices.round(2),
        "in_stock": random.random(count) < 0.9,
    }

    shape, shares = (_USERS, _EVENTS), 1 / np.arange(10, _SHELF + 10)
    favourites = random.integers(len(_AISLES), size=(_USERS, 3))
    aisles = np.take_along_axis(favourites, random.integers(3, size=shape), 1)
    taken = aisles * _SHELF + random.choice(_SHELF, shape, p=shares / shares.sum())
    companions = random.permutation(count)
    for step in range(1, _EVENTS):
        follows = random.random(_USERS) < 0.4
        taken[follows, step] = companions[taken[follows, step - 1]]
    seconds = np.sort(random.integers(_DAYS * 86_400, size=shape))
    odds = random.normal(size=len(_BRANDS))[brands] - np.log(prices) + 1.5

    # Nobody takes an item twice.
    users = np.arange(_USERS).repeat(_EVENTS)
    rows = np.unique(users * count + taken.ravel(), return_index=True)[1]
    rows = rows[seconds.ravel()[rows].argsort(kind="stable")]
    events = {
        "user_id": users[rows] + 1,
        "item_id": names[taken.ravel()[rows]],
        "time": np.datetime64("2026-01-01", "s") + seconds.ravel()[rows],
        "liked": (random.logistic(size=len(rows)) < odds[taken.ravel()[rows]]).astype(np.int8),
    }
    return pa.table(events), pa.table(items)
