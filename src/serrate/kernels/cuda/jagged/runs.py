"""Moving runs of rows. Each row of the result finds the runs that reach it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.jagged.tiles import BLOCK, WIDEST, first_above, read, ready, write
from serrate.kernels.reference import runs as reference
from serrate.kernels.reference.runs import ADD, MULTIPLY, Move


def move(call: Move) -> Tensor:
    out = call.source.new_empty(call.size, *call.source.shape[1:])
    if out.dtype == torch.bool or out.is_complex() or not out.numel():
        return reference.move(call)
    width, ends = math.prod(out.shape[1:]), call.targets + call.lengths
    columns = min(triton.next_power_of_2(width), WIDEST)
    grid = triton.cdiv(call.size, BLOCK.value), triton.cdiv(width, columns)
    with torch.cuda.device_of(out):
        _move[grid](
            *ready(*call[:4], ends, call.padding, out), len(ends), call.size, width, columns,
            call.repeats, call.how == ADD, call.how == MULTIPLY,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["runs", "size"])
def _move(
    source: tl.tensor, other: tl.tensor, starts: tl.tensor, targets: tl.tensor, ends: tl.tensor,
    padding: tl.tensor, out: tl.tensor, runs: tl.tensor, size: tl.tensor, width: tl.tensor,
    COLUMNS: tl.constexpr, REPEATS: tl.constexpr, ADDS: tl.constexpr, MULTIPLIES: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile, run = tl.broadcast_to(tl.load(padding), (BLOCK, COLUMNS)), first_above(ends, runs, rows)
    place = rows - tl.load(targets + run, run < runs, 2**62)
    while tl.max(place) >= 0:
        inside = (place >= 0)[:, None] & (columns < width)[None, :]
        place += tl.load(starts + run, place >= 0, 0)
        found = tl.load(source + place[:, None] * width + columns[None, :], inside, 0)
        tile = tile + found if REPEATS else tl.where(inside, found, tile)
        run += 1
        place = rows - tl.load(targets + run, run < runs, 2**62)
    if ADDS:
        tile += read(other, rows, size, width, columns, width)
    if MULTIPLIES:
        tile *= read(other, rows, size, width, columns, width)
    write(out, rows, size, width, columns, width, tile)
