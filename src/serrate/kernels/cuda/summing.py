"""A table's gradient as rows and values, for those who read it before the step."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.reads import list_reads
from serrate.kernels.cuda.records import tile, unpack, upload
from serrate.kernels.cuda.rows import multiple, pointers
from serrate.kernels.cuda.runs import find_runs, groups, sort_reads, sum_runs
from serrate.kernels.request import Target


def touched_rows(targets: Sequence[Target]) -> list[Tensor]:
    """The sizes of the results depend on the ids, so the host has to wait."""
    if not targets:
        return []
    device = targets[0].weight.device
    with torch.cuda.device_of(targets[0].weight):
        reads = list_reads(
            [t.weight.shape[0] for t in targets], [t.pieces for t in targets], device
        )
    keys = reads.keys.unique().long()
    ends = torch.searchsorted(keys >> reads.shift, torch.arange(1, len(targets) + 1, device=device))
    return list((keys & (1 << reads.shift) - 1).tensor_split(ends.tolist())[:-1])


def sum_rows(targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    results = [_padding(target) for target in targets]
    if not targets:
        return results
    device = targets[0].weight.device
    with torch.cuda.device_of(targets[0].weight):
        if reads := sort_reads(targets):
            keys, numbers = reads.runs.keys, reads.runs.numbers
            lowest = torch.arange(len(targets), dtype=keys.dtype, device=device) << reads.shift
            first_runs = numbers[torch.searchsorted(keys, lowest)] - 1
            outputs = upload([(rows.data_ptr(), sums.data_ptr()) for rows, sums in results], device)
            for group in groups(targets, reads):
                _write_sums[group.grid](outputs, first_runs, **group.arguments)
    return results


def _padding(target: Target) -> tuple[Tensor, Tensor]:
    """Room for as many rows as the host can tell that the target might have."""
    most = 0
    for request, _, table in target.pieces:
        slots = [request.layout.slots[index] for index in request.layout.slots_of[table]]
        one_a_bag = request.offsets is None
        most += sum(slot.bags if one_a_bag else request.ids.shape[0] for slot in slots)
    size, width = target.weight.shape
    rows = torch.full((min(most, size),), -1, dtype=torch.int64, device=target.weight.device)
    return rows, rows.new_zeros((len(rows), width), dtype=torch.float32)


@triton.jit(do_not_specialize=["kind", "shift", "count"])
def _write_sums(
    outputs: tl.tensor,
    first_runs: tl.tensor,
    runs: tl.tuple,
    sums: tl.tensor,
    shapes: tl.tensor,
    kind: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    run, columns = tile(ROWS), tl.arange(0, COLUMNS)[None, :]
    table, row, width, start, end = find_runs(runs, shapes, kind, shift, run, count)
    total = sum_runs(runs, sums, start, end, width, COLUMNS, VECTOR)
    rows, values = unpack(outputs, table, 2)
    place = run - tl.load(first_runs + table)
    tl.store(pointers(rows, place, tl.int64, 1), row, start < end)
    mask = (start < end) & (columns < multiple(width, VECTOR))
    tl.store(pointers(values + place * width * 4, columns, tl.float32, VECTOR), total, mask)
