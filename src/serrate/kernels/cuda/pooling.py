"""The lookup: one launch for all the tables that store their rows in the same way."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.faults import check_offsets, culprit, faults_on, note
from serrate.kernels.cuda.records import find, unpack, upload
from serrate.kernels.cuda.rows import DTYPES, multiple, read_rows, tile_for, vector_for
from serrate.kernels.memory import ROW_TYPES, addresses
from serrate.kernels.request import Layout, Request, Slot

_WIDEST = 128  # wider rows are split between programs
_REGISTERS = 96  # Left to itself, the assembler saves a few by loading rows one after another.
_FIELDS = tl.constexpr(10)


class Launch(NamedTuple):
    programs: int
    slots: tuple[tuple[int, ...], ...]
    constants: dict[str, object]


def lookup(tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
    layout, ids, offsets, weights = request
    faults = faults_on(ids.device)
    output = ids.new_empty(layout.shape, dtype=torch.float32)
    kinds = tuple([(table.dtype, table.shape[0]) for table in tables])
    request.addresses(ids.device)  # Triton takes these itself, and checks less.
    starts = addresses(*tables, of=ROW_TYPES, on=ids.device)
    with torch.cuda.device_of(ids):
        if offsets is not None:
            check_offsets(offsets, ids.shape[0], faults)
        for programs, slots, constants in _plan(layout, kinds, *starts):
            _pool[(programs,)](
                upload(slots, ids.device), len(slots), ids, ids.shape[0], offsets, weights,
                output, skipped, faults, **constants,
            )  # fmt: skip
    return output


@lru_cache(maxsize=64)
def _plan(layout: Layout, kinds: tuple[tuple[torch.dtype, int], ...], *tables: int) -> list[Launch]:
    """The launches, given each table's type, rows and address."""
    alike: dict[tuple[torch.dtype, int], list[tuple[Slot, str]]] = defaultdict(list)
    for slot, feature in zip(layout.slots, layout.feature_names, strict=True):
        if slot.bags:
            alike[kinds[slot.table][0], layout.bits[slot.table]].append((slot, feature))
    launches = []
    for (dtype, bits), members in alike.items():
        widest = max(layout.widths[slot.table] for slot, _ in members)
        bags, columns, warps = tile_for(min(widest, _WIDEST))
        programs, records, vector = 0, [], 4
        for slot, feature in members:
            at, rows, width = tables[slot.table], kinds[slot.table][1], layout.widths[slot.table]
            name = culprit(feature, layout.table_names[slot.table])
            records.append((programs, at, rows, width, name, *map(int, slot[1:])))
            programs += -(-slot.bags // bags) * -(-width // columns)
            vector = min(vector, vector_for([at], [width, slot.start, slot.stride]))
        shape = {"BAGS": bags, "COLUMNS": columns, "VECTOR": vector, "num_warps": warps}
        storage = {"DTYPE": DTYPES[dtype], "BITS": bits}
        registers = {} if torch.version.hip else {"maxnreg": _REGISTERS}  # AMD's has no such limit.
        launches.append(Launch(programs, tuple(records), {**shape, **storage, **registers}))
    return launches


@triton.jit(do_not_specialize=["slot_count", "id_count"])
def _pool(
    slots: tl.tensor,
    slot_count: tl.tensor,
    ids: tl.tensor,
    id_count: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    output: tl.tensor,
    skipped: tl.tensor,
    faults: tl.tuple,
    BAGS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """A program pools some columns of some bags of one slot, each bag in the order of its ids."""
    program = tl.program_id(0)
    slot = unpack(slots, find(slots, slot_count, program, _FIELDS), _FIELDS)
    first_program, table, rows, width, name, first, bags, mean, start, stride = slot
    program, across = program - first_program.to(tl.int32), tl.cdiv(width.to(tl.int32), COLUMNS)
    bag = (program // across).to(tl.int64) * BAGS + tl.arange(0, BAGS)[:, None]
    column = program % across * COLUMNS
    if offsets is None:
        place = first + bag
        end = tl.where(bag < bags, place + 1, place)
    else:  # Clamped, so that broken offsets read nothing outside the ids.
        place = tl.load(offsets + first + bag, bag < bags, 0)
        place = tl.minimum(tl.maximum(place, 0), id_count)
        end = tl.load(offsets + first + bag + 1, bag < bags, 0)
        end = tl.minimum(tl.maximum(end, place), id_count)
    length = end - place

    total = tl.zeros((BAGS, COLUMNS), tl.float32)
    outside, wrong_id = tl.zeros((BAGS, 1), tl.int32), tl.zeros((BAGS, 1), tl.int64)
    steps, coming = tl.max(length), tl.load(ids + place, place < end, 0)
    while steps > 0:
        # The next id is asked for first, so that it is in flight together with this one's row.
        row, coming = coming, tl.load(ids + place + 1, place + 1 < end, 0)
        live = (place < end) & (row >= 0) & (row < rows)
        values = read_rows(table, row, width, live, column, COLUMNS, DTYPE, BITS, VECTOR)
        if weights is not None:
            values *= tl.load(weights + place, live, 0.0)
        total += values
        wrong = (place < end) & ~live
        outside, wrong_id = outside + wrong.to(tl.int32), tl.where(wrong, row, wrong_id)
        place += 1
        steps -= 1

    if mean != 0:
        total = tl.div_rn(total, tl.maximum(length, 1).to(tl.float32))
    columns = column + tl.arange(0, COLUMNS)[None, :]
    mask = (bag < bags) & (columns < multiple(width, VECTOR))
    tl.store(output + multiple(start + bag * stride, VECTOR) + columns, total, mask)

    outside_count = tl.sum(outside.to(tl.int64))
    if (outside_count > 0) & (column == 0):
        if skipped is None:
            note(faults, name, tl.min(tl.where(outside > 0, wrong_id, 2**63 - 1)), rows)
        else:
            tl.atomic_add(skipped, outside_count)
