"""The optimizer's step: each touched row is read, changed and written once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from serrate.kernels.cuda.faults import faults_on
from serrate.kernels.cuda.formula import Formula, evaluate
from serrate.kernels.cuda.records import address, tile, unpack, upload
from serrate.kernels.cuda.rows import DTYPES, multiple, pointers, round_stochastically
from serrate.kernels.cuda.runs import find_runs, groups, sort_reads, sum_runs
from serrate.kernels.request import Target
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
        tables = upload(map(_record, targets), weight.device)
        for group in groups(targets, reads):
            _step[group.grid](
                tables, faults, tuple(formula.numbers), "\n".join(formula.lines),
                RULES[rule].first, RULES[rule].second or "", DTYPES[group.dtype], **group.arguments,
            )  # fmt: skip


def _record(target: Target) -> tuple[int, ...]:
    # Without a seed, which changes at each step, the record is uploaded only once.
    seed = 0 if target.weight.dtype == torch.float32 else target.seed
    return (*map(address, (target.weight, target.first, target.second, target.row_ids)), seed)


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
