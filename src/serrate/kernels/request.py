"""What a kernel is asked to do. Every back end takes these records."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from serrate.kernels.memory import FLOAT32, FLOATS, INT64, addresses

Reader = TypeVar("Reader", bound=Any)  # has the `first` and `bags` of a slot


class Slot(NamedTuple):
    """One feature's bags, read from one table.

    Bag `b` holds `ids[offsets[first + b] : offsets[first + b + 1]]`, and its pooled row starts at
    element `start + b * stride` of the flattened output. A mean divides by the bag's length.
    """

    table: int
    first: int
    bags: int
    mean: bool
    start: int
    stride: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Where one launch reads and writes. Its slots fill the output, without overlap.

    Layouts are reused from batch to batch and hash by identity, so a back end may cache on them.
    """

    slots: tuple[Slot, ...]
    shape: tuple[int, ...]  # of the output
    widths: tuple[int, ...]  # one a table
    bits: tuple[int, ...]  # one a table: 8, 4 or 2 if its rows are quantized, else 0
    table_names: tuple[str, ...]  # names serve error messages only
    feature_names: tuple[str, ...]  # one a slot

    @cached_property
    def slots_of(self) -> tuple[tuple[int, ...], ...]:
        """For each table, the indices of the slots that read it."""
        found: list[list[int]] = [[] for _ in self.widths]
        for index, slot in enumerate(self.slots):
            found[slot.table].append(index)
        return tuple(map(tuple, found))

    @cached_property
    def forms(self) -> tuple[tuple[str, int, int], ...]:
        """For each table, its name, its bits, and the columns of its weight."""
        tables = zip(self.table_names, self.bits, self.widths, strict=True)
        return tuple((name, b, row_bytes(width, b) if b else width) for name, b, width in tables)

    @cached_property
    def widest(self) -> int:
        return max(self.widths, default=0)

    @cached_property
    def bag_count(self) -> int:
        """How many bags a request must hold at the least."""
        return max((slot.first + slot.bags for slot in self.slots), default=0)


class Request(NamedTuple):
    """One batch of ids. The tensors are one-dimensional, contiguous and on the tables' device.

    Their sizes are known to fit the layout. Their contents are not trusted.
    """

    layout: Layout
    ids: Tensor  # int64
    offsets: Tensor | None  # int64; without them, id `p` alone is bag `p`
    weights: Tensor | None  # float32, one an id

    def addresses(self, on: torch.device | None = None) -> list[int]:
        """Those of the ids, the offsets and the weights."""
        integers = addresses(self.ids, self.offsets, of=INT64, on=on)
        return integers + addresses(self.weights, of=FLOAT32, on=on)

    def on_host(self) -> "Request":
        """The ids and offsets alone."""
        offsets = None if self.offsets is None else self.offsets.cpu()
        return Request(self.layout, self.ids.cpu(), offsets, None)

    def spans_of(self, table: int) -> list[Tensor]:
        """Views of the ids that one table reads."""
        slots = [self.layout.slots[slot] for slot in self.layout.slots_of[table]]
        return [self.ids[id_range(self.offsets, slot.first, slot.bags)] for slot in slots]


class Piece(NamedTuple):
    """What one backward pass owes one table: the slots `request.layout.slots_of[table]`."""

    request: Request
    gradient: Tensor  # of the whole output: float32, contiguous
    table: int

    @staticmethod
    def from_rows(rows: Tensor, values: Tensor) -> "Piece":
        """Owe `values[i]` to row `rows[i]`."""
        count, width = values.shape
        slot = Slot(0, 0, count, False, 0, width)
        layout = Layout((slot,), (count, width), (width,), (0,), ("",), ("",))
        request = Request(layout, rows.long().contiguous(), None, None)
        return Piece(request, values.float().contiguous(), 0)


