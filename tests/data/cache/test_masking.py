"""Masked training rows equal the encoder's rows for a new id, whatever the ranks and restarts."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from serrate.data.settings import Mask
from serrate.errors import SerrateError

ROWS = [
    {"user": f"u{at % 7}", "item": f"i{at % 5}", "tags": ["a", "b"][at % 2 :], "price": at + 0.5}
    | {"step": at, "y": at % 2}
    for at in range(400)
]


def columns(batches):
    """The dense values, and each sparse feature's bags, of all the rows."""
    batches = list(batches)
    found = {"dense": torch.cat([batch.dense_features for batch in batches]).tolist()}
    for key in batches[0].sparse_features.keys():  # noqa: SIM118
        bags = (bag for batch in batches for bag in batch.sparse_features[key].to_dense())
        found[key] = [bag.tolist() for bag in bags]
    return found


def test_a_masked_row_is_the_row_of_a_new_id_or_an_empty_cell(fit):
    crossed = {"pair": {"cross": ["user", "item"]}}
    prepared = fit(pa.Table.from_pylist(ROWS), label="y", features=crossed)
    masks = [Mask(rate=1, unknown="user", missing=["item", "tags", "price"])]
    records = [row | {"user": "new", "item": None, "tags": [], "price": None} for row in ROWS]
    expected = columns([prepared.encoder.encode(records)])
    assert columns(prepared.train.loader(64, masks=masks)) == expected


def test_a_masked_history_is_that_of_a_user_with_no_events(fit):
    prepared = fit(pa.Table.from_pylist(ROWS), label="y", user="user", item="item", time="step")
    encoder = prepared.encoder
    masks = [Mask(rate=1, unknown="user", missing=encoder.context.derived)]
    expected = columns([encoder.encode([row | {"user": "new"} for row in ROWS])])
    assert columns(prepared.train.loader(64, masks=masks)) == expected
    assert columns(prepared.train.loader(64))["history"] != expected["history"]


def test_masks_follow_the_seed_and_epoch_alone(fit):
    train = fit(pa.Table.from_pylist(ROWS), label="y").train
    masks = [Mask(rate=0.3, unknown="user"), Mask(rate=0.5, swapped="price")]

    def epoch(number, first=0, **options):
        loader = train.loader(40, masks=masks, **options)
        loader.seek(number, first)
        return list(loader)

    whole, plain = columns(epoch(1)), columns(train.loader(40))
    halves = zip(*(epoch(1, rank=rank, world_size=2) for rank in (0, 1)), strict=True)
    assert columns(batch for pair in halves for batch in pair) == whole
    assert columns(epoch(1, first=4))["user"] == whole["user"][160:]
    assert columns(epoch(0))["user"] != whole["user"] != columns(epoch(1, seed=1))["user"]
    assert np.mean(np.equal(whole["user"], 0)) == pytest.approx(0.3, abs=0.07)
    assert np.not_equal(whole["dense"], plain["dense"]).any(1).mean() == pytest.approx(
        0.5, abs=0.08
    )


@pytest.mark.parametrize("keys", [{"unknown": "item"}, {"swapped": "user"}, {"missing": "usr"}])
def test_a_mask_that_could_not_work_is_refused(keys, fit):
    train = fit(pa.Table.from_pylist(ROWS), label="y", features={"item": {"hash": 9}}).train
    with pytest.raises(SerrateError, match=f"under `{next(iter(keys))}`, which takes only"):
        train.loader(8, masks=[Mask(rate=0.1, **keys)])
