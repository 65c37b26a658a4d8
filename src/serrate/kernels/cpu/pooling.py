"""The lookup, and the gradient of its per-id weights."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import CACHE_LINE, reference
from serrate.kernels.cpu import formats
from serrate.kernels.cpu.formats import (
    drain,
    in_order,
    load,
    load_as,
    scale_and_bias,
    store,
    stream,
    zeros_as,
)
from serrate.kernels.cpu.launcher import (
    address,
    compile_kernel,
    compiled,
    job_type,
    launch,
    record_type,
    thread_count,
)
from serrate.kernels.cpu.vectors import WIDEST, dot
from serrate.kernels.faults import check_ids, check_offsets, check_request
from serrate.kernels.intrinsics import call, pointer, prefetch, prefetch_distance, record
from serrate.kernels.memory import FLOAT32, ROW_TYPES, addresses, new_floats
from serrate.kernels.request import Layout, Request, row_bytes, without_overlap

# A slot's `kernel` takes it, the job, and the address of the first and the end of some of its bags.
SLOT = record_type("kernel first bags mean start stride table rows id_cost bag_cost")
JOB = job_type("slots count bands streams bags id_count ids offsets weights output result")
SLOT_BYTES = SLOT.itemsize
BROKEN = 1 << 40  # what broken offsets add to the count of bad ids
PARTS = 8  # for each thread
BAND = 64  # bags, at the least
STREAMED = 6 << 20  # bytes of output, which would only push the rows out of the caches

Kernels = Callable[[int, int], int]  # from a width and a form to a kernel


class Reader:
    """Lookups in some tables. It holds their addresses, and not their memory."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        places = addresses(*tables, of=ROW_TYPES)
        forms = [formats.FORMS.get(table.dtype, 0) for table in tables]
        self._tables = array(
            "q", [*forms, *[table.shape[0] for table in tables], *places]
        ).tobytes()

    def lookup(self, tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
        if request.layout.widest > WIDEST:
            request.addresses()
            return reference.lookup(tables, request, skipped)
        output = new_floats(*request.layout.shape)
        faults = self.run(_pool_kernel, request, output, None)
        if faults >= BROKEN:
            check_offsets(request)
        if skipped is not None and 0 < faults < BROKEN:
            skipped += faults
        elif faults:
            check_ids([len(table) for table in tables], request)
            raise SerrateError(
                "the features changed during their lookup. Give each thread its own."
            )
        return output

    def id_weight_gradient(
        self, tables: Sequence[Tensor], request: Request, gradient: Tensor
    ) -> Tensor:
        return id_weight_gradient(tables, request, gradient)

    def run(self, kernel: Kernels, request: Request, output: Tensor, result: Tensor | None) -> int:
        layout, count = request.layout, request.ids.numel()
        _slots_alive, slots, shares_lines = _slots(kernel, layout, self._tables)
        bags = count if request.offsets is None else request.offsets.numel() - 1
        size = output.numel() + count * layout.widest
        threads = thread_count(size)
        parts, bands = 1 if threads == 1 else PARTS * threads, 1
        if shares_lines:  # Threads then take bands of whole rows, or they would fight over those.
            bands = min(parts, layout.shape[0] // BAND or 1)
            parts = -(-parts // bands) * bands
        job = (
            compiled(_share),
            parts,
            slots,
            len(layout.slots),
            bands,
            output.nbytes >= STREAMED,
            bags,
            count,
        )
        places = *request.addresses(), *addresses(output, result, of=FLOAT32)
        return launch(np.array([job + places], np.int64), size, CACHE_LINE)


def lookup(tables: Sequence[Tensor], request: Request, skipped: Tensor | None) -> Tensor:
    return Reader(tables).lookup(tables, request, skipped)


def id_weight_gradient(tables: Sequence[Tensor], request: Request, gradient: Tensor) -> Tensor:
    check_request(tables, request)  # They may have been replaced since the lookup.
    reader = Reader(tables)
    if request.layout.widest > WIDEST:
        request.addresses()
        return reference.id_weight_gradient(tables, request, gradient)
    # Slots that read the same ids would race, so each further reader goes in a later launch.
    result = gradient.new_zeros(len(request.ids))
    for layout in _without_shared_ids(request.layout):
        reader.run(_weigh_kernel, request._replace(layout=layout), gradient, result)
    return result


@lru_cache(maxsize=256)
def _slots(kernel: Kernels, layout: Layout, tables: bytes) -> tuple[NDArray[np.int64], int, bool]:
    """Given the tables' forms, rows and addresses: a `SLOT` for each, the address of those, and
    whether neighbours' outputs meet within cache lines."""
    words: list[int] = []
    kinds = np.frombuffer(tables, np.int64).reshape(3, -1).T.tolist()
    for table, *fixed in layout.slots:
        (form, rows, place), width = kinds[table], layout.widths[table]
        form = layout.bits[table] or form
        words += kernel(width, form), *fixed, place, rows, _row_size(width, form) + 64, 4 * width
    slots = np.array(words, np.int64)
    ragged = any(4 * width % CACHE_LINE for width in layout.widths)
    return slots, address(slots), ragged and len(layout.shape) == 2 and len(layout.slots) > 1


@lru_cache(maxsize=256)
def _without_shared_ids(layout: Layout) -> list[Layout]:
    return [replace(layout, slots=tuple(slots)) for slots in without_overlap(layout.slots)]


def _share(address: int, part: int, scratch: int) -> int:
    """Do an equal share of a band's work: a run of its slots, cut between bags at either end."""
    job, bags = record(address, JOB), pointer(scratch, np.int64)
    offsets, shares = pointer(job.offsets, np.int64), job.parts // job.bands
    (band, share), total, before, faults = divmod(part, shares), 0, 0, 0
    if not part and job.offsets and (offsets[0] or offsets[job.bags] != job.id_count):
        return BROKEN
    slots = range(job.slots, job.slots + job.count * SLOT_BYTES, SLOT_BYTES)
    for at in slots:
        total += _band_of(record(at, SLOT), job, band)[2]
    start, end = total * share // shares, total * (share + 1) // shares
    for at in slots:
        slot = record(at, SLOT)
        first, count, cost = _band_of(slot, job, band)
        if before < end and before + cost > start:
            bags[0] = first + int(count * (max(start - before, 0) / cost))
            bags[1] = first + int(count * (min(end - before, cost) / cost))
            if job.offsets and _unsafe(offsets, bags[0], bags[1], job.id_count):
                return BROKEN
            faults += call(slot.kernel, at, address, scratch)
        before += cost
    drain()
    return faults


@register_jitable(forceinline=True, error_model="numpy")
def _band_of(slot: Any, job: Any, band: int) -> tuple[int, int, int]:
    """The first of the slot's bags in this band, their number, and their cost."""
    low, high = slot.first, slot.first + slot.bags
    if job.bands > 1:
        low, high = low + slot.bags * band // job.bands, low + slot.bags * (band + 1) // job.bands
    offsets = pointer(job.offsets, np.int64)
    ids = min(max(offsets[high] - offsets[low], 0), job.id_count) if job.offsets else high - low
    return low, high - low, ids * slot.id_cost + (high - low) * slot.bag_cost


@register_jitable(forceinline=True)
def _unsafe(offsets: Any, low: int, high: int, id_count: int) -> bool:
    signs = offsets[high] | (id_count - offsets[high])
    for bag in range(low, high):
        signs |= offsets[bag] | (offsets[bag + 1] - offsets[bag])
    return bool(signs < 0)


@register_jitable(forceinline=True, error_model="numpy")
def _bags_of_part(job: Any, part: int) -> tuple[int, int, bool]:
    """The part's first bag and its end, and whether their offsets are unsafe to follow."""
    low = job.first + job.bags * part // job.parts
    high = job.first + job.bags * (part + 1) // job.parts
    offsets = pointer(job.offsets, np.int64)
    return low, high, job.offsets != 0 and _unsafe(offsets, low, high, job.id_count)


def _row_size(width: int, form: int) -> int:
    return width * formats.float_bytes(form) if form > 8 else row_bytes(width, form)


@cache
def _pool_kernel(width: int, form: int) -> int:
    size = _row_size(width, form)
    ahead, quantized, output_size = prefetch_distance(size), form <= 8, 4 * width
    whole_lines = output_size % CACHE_LINE == 0

    def pool(slot_at: int, job_at: int, bags_at: int) -> int:
        slot, job, bags = record(slot_at, SLOT), record(job_at, JOB), pointer(bags_at, np.int64)
        low, high = bags[0], bags[1]
        table, rows, mean, stride = slot.table, np.uint64(slot.rows), slot.mean, slot.stride * 4
        ids, offsets = pointer(job.ids, np.int64), pointer(job.offsets, np.int64)
        weights, weighted, bagged = pointer(job.weights, np.float32), job.weights, job.offsets
        output = job.output + slot.start * 4 + (low - slot.first) * stride
        streams = job.streams and (output | stride) % CACHE_LINE == 0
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
            if whole_lines and streams:
                stream(output, pooled)
            else:
                prefetch(output + 16 * stride, output_size)
                store(output, pooled)
            output += stride
        return faults

    return compile_kernel(pool, width, form)


@cache
def _weigh_kernel(width: int, form: int) -> int:
    size = _row_size(width, form)
    ahead, quantized = prefetch_distance(size), form <= 8

    def weigh(slot_at: int, job_at: int, bags_at: int) -> int:
        slot, job, bags = record(slot_at, SLOT), record(job_at, JOB), pointer(bags_at, np.int64)
        low, high = bags[0], bags[1]
        table, rows, result = slot.table, np.uint64(slot.rows), pointer(job.result, np.float32)
        ids, offsets = pointer(job.ids, np.int64), pointer(job.offsets, np.int64)
        for bag in range(low, high):
            start, end = (offsets[bag], offsets[bag + 1]) if job.offsets else (bag, bag + 1)
            gradient = load(job.output + (slot.start + (bag - slot.first) * slot.stride) * 4, width)
            if slot.mean:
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
