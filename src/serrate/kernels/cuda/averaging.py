"""A moving average of the rows that a step is about to change, for all tables at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.reads import list_reads, split_key
from serrate.kernels.cuda.records import tile, unpack, upload
from serrate.kernels.cuda.rows import DTYPES, multiple, pointers, read_rows, tile_for, vector_for
from serrate.kernels.memory import FLOAT32, FLOATS, addresses
from serrate.kernels.request import Piece


class Averaged(NamedTuple):
    weight: Tensor
    pieces: Sequence[Piece]  # of its gradient
    average: Tensor  # float32, of the weight's shape
    clocks: Tensor  # float64, one a row


def catch_up(tables: Sequence[Averaged], clock: float) -> None:
    """Each touched row keeps the share `exp(clock - its own clock)` of its average."""
    device, kinds = tables[0].weight.device, [table.weight.dtype for table in tables]
    widths = [table.weight.shape[1] for table in tables]
    weights = addresses(*(table.weight for table in tables), of=FLOATS, on=device)
    averages = addresses(*(table.average for table in tables), of=FLOAT32, on=device)
    clocks = addresses(*(table.clocks for table in tables), of=[torch.float64], on=device)
    records = zip(weights, averages, clocks, widths, map(kinds.index, kinds), strict=True)
    rows, columns, warps = tile_for(min(max(widths), 128))
    with torch.cuda.device_of(tables[0].weight):
        sizes, owed = [len(table.weight) for table in tables], [table.pieces for table in tables]
        reads = list_reads(sizes, owed, device)
        keys, now = reads.keys.sort().values, tables[0].clocks.new_full([1], clock)
        described = upload([*records, (0, 0, 0, 0, -1)], device)
        for dtype in set(kinds) if len(keys) else ():
            _catch_up[(-(-len(keys) // rows),)](
                described, kinds.index(dtype), keys, len(keys), reads.shift, now, rows, columns,
                vector_for([*weights, *averages], widths), DTYPES[dtype], num_warps=warps,
            )  # fmt: skip


@triton.jit(do_not_specialize=["kind", "count", "shift"])
def _catch_up(
    tables: tl.tensor,
    kind: tl.tensor,
    keys: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    now: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """The first of a row's reads does its work. The last place has no read."""
    place = tl.minimum(tile(ROWS), count - 1)
    key = tl.load(keys + place)
    number, row = split_key(key, shift)
    weight, average, clocks, width, its_kind = unpack(tables, number, 5)
    live = (its_kind == kind) & (key != tl.load(keys + place - 1, place > 0, -1))
    clock, clock_at = tl.load(now), pointers(clocks, row, tl.float64, 1)
    kept = tl.exp(clock - tl.load(clock_at, live, clock)).to(tl.float32)
    column, widest = 0, tl.max(tl.where(live, width, 0))
    while column < widest:
        first = multiple(column, COLUMNS)
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = live & (columns < multiple(width, VECTOR))
        values = read_rows(weight, row, width, live, first, COLUMNS, DTYPE, 0, VECTOR)
        at = pointers(average + row * width * 4, columns, tl.float32, VECTOR)
        tl.store(at, values + kept * (tl.load(at, mask, 0.0) - values), mask)
        column += COLUMNS
    tl.debug_barrier()  # Many threads read a row's clock, and all must before one writes it.
    tl.store(clock_at, clock, live)
