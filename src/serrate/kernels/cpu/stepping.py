"""What is done with each row's summed gradient: an optimizer's step, or handing it back."""

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels import reference, rules
from serrate.kernels.cpu.formats import FORMS, float_bytes, load, load_as, store, store_as
from serrate.kernels.cpu.grouping import JOB, RUNS, Grouping
from serrate.kernels.cpu.launcher import address, compile_kernel, job_type, launch
from serrate.kernels.cpu.vectors import WIDEST, mean_square, zeros
from serrate.kernels.intrinsics import pointer, prefetch, prefetch_distance, record
from serrate.kernels.memory import FLOAT32, Unaddressable, addresses
from serrate.kernels.request import Target, addresses_of
from serrate.kernels.rules import RULES, Dense, Settings

for _function in {rule.change for rule in RULES.values()} | {rules.adam_direction, rules.trusted}:
    register_jitable(forceinline=True, error_model="numpy")(_function)

DENSE_JOB = job_type("size w g m v settings")
DENSE_PART = 1 << 14  # elements
# Adding and subtracting this turns anything below 1e-25 into zero. A dead unit's weights and
# momentum would otherwise decay into subnormal numbers, on which many processors are very slow.
FLUSH = 2.0**-60


def update(targets: Sequence[Target], rule: str, settings: Settings) -> None:
    grouping, numbers, stored = Grouping(targets), array("d", settings), addresses_of(targets)
    if max(grouping.widths, default=0) > WIDEST:
        return reference.update(targets, rule, settings)
    kernels = [
        _step_kernel(rule, width, target.weight.dtype)
        for target, width in zip(targets, grouping.widths, strict=True)
    ]
    seeds, shared = [target.seed for target in targets], [numbers.buffer_info()[0]] * len(targets)
    return grouping.run([kernels, *stored, seeds, shared], split=True)


def touched_rows(targets: Sequence[Target]) -> list[Tensor]:
    return [rows for rows, _ in _collect(targets, [0] * len(targets))]


