"""What is done with each row's summed gradient: an optimizer's step, or handing it back."""

from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from serrate.kernels import reference, rules
from serrate.kernels.cpu import averaging
from serrate.kernels.cpu.formats import FORMS, float_bytes, load, load_as, store, store_as
from serrate.kernels.cpu.grouping import Grouping, records, table_words
from serrate.kernels.cpu.launcher import address, compile_kernel, compiled, job_type, launch
from serrate.kernels.cpu.summing import OWED, TABLE
from serrate.kernels.cpu.vectors import WIDEST, mean_square, zeros
from serrate.kernels.intrinsics import call, pointer, prefetch, prefetch_distance, record
from serrate.kernels.memory import FLOAT32, Unaddressable, addresses
from serrate.kernels.request import Debts, Target, addresses_of
from serrate.kernels.rules import RULES, Dense, Settings

for _function in {rule.change for rule in RULES.values()} | {rules.adam_direction, rules.trusted}:
    register_jitable(forceinline=True, error_model="numpy")(_function)

DENSE_JOB = job_type("size w g m v settings")
DENSE_PART = 1 << 14  # elements
# Adding and subtracting this turns anything below 1e-25 into zero. A dead unit's weights and
# momentum would otherwise decay into subnormal numbers, on which many processors are very slow.
FLUSH = 2.0**-60


class Update:
    """A step of some tables, for any gradients. It holds their addresses, and not their memory."""

    def __init__(self, targets: Sequence[Target], rule: str) -> None:
        shapes = [target.weight.shape for target in targets]
        kinds = [(s[1], target.weight.dtype) for s, target in zip(shapes, targets, strict=True)]
        columns = [*addresses_of(targets), [target.seed for target in targets]]
        self._tables = table_words(shapes, [_step_kernel(rule, *kind) for kind in kinds])
        arguments = records(self._tables)["arguments"]
        arguments[:, :5] = np.array(columns, np.int64).T
        for number, target in enumerate(targets):
            if target.average:
                arguments[number, 5:] = averaging.arguments(target.weight, target.average)

    def run(self, debts: Debts, settings: Settings, later: int = 0) -> None:
        """`later` is added to every target's seed."""
        numbers = array("d", (*settings, later))
        Grouping(self._tables, debts, numbers.buffer_info()[0]).run(split=True)


def update(targets: Sequence[Target], rule: str, settings: Settings) -> None:
    if any(target.weight.shape[1] > WIDEST for target in targets):
        addresses_of(targets)
        return reference.update(targets, rule, settings)
    return Update(targets, rule).run(Debts.of([target.pieces for target in targets]), settings)


def touched_rows(targets: Sequence[Target]) -> list[Tensor]:
    return [rows for rows, _ in _collect(targets, [0] * len(targets))]


def sum_rows(targets: Sequence[Target]) -> list[tuple[Tensor, Tensor]]:
    return _collect(targets, [target.weight.shape[1] for target in targets])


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
    shapes = [(len(target.weight), width) for target, width in zip(targets, widths, strict=True)]
    debts = Debts.of([target.pieces for target in targets])
    grouping = Grouping(table_words(shapes, [compiled(_hand_back)] * len(shapes)), debts)
    tables = records(grouping.tables)
    most = np.minimum(tables["id_count"], tables["rows"]).tolist()
    rows = [torch.empty(count, dtype=torch.int64, device="cpu") for count in most]
    sums = [
        r.new_empty((len(r), w), dtype=torch.float32) for r, w in zip(rows, widths, strict=True)
    ]
    tables["sorts"], arguments = True, tables["arguments"]
    arguments[:, 0], arguments[:, 1] = addresses(*rows), addresses(*sums)
    grouping.run(split=False)
    return [(r[:n], s[:n]) for r, s, n in zip(rows, sums, arguments[:, 2].tolist(), strict=True)]


@register_jitable(inline="always")
def _read_settings(address: int) -> Settings:
    s = pointer(address, np.float64)
    return Settings(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9])


def _hand_back(address: int, count: int, scratch: int) -> int:
    table, owed = record(address, TABLE), record(scratch, OWED)
    keys, shift, width = pointer(owed.keys, np.int64), owed.shift, table.width
    gradients, factors = pointer(owed.gradients, np.int64), pointer(owed.factors, np.float32)
    rows, table.arguments[2] = pointer(table.arguments[0], np.int64), count
    for at in range(count):
        rows[at], term = keys[at] >> shift, keys[at] & (1 << shift) - 1
        total = pointer(table.arguments[1] + 4 * width * at, np.float32)
        gradient, factor = pointer(gradients[term], np.float32), factors[term]
        for column in range(width):
            total[column] = np.float32(0) + gradient[column] * factor
    return 0


@cache
def _step_kernel(rule: str, width: int, dtype: torch.dtype) -> int:
    (change, has_first, second, *_), form = RULES[rule], FORMS[dtype]
    size, has_second = width * float_bytes(form), second is not None
    second_width = width if second == "element" else 1
    first_size, second_size = width * 4, second_width * 4
    ahead = prefetch_distance(size + has_first * first_size + has_second * second_size)

    def step(address: int, count: int, scratch: int) -> int:
        job, owed = record(address, TABLE), record(scratch, OWED)
        arguments, settings = job.arguments, _read_settings(job.shared)
        table, firsts, seconds, row_ids = arguments[0], arguments[1], arguments[2], arguments[3]
        seed = arguments[4] + np.int64(pointer(job.shared, np.float64)[10])
        keys, shift, mask = pointer(owed.keys, np.int64), owed.shift, (1 << owed.shift) - 1
        gradients, factors = pointer(owed.gradients, np.int64), pointer(owed.factors, np.float32)
        if arguments[5]:
            call(arguments[5], address, count, scratch)
        lead = min(ahead, count)
        for at in range(-lead, count):
            key = keys[min(at + lead, count - 1)]
            coming = key >> shift
            prefetch(table + coming * size, size)
            if has_first:
                prefetch(firsts + coming * first_size, first_size)
            if has_second:
                prefetch(seconds + coming * second_size, second_size)
            prefetch(gradients[key & mask], first_size)
            if at < 0:
                continue
            row, term = keys[at] >> shift, keys[at] & mask
            g = zeros(width) + load(gradients[term], width) * factors[term]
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
