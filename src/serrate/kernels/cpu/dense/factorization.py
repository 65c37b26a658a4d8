"""A factorization machine's sums over the fields, and their gradient, each in one pass.

Tensors are contiguous and float32: `fields` and `scaled` are [B, F, D], `gains` is [F, D], and
`terms` is [B, 2 D].
"""

import math
from functools import cache

from torch import Tensor

from serrate.kernels.cpu.formats import load, store
from serrate.kernels.cpu.launcher import Kernel, job, job_type, run
from serrate.kernels.cpu.vectors import zeros
from serrate.kernels.intrinsics import record
from serrate.kernels.memory import addresses, new_floats

SAMPLES = 128  # in a part
JOB = job_type("fields gains scaled terms for_fields samples count")


def factor_sums(fields: Tensor, gains: Tensor) -> tuple[Tensor, Tensor]:
    scaled, terms = new_floats(*fields.shape), new_floats(fields.shape[0], 2 * fields.shape[2])
    _run(_kernels(fields.shape[2])[0], fields, gains, scaled, terms, fields)
    return scaled, terms


def factor_sums_gradient(fields: Tensor, gains: Tensor, scaled: Tensor, terms: Tensor) -> Tensor:
    """Here `scaled` and `terms` are the gradients of those two."""
    result = new_floats(*fields.shape)
    _run(_kernels(fields.shape[2])[1], fields, gains, scaled, terms, result)
    return result


def _run(kernel: Kernel, *tensors: Tensor) -> None:
    samples, count, _ = tensors[0].shape
    run([job(kernel, math.ceil(samples / SAMPLES), *addresses(*tensors), samples, count)])


@cache
def _kernels(width: int) -> tuple[Kernel, Kernel]:
    def forward(address: int, part: int, _: int) -> int:
        job, row = record(address, JOB), 4 * width
        for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
            start, terms = sample * job.count * row, job.terms + 2 * sample * row
            sums, squares = zeros(width), zeros(width)
            for at in range(0, job.count * row, row):
                field = load(job.fields + start + at, width)
                store(job.scaled + start + at, field * load(job.gains + at, width))
                sums, squares = sums + field, squares + field * field
            store(terms, sums)
            store(terms + row, (sums * sums - squares) * 0.5)
        return 0

    def backward(address: int, part: int, _: int) -> int:
        job, row = record(address, JOB), 4 * width
        for sample in range(part * SAMPLES, min((part + 1) * SAMPLES, job.samples)):
            start, terms = sample * job.count * row, job.terms + 2 * sample * row
            sums, for_sums, for_pairs = zeros(width), load(terms, width), load(terms + row, width)
            for at in range(0, job.count * row, row):
                sums = sums + load(job.fields + start + at, width)
            for at in range(0, job.count * row, row):
                others = sums - load(job.fields + start + at, width)
                direct = load(job.scaled + start + at, width) * load(job.gains + at, width)
                store(job.for_fields + start + at, direct + for_sums + for_pairs * others)
        return 0

    return forward, backward
