"""The lookup, and the gradient of its per-id weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import reference
from serrate.kernels.cpu import formats
from serrate.kernels.cpu.formats import in_order, load, load_as, scale_and_bias, store, zeros_as
from serrate.kernels.cpu.launcher import compile_kernel, job_type, launch, thread_count
from serrate.kernels.cpu.vectors import WIDEST, dot
from serrate.kernels.faults import check_ids, check_offsets, check_request
from serrate.kernels.intrinsics import pointer, prefetch, prefetch_distance, record
from serrate.kernels.memory import FLOAT32, ROW_TYPES, addresses, new_floats
from serrate.kernels.request import Layout, Request, row_bytes, without_overlap

_FIXED = ("first", "bags", "mean", "start", "stride", "table", "rows")  # the slot's, then more
_GATHERED = ("id_count", "ids", "offsets", "weights", "output", "result")
JOB = job_type(" ".join(_FIXED + _GATHERED))
BROKEN = 1 << 40  # what broken offsets add to the count of bad ids
LEAST_BAGS = 32  # in one part of a slot, if there are slots enough to share out


def lookup(tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
    layout, ids, offsets, _ = request
    places = addresses(*tables, of=ROW_TYPES), request.addresses()
    if layout.widest > WIDEST:
        return reference.lookup(tables, request, skipped)
    if offsets is not None:
        bounds = offsets.numpy()
        if bounds[0] != 0 or bounds[-1] != ids.numel():
            check_offsets(request)
    output = new_floats(*layout.shape)
    faults = _run(_pool_kernel, tables, request, *places, output, output)
    if faults >= BROKEN:
        check_offsets(request)
    if faults and skipped is not None:
        skipped += faults
    elif faults:
        check_ids([len(table) for table in tables], request)
        raise SerrateError("the features changed during their lookup. Give each thread its own.")
    return output


def id_weight_gradient(tables: Sequence[Tensor], request: Request, gradient: Tensor) -> Tensor:
    check_request(tables, request)  # They may have been replaced since the lookup.
    places = addresses(*tables, of=ROW_TYPES), request.addresses()
    if request.layout.widest > WIDEST:
        return reference.id_weight_gradient(tables, request, gradient)
    # Slots that read the same ids would race, so each further reader goes in a later launch.
    result = gradient.new_zeros(len(request.ids))
    for layout in _without_shared_ids(request.layout):
        _run(_weigh_kernel, tables, request._replace(layout=layout), *places, gradient, result)
    return result


def _run(
    kernel: Callable[[int, int], int],
    tables: Sequence[Tensor],
    request: Request,
    of_tables: list[int],
    of_request: list[int],
    output: Tensor,
    result: Tensor,
) -> int:
    layout, count = request.layout, request.ids.numel()
    size = output.numel() + count * layout.widest
    kinds = tuple([(table.dtype, table.shape[0]) for table in tables])
    words = _template(kernel, layout, kinds, thread_count(size), *of_tables).copy()
    words[:, -len(_GATHERED) :] = count, *of_request, *addresses(output, result, of=FLOAT32)
    return launch(words, size)


@lru_cache(maxsize=256)
def _template(
    kernel: Callable[[int, int], int],
    layout: Layout,
    kinds: tuple[tuple[torch.dtype, int], ...],
    threads: int,
    *tables: int,
) -> NDArray[np.int64]:
    """A job a slot, given each table's type, rows and address. The batch's own part is zeros."""
    least, jobs = LEAST_BAGS if len(layout.slots) >= threads else 1, []
    for table, *fixed in layout.slots:
        dtype, rows = kinds[table]
        form = layout.bits[table] or formats.FORMS[dtype]
        parts = 1 if threads == 1 else min(-(-fixed[1] // least), 2 * threads)
        jobs += [kernel(layout.widths[table], form), parts, *fixed, tables[table], rows]
        jobs += [0] * len(_GATHERED)
    return np.array(jobs, np.int64).reshape(-1, JOB.itemsize // 8)


@lru_cache(maxsize=256)
def _without_shared_ids(layout: Layout) -> list[Layout]:
    return [replace(layout, slots=tuple(slots)) for slots in without_overlap(layout.slots)]


@register_jitable(forceinline=True, error_model="numpy")
def _bags_of_part(job: Any, part: int) -> tuple[int, int, bool]:
    """The part's first bag and its end, and whether their offsets are unsafe to follow."""
    low = job.first + job.bags * part // job.parts
    high = job.first + job.bags * (part + 1) // job.parts
    signs = 0
    if job.offsets:
        offsets = pointer(job.offsets, np.int64)
        signs = offsets[high] | (job.id_count - offsets[high])
        for bag in range(low, high):
            signs |= offsets[bag] | (offsets[bag + 1] - offsets[bag])
    return low, high, signs < 0