class Debts(NamedTuple):
    """What some lookups owe some tables. Only the lookups change from one step to the next."""

    pieces: NDArray[np.int64]  # a row for each: its target, its lookup, and its table in that
    lookups: list[tuple[Request, Tensor]]  # each with its output's gradient

    @staticmethod
    def of(targets: Sequence[Sequence[Piece]]) -> "Debts":
        """Lookups are numbered as they are first met."""
        pieces: list[int] = []
        numbers: dict[tuple[int, int], int] = {}
        lookups: list[Any] = []
        last: tuple[object, object, int] = None, None, 0
        for target, own in enumerate(targets):
            for request, gradient, table in own:
                if request is not last[0] or gradient is not last[1]:
                    number = numbers.setdefault((id(request), id(gradient)), len(numbers))
                    last = request, gradient, number
                    if number == len(lookups):
                        lookups.append((request, gradient))
                pieces += target, last[2], table
        return Debts(np.array(pieces, np.int64).reshape(-1, 3), lookups)


class Average(NamedTuple):
    """A float32 table's moving average on a CPU, which a row catches up with before it changes:
    `value = weight + exp(now - clock) * (value - weight)`."""

    values: Tensor  # float32 [rows, width]
    clocks: Tensor  # float64 [rows]
    now: Tensor  # float64, a scalar


class Target(NamedTuple):
    """A table and its gradient. Ids outside the table are passed over."""

    weight: Tensor  # [rows, width], contiguous: float32, float16 or bfloat16
    pieces: Sequence[Piece]
    first: Tensor | None = None  # float32 [rows, width], if the rule has a first moment
    second: Tensor | None = None  # float32 [rows, width] or [rows], if it has a second
    seed: int = 0  # for stochastic rounding: below 2**63, and new at each step
    row_ids: Tensor | None = None  # int64 [rows]: seeds a row's rounding in place of its position
    average: Average | None = None


class Layer(NamedTuple):
    """`F.linear`; with `relu`, followed by ReLU and then `dropout`."""

    weight: Tensor
    bias: Tensor | None
    relu: bool = False
    dropout: float = 0.0


# Turns a column shard's per-row sums, [rows, 1], into the whole rows'.
RowSum = Callable[[Tensor], Tensor]


def addresses_of(targets: Sequence[Target], on: torch.device | None = None) -> list[list[int]]:
    """Those of all the weights, the first moments, the second moments and the row ids."""
    weights, _, firsts, seconds, _, row_ids, _ = zip(*targets, strict=True) if targets else [()] * 7
    columns = (weights, FLOATS), (firsts, FLOAT32), (seconds, FLOAT32), (row_ids, INT64)
    return [addresses(*column, of=dtypes, on=on) for column, dtypes in columns]


def without_overlap(readers: Iterable[Reader]) -> list[list[Reader]]:
    """Deal slots, or the like, into lists within which their bags are in order and disjoint."""
    rounds: list[list[Any]] = []
    for reader in sorted(readers, key=attrgetter("first")):
        free = next((r for r in rounds if r[-1].first + r[-1].bags <= reader.first), None)
        if free is None:
            rounds.append(free := [])
        free.append(reader)
    return rounds


def id_range(offsets: Tensor | None, first: int, bags: int) -> slice:
    if offsets is None:
        return slice(first, first + bags)
    return slice(int(offsets[first]), int(offsets[first + bags]))


def scale_dtype(bits: int) -> torch.dtype:
    """The type of a quantized row's scale and bias."""
    return torch.float32 if bits == 8 else torch.float16


def code_bytes(width: int, bits: int) -> int:
    return (width * bits + 7) // 8


def row_bytes(width: int, bits: int) -> int:
    """The size of a quantized row: its codes, then its scale, then its bias, with no padding.

    A quantized table is uint8 [rows, row_bytes]. A byte's first column is in its low bits, and a
    column's value is `code * scale + bias`.
    """
    return code_bytes(width, bits) + 2 * scale_dtype(bits).itemsize
