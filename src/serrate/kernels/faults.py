"""Say what is wrong with a request. Kernels only count faults; this finds the first one."""

from collections.abc import Sequence

from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.request import Request

_REBUILD = "Rebuild the KeyedJaggedTensor; its validate() finds this early."


def check_offsets(request: Request) -> None:
    layout, ids, offsets, _ = request
    if offsets is None:
        return
    if offsets[0] != 0:
        raise SerrateError(f"offsets must start at 0, not at {int(offsets[0])}. {_REBUILD}")
    falls = (offsets.diff() < 0).nonzero()
    if len(falls):
        bag = int(falls[0])
        named = zip(layout.feature_names, layout.slots, strict=True)
        where = next(
            (f" in feature {name!r}" for name, s in named if s.first <= bag < s.first + s.bags), ""
        )
        raise SerrateError(
            "offsets must never decrease, nor lengths be negative, but offsets go from"
            f" {int(offsets[bag])} to {int(offsets[bag + 1])}{where}. {_REBUILD}"
        )
    if offsets[-1] != len(ids):
        raise SerrateError(
            "lengths must sum to the number of values, and offsets end at it, but they give"
            f" {int(offsets[-1])} and there are {len(ids)} values. {_REBUILD}"
        )


def check_ids(rows: Sequence[int], request: Request) -> None:
    """Raise for the first id outside its table; `rows` has each table's size."""
    layout = request.layout
    for feature, slot in zip(layout.feature_names, layout.slots, strict=True):
        ids = request.ids[id_range(request.offsets, slot.first, slot.bags)]
        outside = ids[(ids < 0) | (ids >= rows[slot.table])]
        if len(outside):
            found = int(outside[0])
            fix = "Raise num_embeddings" if found >= 0 else "Number ids from 0"
            raise SerrateError(
                f"feature {feature!r} holds id {found}, but table"
                f" {layout.table_names[slot.table]!r} has rows 0 to {rows[slot.table] - 1}."
                f" {fix}, or use dynamic ids."
            )


def id_range(offsets: Tensor | None, first: int, bags: int) -> slice:
    if offsets is None:
        return slice(first, first + bags)
    return slice(int(offsets[first]), int(offsets[first + bags]))
