"""Say what is wrong with a request. Kernels only count bad ids and offsets; this names them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.devices import has_triton
from serrate.kernels.memory import FLOATS
from serrate.kernels.request import Request, id_range

NO_END = 2**62
_later = ContextVar("checks_later", default=False)
_REBUILD = "Rebuild the KeyedJaggedTensor; its validate() finds this early."


def check_request(tables: Sequence[Tensor], request: Request) -> None:
    """Check all that needs no pass over the data. Kernels rely on this."""
    check_sizes(request)
    check_tables(tables, request)


def check_sizes(request: Request) -> None:
    layout, ids, offsets, weights = request
    device = ids.device
    bags = ids.numel() if offsets is None else offsets.shape[0] - 1
    if ids.ndim != 1 or bags < layout.bag_count:
        raise SerrateError(
            f"values must be one flat tensor of ids in {layout.bag_count} bags, but their shape is"
            f" {tuple(ids.shape)} and there are {bags} bags. {_REBUILD}"
        )
    if weights is not None and weights.shape != ids.shape:
        raise SerrateError(
            f"there must be one weight an id, but there are {len(ids)} ids, and weights of shape"
            f" {tuple(weights.shape)}. {_REBUILD}"
        )
    for part in (offsets, weights):
        if part is not None and part.device != device:
            raise SerrateError(
                "the features' tensors are on different devices. Move them with .to()."
            )


def check_tables(tables: Sequence[Tensor], request: Request) -> None:
    device, unreal = request.ids.device, request.ids.is_meta
    for table, (name, bits, columns) in zip(tables, request.layout.forms, strict=True):
        if table.device != device or unreal:
            fix = "Call shard(model) or to_empty()" if table.is_meta else "Move one with .to()"
            raise SerrateError(
                f"table {name!r} is on {table.device}, and the features on {device}. {fix}."
            )
        typed = table.dtype is torch.uint8 if bits else table.dtype in FLOATS
        shape = table.shape
        if not typed or len(shape) != 2 or shape[1] != columns or not table.is_contiguous():
            raise SerrateError(
                f"table {name!r} needs a contiguous {'uint8' if bits else '32- or 16-bit float'}"
                f" weight with {columns} columns, but has {table.dtype} of shape"
                f" {tuple(table.shape)} and strides {table.stride()}. Convert the weight."
            )


def check_offsets(request: Request) -> None:
    layout, ids, offsets, _ = request
    if offsets is None:
        return
    if offsets[0] != 0:
        raise SerrateError(f"offsets must start at 0, not at {int(offsets[0])}. {_REBUILD}")
    falls = (offsets[1:] < offsets[:-1]).nonzero()  # A difference could overflow.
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
            "lengths must add up to the number of values, and offsets end at it, but they give"
            f" {int(offsets[-1])} and there are {len(ids)} values. {_REBUILD}"
        )


def check_ids(rows: Sequence[int], request: Request) -> None:
    """Raise for the first id outside its table; `rows` has each table's size."""
    layout = request.layout
    for feature, slot in zip(layout.feature_names, layout.slots, strict=True):
        ids = request.ids[id_range(request.offsets, slot.first, slot.bags)]
        outside = ids[(ids < 0) | (ids >= rows[slot.table])]
        if len(outside):
            table = slot.table
            raise outside_table(feature, int(outside[0]), layout.table_names[table], rows[table])


def outside_table(feature: str, found: int, table: str, rows: int) -> SerrateError:
    fix = "Raise num_embeddings" if found >= 0 else "Number ids from 0"
    return SerrateError(
        f"feature {feature!r} holds id {found}, but table {table!r} has rows 0 to {rows - 1}."
        f" {fix}, or use dynamic ids."
    )


def outside_range(name: str, found: int, end: int) -> SerrateError:
    allowed = "0 or more" if end == NO_END else f"0 to {end - 1}"
    return SerrateError(f"{name} holds {found}. Give {allowed}.")


@contextmanager
def checking_later() -> Iterator[None]:
    """In this block, operators on a card only note bad input. Call `raise_faults` afterwards."""
    token = _later.set(True)
    try:
        yield
    finally:
        _later.reset(token)


def checks_later(tensor: Tensor) -> bool:
    return tensor.is_cuda and _later.get() and has_triton()
