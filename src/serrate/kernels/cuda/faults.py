"""Bad ids and offsets, noted on the card and raised later, so that no step waits for a check.

The first fault fills a record in the card's memory and sets an alarm in the host's. While the
record is full, no row on that card is updated.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.cuda.records import tile
from serrate.kernels.faults import outside_range, outside_table

_OFFSETS = tl.constexpr(-1)  # the culprit, where it is no feature
_TILE = 1024


class Faults(NamedTuple):
    record: Tensor  # int64: whether it is full, the culprit, and two numbers
    alarm: Tensor  # pinned, so that a kernel can write it and the host read it without a wait


_faults: dict[torch.device, Faults] = {}
_culprits: dict[tuple[str, str], int] = {}


def culprit(feature: str, table: str) -> int:
    """The number by which a kernel names a feature and its table, or an argument and no table."""
    return _culprits.setdefault((feature, table), len(_culprits))


def faults_on(device: torch.device) -> Faults:
    """The device's record, for a kernel. Raises what earlier kernels are known to have noted."""
    if device not in _faults:
        with torch.inference_mode(False):
            alarm = torch.zeros(1, dtype=torch.int32, device="cpu")
            alarm = alarm.pin_memory() if device.type == "cuda" else alarm
            _faults[device] = Faults(torch.zeros(4, dtype=torch.int64, device=device), alarm)
        _wait_for(device)  # Any stream may use the record next.
    if _faults[device].alarm.item():
        raise _take_error(device)
    return _faults[device]


def raise_faults() -> None:
    """Wait for the work queued on every card that has been used, and raise its first fault."""
    for device in list(_faults):
        _wait_for(device)
        faults_on(device)


def check_offsets(offsets: Tensor, id_count: int, faults: Faults) -> None:
    count = offsets.shape[0]
    _check_offsets[(-(-count // _TILE),)](offsets, count, id_count, faults, _TILE)


def sound_offsets(offsets: Tensor, count: int) -> Tensor:
    """A copy that is safe to follow: after a fault, one row holds all the `count` values."""
    faults, offsets = faults_on(offsets.device), offsets.contiguous()
    with torch.cuda.device_of(offsets):
        check_offsets(offsets, count, faults)
    harmless = torch.arange(offsets.shape[0], device=offsets.device).clamp(max=1) * count
    return offsets.where(faults.record[0] == 0, harmless)


def within(numbers: Tensor, name: str, end: int) -> Tensor:
    """Contiguous int64 `numbers`, clamped from 0 to before `end`, with a note of any outside."""
    count, faults = numbers.shape[0], faults_on(numbers.device)
    with torch.cuda.device_of(numbers):
        _check_range[(count // _TILE + 1,)](numbers, count, end, culprit(name, ""), faults, _TILE)
    return numbers.clamp(0, end - 1)


def _take_error(device: torch.device) -> SerrateError:
    _wait_for(device)
    record, alarm = _faults[device]
    _, number, first, second = record.tolist()
    record.zero_()
    alarm.zero_()
    _wait_for(device)
    if number == _OFFSETS.value:
        error = SerrateError(
            "offsets must start at 0, never decrease and end at the number of values, but offset"
            f" {first} is {second}. Rebuild the KeyedJaggedTensor; its validate() finds this early."
        )
    else:
        feature, table = next(names for names, found in _culprits.items() if found == number)
        error = outside_range(feature, first, second)
        error = outside_table(feature, first, table, second) if table else error
    return SerrateError(f"{error} (Found on {device}, in this batch or an earlier one.)")


def _wait_for(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


@triton.jit
def note(faults: tl.tuple, culprit: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    if tl.atomic_xchg(faults.record, 1) == 0:
        tl.store(faults.record + 1, culprit)
        tl.store(faults.record + 2, first)
        tl.store(faults.record + 3, second)
        tl.store(faults.alarm, 1)


@triton.jit(do_not_specialize=["count", "id_count"])
def _check_offsets(
    offsets: tl.tensor, count: tl.tensor, id_count: tl.tensor, faults: tl.tuple, TILE: tl.constexpr
) -> None:
    place = tile(TILE)
    offset = tl.load(offsets + place, place < count, 0)
    before = tl.load(offsets + place - 1, (place > 0) & (place < count), 0)
    wrong = (offset < before) | ((place == 0) & (offset != 0))
    wrong |= (place == count - 1) & (offset != id_count)
    first = tl.min(tl.where(wrong, place, count))
    if first < count:
        note(faults, _OFFSETS, first, tl.load(offsets + first))


@triton.jit(do_not_specialize=["count", "end", "name"])
def _check_range(
    numbers: tl.tensor,
    count: tl.tensor,
    end: tl.tensor,
    name: tl.tensor,
    faults: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    place = tile(TILE)
    number = tl.load(numbers + place, place < count, 0)
    first = tl.min(tl.where((number < 0) | (number >= end), place, count))
    if first < count:
        note(faults, name, tl.load(numbers + first), end)
