"""One user against many items: what all the rows share is encoded, and looked up, once."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.features.feature import Lookup
from serrate.data.features.history import History
from serrate.data.values.chunks import RecordError
from serrate.data.values.frames import as_arrow, is_frame
from serrate.errors import SerrateError
from serrate.objectives.routes import CHUNK_ROWS, Refusal
from serrate.sparse import Batch, KeyedJaggedTensor

# A model that attends to a shared list copies it for each row: at most this many ids at a time.
CHUNK_IDS = 1 << 19


def encode_shared(encoder: Encoder, rows: Any, shared: Mapping[str, Any]) -> Iterator[Batch]:
    """Batches in which each feature that reads only `shared` has one bag, for every row to use."""
    if not isinstance(shared, Mapping):
        raise SerrateError(f"shared is a {type(shared).__name__}. Give one dict of fields.")
    records = as_arrow(rows).to_pylist() if is_frame(rows) and not isinstance(rows, list) else rows
    is_list = isinstance(records, list | tuple)
    if not (is_list and records and all(isinstance(record, Mapping) for record in records)):
        yield encoder.encode(records)  # which says what is wrong, if anything is
        return
    for row, record in enumerate(records):
        if twice := sorted(record.keys() & shared.keys() & encoder.inputs.keys()):
            raise RecordError(row, twice[0], "the field is in `shared` too. Give it in one place")
    try:
        arrays, once = _encode(encoder, records, shared)
    except RecordError as error:
        if error.column in shared:
            message = f"shared field {error.column!r}: {error.reason}."
            raise Refusal(422, message, field=error.column) from None
        raise
    dense, values, lengths, weights = arrays
    whole = arrays.to_batch(encoder.keys) if arrays.fields else None
    count, places = len(records), np.arange(len(records) + 1)
    shared_ids = int(lengths[count :: count + 1][once].sum())
    step = min(CHUNK_IDS // (shared_ids + 1) + 1, CHUNK_ROWS)
    for start in range(0, count, step):
        size = min(step, count - start)
        chunk = (start <= places) & (places < start + size)
        bags = np.where(once[:, None], places == count, chunk).ravel()
        kept, inverse = bags.repeat(lengths), np.where(once[:, None], 0, np.arange(size))
        features = KeyedJaggedTensor(
            encoder.keys,
            torch.from_numpy(values[kept]),
            None if weights is None else torch.from_numpy(weights[kept]),
            torch.from_numpy(lengths[bags]),
            stride_per_key_per_rank=[[1 if alone else size] for alone in once],
            inverse_indices=(encoder.keys, torch.from_numpy(inverse)),
        )
        fields = whole.select_rows(slice(start, start + size)).fields if whole else None
        yield Batch(torch.from_numpy(dense[start : start + size]), features, fields=fields)


def _encode(encoder: Encoder, records: Any, shared: Mapping[str, Any]) -> tuple[Arrays, Any]:
    """The records, with nulls for what they need not hold, and then one with the shared values.

    Also gives, for each sparse feature, whether it is looked up once.
    """
    if context := encoder.context:  # What comes out the same for every row is shared as well.
        first, *_ = records = context.fill([{**record, **shared} for record in records])
        names = {name for each in encoder.sparse for name in each.columns} & {*context.supplied}
        same = (name for name in names if all(record[name] == first[name] for record in records))
        shared = {**shared, **{name: first[name] for name in same}}
    once = np.array([shared.keys() >= set(each.columns) for each in encoder.sparse], bool)
    per_row = [each for each, alone in zip(encoder.sparse, once, strict=True) if not alone]
    needed = {column for each in per_row for column in each.columns}
    others = (f for f in encoder.schema.features if not isinstance(f, Lookup | History))
    needed |= {column for feature in others for column in feature.inputs()}
    blanked = {**shared, **dict.fromkeys((shared.keys() & encoder.schema.inputs().keys()) - needed)}
    rows = [*({**record, **blanked} for record in records), {**records[0], **shared}]
    return encoder.encode_joined(rows), once