def sum_rows(targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    widths = [target.weight.shape[1] for target in targets]
    if max(widths, default=0) > WIDEST:
        return reference.sum_rows(targets)
    return _collect(targets, widths)


def update_dense(parameters: Sequence[Dense], rule: str, settings: Settings) -> None:
    if RULES[rule].norms:
        reference.update_dense(parameters, rule, settings)
        return
    numbers = np.array(settings, np.float64)
    jobs, others, size = [], [], 0
    for parameter in parameters:
        try:
            places = addresses(*parameter, of=FLOAT32)
        except Unaddressable:
            others.append(parameter)
        else:
            count = parameter.weight.numel()
            header = _dense_kernel(rule), -(-count // DENSE_PART)
            jobs.append((*header, count, *places, address(numbers)))
            size += count
    launch(np.array(jobs, DENSE_JOB), size)
    for parameter in others:
        reference.update_dense([parameter], rule, settings)


def _collect(targets: Sequence[Target], widths: list[int]) -> list[tuple[Tensor, Tensor]]:
    grouping, found = Grouping(targets), np.zeros(len(targets), np.int64)
    most = np.minimum(grouping.jobs["id_count"], grouping.jobs["rows"]).tolist()
    rows = [torch.empty(count, dtype=torch.int64, device="cpu") for count in most]
    sums = [
        r.new_empty((len(r), w), dtype=torch.float32) for r, w in zip(rows, widths, strict=True)
    ]
    kernels, counts = list(map(_collect_kernel, widths)), address(found) + 8 * np.arange(len(found))
    grouping.run([kernels, addresses(*rows), addresses(*sums), counts.tolist()], split=False)
    return [(r[:n], s[:n]) for r, s, n in zip(rows, sums, found.tolist(), strict=True)]


@register_jitable(inline="always")
def _read_settings(address: int) -> Settings:
    s = pointer(address, np.float64)
    return Settings(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9])


@cache
def _collect_kernel(width: int) -> int:
    columns, summing = max(width, 1), width > 0

    def collect(address: int, count: int, scratch: int) -> int:
        arguments, runs = record(address, JOB).arguments, record(scratch, RUNS)
        rows, ends = pointer(runs.rows, np.int64), pointer(runs.ends, np.int64)
        keys, gradients = pointer(runs.keys, np.int64), pointer(runs.gradients, np.int64)
        factors, mask, place = pointer(runs.factors, np.float32), runs.mask, 0
        listed, sums = pointer(arguments[0], np.int64), arguments[1]
        pointer(arguments[2], np.int64)[0] = count
        for run in range(count):
            listed[run] = rows[run]
            if summing:
                total, end = zeros(columns), ends[run]
                while place < end:
                    term = keys[place] & mask
                    total = total + load(gradients[term], columns) * factors[term]
                    place += 1
                store(sums + run * width * 4, total)
        return 0

    return compile_kernel(collect, width)


@cache
def _step_kernel(rule: str, width: int, dtype: torch.dtype) -> int:
    (change, has_first, second, *_), form = RULES[rule], FORMS[dtype]
    size, has_second = width * float_bytes(form), second is not None
    second_width = width if second == "element" else 1
    first_size, second_size = width * 4, second_width * 4
    ahead = prefetch_distance(size + has_first * first_size + has_second * second_size)

    def step(address: int, count: int, scratch: int) -> int:
        arguments, runs = record(address, JOB).arguments, record(scratch, RUNS)
        table, firsts, seconds = arguments[0], arguments[1], arguments[2]
        row_ids, seed, settings = arguments[3], arguments[4], _read_settings(arguments[5])
        rows, ends = pointer(runs.rows, np.int64), pointer(runs.ends, np.int64)
        keys, gradients = pointer(runs.keys, np.int64), pointer(runs.gradients, np.int64)
        factors, mask, place = pointer(runs.factors, np.float32), runs.mask, 0
        last = ends[count - 1] - 1 if count else 0
        for run in range(-ahead if count else 0, count):
            coming = rows[min(run + ahead, count - 1)]
            prefetch(table + coming * size, size)
            if has_first:
                prefetch(firsts + coming * first_size, first_size)
            if has_second:
                prefetch(seconds + coming * second_size, second_size)
            if run < 0:
                continue
            row, end, g = rows[run], ends[run], zeros(width)
            while place < end:
                prefetch(gradients[keys[min(place + 32, last)] & mask], first_size)
                term = keys[place] & mask
                g = g + load(gradients[term], width) * factors[term]
                place += 1
            w = load_as(table + row * size, width, form)
            m = load(firsts + row * first_size, width) if has_first else w
            v_at = seconds + row * second_size
            v = load(v_at, second_width) if has_second else zeros(second_width)
            down, m, v = change(w, g, m, v, settings, mean_square)
            w = w * settings.shrink - down
            if settings.max_norm:
                excess = (mean_square(w) * width).sqrt() / settings.max_norm
                w = w / excess.where(excess > 1, 1.0)
            name = pointer(row_ids, np.int64)[row] if row_ids else row
            store_as(table + row * size, w, form, seed + name * 0x2545F4914F6CDD1D)
            if has_first:
                store(firsts + row * first_size, m)
            if has_second:
                store(v_at, v)
        return 0

    return compile_kernel(step, rule, width, form)


@cache
def _dense_kernel(rule: str) -> int:
    change, has_first, second, *_ = RULES[rule]
    has_second = second is not None

    def step_dense(address: int, part: int, scratch: int) -> int:
        job = record(address, DENSE_JOB)
        settings, ws, gs, ms, vs = _read_settings(job.settings), job.w, job.g, job.m, job.v
        start, end = part * DENSE_PART * 4, min((part + 1) * DENSE_PART, job.size) * 4

        def step(at: int, width: int) -> None:
            w = load(ws + at, width)
            m = load(ms + at, width) if has_first else w
            v = load(vs + at, width) if has_second else w
            down, m, v = change(w, load(gs + at, width), m, v, settings, mean_square)
            store(ws + at, w * settings.shrink - down + FLUSH - FLUSH)
            if has_first:
                store(ms + at, m + FLUSH - FLUSH)
            if has_second:
                store(vs + at, v)

        for at in range(start, end & -64, 64):
            step(at, 16)
        for at in range(end & -64, end, 4):
            step(at, 1)
        return 0

    return compile_kernel(step_dense, rule)
