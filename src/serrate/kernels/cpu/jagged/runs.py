"""Moving runs of rows. A part writes its stretch of the result once, padding included."""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels.cpu.jagged.lanes import Lanes
from serrate.kernels.cpu.launcher import job, job_type, run
from serrate.kernels.cpu.simd import VECTOR_BYTES, VLEN
from serrate.kernels.intrinsics import I64, Builder, Value, llvm_function, pointer, record
from serrate.kernels.memory import addressable, addresses, allocate, new_floats
from serrate.kernels.reference import runs as reference
from serrate.kernels.reference.runs import ADD, COPY, MULTIPLY, Move

PART = 1 << 15  # words. A word is any four bytes, unless it is added or multiplied.
JOB = job_type("source padding other out starts targets lengths runs words width how")


def move(call: Move) -> Tensor:
    source, shape = call.source, (call.size, *call.source.shape[1:])
    only_copied = call.how == COPY and not call.repeats and source.itemsize in (4, 8)
    if not (only_copied or source.dtype == torch.float32) or 0 in shape:
        return reference.move(call)
    width = math.prod(shape[1:]) * source.itemsize // 4
    if source.dtype == torch.float32:
        out = new_floats(*shape)
    else:
        out = allocate(shape, source.dtype, source.device)
    padding, other = (
        call.padding.expand(VLEN).contiguous(),
        addressable(call.other) if call.how else None,
    )
    values = addressable(source), padding, other, out
    places = [addressable(each) for each in call[2:5]]
    fields = *addresses(*values, of=[source.dtype]), *addresses(*places), len(call.starts)
    run(
        [
            job(
                _move,
                math.ceil(call.size * width / PART),
                *fields,
                call.size * width,
                width,
                call.how,
            )
        ]
    )
    return out


def _move(address: int, part: int, _: int) -> int:
    job = record(address, JOB)
    targets, lengths = pointer(job.targets, np.int64), pointer(job.lengths, np.int64)
    top, bottom, width = part * PART, min((part + 1) * PART, job.words), job.width
    first, after = 0, job.runs
    while first < after:  # the first run that ends in this part or later
        middle = (first + after) >> 1
        ends_before = (targets[middle] + lengths[middle]) * width <= top
        first, after = (middle + 1, after) if ends_before else (first, middle)
    done = top
    for n in range(first, job.runs):
        start, end = max(targets[n] * width, top), min((targets[n] + lengths[n]) * width, bottom)
        if start >= bottom:
            break
        source = job.source + 4 * (start + (pointer(job.starts, np.int64)[n] - targets[n]) * width)
        if start < done:
            _write(job, start, end, (source, VECTOR_BYTES), job.out, ADD)
        else:
            _write(job, done, start, (job.padding, 0), job.other, job.how)
            _write(job, start, end, (source, VECTOR_BYTES), job.other, job.how)
            done = end
    _write(job, done, bottom, (job.padding, 0), job.other, job.how)
    return 0


@register_jitable
def _write(job: Any, start: int, end: int, source: tuple[int, int], other: int, how: int) -> None:
    """`source` is an address, and the bytes from one vector to the next."""
    at, out = source[0], job.out
    for word in range(start, end, VLEN):
        _write_vector(at, other + 4 * word, out + 4 * word, end - word, how)
        at += source[1]


@llvm_function()
def _write_vector(
    builder: Builder, source: Value, other: Value, out: Value, count: Value, how: Value
) -> None:
    value = Lanes.at(builder, source, count)
    with builder.if_else(builder.icmp_signed("==", how, I64(COPY))) as (copy, combine):
        with copy:
            value.store(out, count)
        with combine:
            theirs, times = (
                Lanes.at(builder, other, count),
                builder.icmp_signed("==", how, I64(MULTIPLY)),
            )
            (value + theirs).unless(times, value * theirs).store(out, count)
