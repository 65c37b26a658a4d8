"""What is done with each row's summed gradient: an optimizer's step, or handing it back.

In a step, each touched row is read, changed and written once.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.faults import faults_on
from serrate.kernels.cuda.formula import Formula, evaluate
from serrate.kernels.cuda.reads import list_reads
from serrate.kernels.cuda.records import tile, unpack, upload
from serrate.kernels.cuda.rows import DTYPES, multiple, pointers, round_stochastically
from serrate.kernels.cuda.runs import find_runs, groups, sort_reads, sum_runs
from serrate.kernels.memory import addresses
from serrate.kernels.request import Target, addresses_of
from serrate.kernels.rules import RULES, Settings


def update(targets: Sequence[Target], rule: str, settings: Settings) -> None:
    if not targets:
        return
    weight = targets[0].weight
    faults = faults_on(weight.device)
    with torch.cuda.device_of(weight):
        if not (reads := sort_reads(targets)):
            return
        formula = Formula(RULES[rule], settings)
        # Without a seed, which changes at each step, the records are uploaded only once.
        seeds = [0 if target.weight.dtype == torch.float32 else target.seed for target in targets]
        tables = upload(
            zip(*addresses_of(targets, weight.device), seeds, strict=True), weight.device
        )
        for group in groups(targets, reads):
            _step[group.grid](
                tables, faults, tuple(formula.numbers), "\n".join(formula.lines),
                RULES[rule].first, RULES[rule].second or "", DTYPES[group.dtype], **group.arguments,
            )  # fmt: skip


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
            outputs = upload([tuple(addresses(*result, on=device)) for result in results], device)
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
def _step(
    tables: tl.tensor,
    faults: tl.tuple,
    numbers: tl.tuple,
    FORMULA: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    DTYPE: tl.constexpr,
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
    table, row, width, start, end = find_runs(runs, shapes, kind, shift, tile(ROWS), count)
    end = tl.where(tl.load(faults.record) == 0, end, start)
    if tl.max(end - start) == 0:  # The grid allows for every id being a row of its own.
        return
    weight, first, second, row_ids, seed = unpack(tables, table, 5)
    live, columns = start < end, tl.arange(0, COLUMNS)[None, :]
    mask = live & (columns < multiple(width, VECTOR))

    # The row's loads come first, so that they are in flight while its gradient is summed.
    w_at = pointers(weight + row * width * (DTYPE.primitive_bitwidth // 8), columns, DTYPE, VECTOR)
    w = tl.load(w_at, mask, 0.0).to(tl.float32)
    m, v = w, w
    if FIRST:
        m_at = pointers(first + row * width * 4, columns, tl.float32, VECTOR)
        m = tl.load(m_at, mask, 0.0)
    if SECOND == "element":
        v_at, v_mask = pointers(second + row * width * 4, columns, tl.float32, VECTOR), mask
        v = tl.load(v_at, v_mask, 0.0)
    elif SECOND == "row":
        v_at, v_mask = pointers(second, row, tl.float32, 1), live
        v = tl.load(v_at, v_mask, 0.0)
    g = sum_runs(runs, sums, start, end, width, COLUMNS, VECTOR)

    w, m, v = evaluate(FORMULA, numbers, (w, g, m, v, width.to(tl.float32)), mask)
    if not DTYPE.is_fp32():
        name = tl.load(pointers(row_ids, row, tl.int64, 1), live & (row_ids != 0), 0)
        w = round_stochastically(w, tl.where(row_ids != 0, name, row), columns, seed, DTYPE)
    tl.debug_barrier()  # Many threads read a row's one moment, and all must before one writes it.
    tl.store(w_at, w, mask)
    if FIRST:
        tl.store(m_at, m, mask)
    if SECOND != "":
        tl.store(v_at, v, v_mask)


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
