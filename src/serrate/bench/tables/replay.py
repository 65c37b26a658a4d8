"""Requests made of the ids in a user's own files, in the files' order."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch

from serrate.bench.tables.cases import Traffic, check_room
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings
from serrate.embedding import EmbeddingBagConfig
from serrate.errors import SerrateError


def replay(
    files: Sequence[Path],
    data: DataSettings,
    width: int,
    batch: int,
    count: int,
    device: torch.device,
) -> Traffic:
    """A table for each category or list column, with a row for each of its values."""
    every_value = data.model_copy(update={"holdout": 0.0, "min_count": 1, "buckets": 0})
    prepared = prepare(files, data=every_value)
    encoder, rows = prepared.encoder, len(prepared.train)
    if not encoder.keys:
        raise SerrateError(f"{files[0]} has no column of ids. Name some with --categorical.")
    if rows < batch:
        raise SerrateError(f"{files[0]} has {rows:,} rows, less than a batch. Lower --batch.")
    sizes = {feature: table.rows for table in encoder.tables for feature in table.features}
    configs = [
        EmbeddingBagConfig(sizes[key], width, f"t{number}", feature_names=[key])
        for number, key in enumerate(encoder.keys)
    ]
    check_room(configs, device)
    batches = islice(prepared.train.loader(batch), min(count, rows // batch))
    name = f"{files[0].name} T={len(configs)} E<={max(sizes.values())} D={width} B={batch}"
    return Traffic.of(name, configs, [each.sparse_features for each in batches], device)