def _row_size(width: int, form: int) -> int:
    return width * formats.float_bytes(form) if form > 8 else row_bytes(width, form)


@cache
def _pool_kernel(width: int, form: int) -> int:
    size = _row_size(width, form)
    ahead, quantized, output_size = prefetch_distance(size), form <= 8, 4 * width

    def pool(address: int, part: int, scratch: int) -> int:
        job = record(address, JOB)
        low, high, broken = _bags_of_part(job, part)
        if broken:
            return BROKEN
        table, rows, mean, stride = job.table, np.uint64(job.rows), job.mean, job.stride * 4
        ids, offsets = pointer(job.ids, np.int64), pointer(job.offsets, np.int64)
        weights, weighted, bagged = pointer(job.weights, np.float32), job.weights, job.offsets
        output = job.output + job.start * 4 + (low - job.first) * stride
        place, last = (offsets[low], offsets[high] - 1) if bagged else (low, high - 1)
        for coming in range(place, min(place + ahead, last + 1)):
            prefetch(table + ids[coming] * size, size)
        faults = 0
        for bag in range(low, high):
            end = offsets[bag + 1] if bagged else bag + 1
            length, total, biases = end - place, zeros_as(width, form), np.float32(0)
            while place < end:
                prefetch(table + ids[min(place + ahead, last)] * size, size)
                row = ids[place]
                if np.uint64(row) < rows:
                    factor = weights[place] if weighted else np.float32(1)
                    if quantized:
                        scale, bias = scale_and_bias(table + row * size, width, form)
                        factor, biases = factor * scale, biases + factor * bias
                    total = total + load_as(table + row * size, width, form) * factor
                else:
                    faults += 1
                place += 1
            pooled = in_order(total, width, form)
            if quantized:
                pooled = pooled + biases
            if mean and length > 1:
                pooled = pooled / length
            prefetch(output + 8 * stride, output_size)
            store(output, pooled)
            output += stride
        return faults

    return compile_kernel(pool, width, form)


@cache
def _weigh_kernel(width: int, form: int) -> int:
    size = _row_size(width, form)
    ahead, quantized = prefetch_distance(size), form <= 8

    def weigh(address: int, part: int, scratch: int) -> int:
        job = record(address, JOB)
        low, high, broken = _bags_of_part(job, part)
        if broken:
            return BROKEN
        table, rows, result = job.table, np.uint64(job.rows), pointer(job.result, np.float32)
        ids, offsets = pointer(job.ids, np.int64), pointer(job.offsets, np.int64)
        for bag in range(low, high):
            start, end = (offsets[bag], offsets[bag + 1]) if job.offsets else (bag, bag + 1)
            gradient = load(job.output + (job.start + (bag - job.first) * job.stride) * 4, width)
            if job.mean:
                gradient = gradient / (end - start)
            for place in range(start, end):
                prefetch(table + ids[min(place + ahead, job.id_count - 1)] * size, size)
                row = ids[place]
                if np.uint64(row) < rows:
                    values = in_order(load_as(table + row * size, width, form), width, form)
                    if quantized:
                        scale, bias = scale_and_bias(table + row * size, width, form)
                        values = values * scale + bias
                    result[place] += dot(values, gradient)
        return 0

    return compile_kernel(weigh, width, form)
