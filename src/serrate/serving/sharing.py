"""One user against many items: what all the rows share is encoded, and looked up, once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from serrate.data.chunks import RecordError
from serrate.data.encoder import Encoder
from serrate.data.frames import as_arrow, is_frame
from serrate.errors import SerrateError
from serrate.sparse import Batch, KeyedJaggedTensor


def encode_shared(encoder: Encoder, rows: Any, shared: Mapping[str, Any]) -> Batch:
    """A batch in which each feature that reads only `shared` has one bag, for every row to use."""
    records = as_arrow(rows).to_pylist() if is_frame(rows) and not isinstance(rows, list) else rows
    is_list = isinstance(records, list | tuple)
    if not (is_list and records and all(isinstance(record, Mapping) for record in records)):
        return encoder.encode(records)  # which says what is wrong, if anything is
    for row, record in enumerate(records):
        if twice := sorted(record.keys() & shared.keys()):
            raise RecordError(row, twice[0], "the field is in `shared` too. Give it in one place")
    once = np.array([shared.keys() >= set(each.columns) for each in encoder.sparse], bool)
    per_row = [each for each, alone in zip(encoder.sparse, once, strict=True) if not alone]
    needed = {column for each in per_row for column in each.columns}
    needed |= {number.column for number in encoder.schema.numbers}
    # The rows get nulls for what they do not need, and one more row at the end gets the values.
    blanked = {name: value if name in needed else None for name, value in shared.items()}
    try:
        dense, values, lengths, weights = encoder.encode_arrays(
            [*({**record, **blanked} for record in records), {**records[0], **shared}]
        )
    except RecordError as error:
        if error.column in shared:
            raise SharedError(error.column, error.reason) from None
        raise
    count = len(records)
    bags = ((np.arange(count + 1) == count) == once[:, None]).ravel()
    kept = bags.repeat(lengths)
    inverse = np.where(once[:, None], 0, np.arange(count))
    features = KeyedJaggedTensor(
        encoder.keys,
        torch.from_numpy(values[kept]),
        None if weights is None else torch.from_numpy(weights[kept]),
        torch.from_numpy(lengths[bags]),
        stride_per_key_per_rank=[[1 if alone else count] for alone in once],
        inverse_indices=(encoder.keys, torch.from_numpy(inverse)),
    )
    return Batch(torch.from_numpy(dense[:count]), features)


class SharedError(SerrateError):
    def __init__(self, column: str, reason: str) -> None:
        super().__init__(f"shared field {column!r}: {reason}.")
        self.column = column
