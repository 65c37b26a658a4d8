"""Which raw id each row of a dynamic table holds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding.configs import DynamicIds, TableConfig
from serrate.embedding.row_map import RowMap
from serrate.kernels.cpu.maps.index import Index, zeroed
from serrate.kernels.untraced import untraced
from serrate.torch_private import SelfConverting, version_of

LEAST_CANDIDATES = 1 << 16
_BUFFERS = "entries", "clock", "seed"
_ADMISSION_BUFFERS = *_BUFFERS, "waiting", "sightings"


class IdMap(SelfConverting, RowMap):
    """The map's whole state is its int64 buffers, which stay on the host wherever the table goes.

    `entries[row]` is the row's id and its use: 0 if the row is free, and least for the next to
    leave. `clock` counts the ids seen in training, and `seed` gives reused rows their values. Ids
    not yet admitted have entries in `waiting`, and counts in `sightings`.
    """

    evictions = 0  # how many lookups have passed rows to new ids

    entries: Tensor
    clock: Tensor
    seed: Tensor
    waiting: Tensor
    sightings: Tensor
    draws: tuple[int, float, float]  # of reused rows: seed, low and span, as of the last `index`

    def __init__(self, config: TableConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config  # of the whole table, even where a shard holds this map
        self.settings = settings = config.dynamic or DynamicIds()
        self.register_buffer("entries", zeroed((config.num_embeddings, 2), torch.int64))
        self.register_buffer("clock", torch.tensor(0, device="cpu"))
        self.register_buffer("seed", torch.tensor(seed, device="cpu"))
        if settings.admit_after > 1:
            room = settings.candidates or max(config.num_embeddings, LEAST_CANDIDATES)
            self.register_buffer("waiting", zeroed((room, 2), torch.int64))
            self.register_buffer("sightings", zeroed((room,), torch.int64))
        self._index: tuple[object, Index] | None = None

    find = untraced(RowMap.find)

    def ids_and_rows(self) -> tuple[Tensor, Tensor]:
        """The ids that have rows, and those rows in rising order."""
        rows = self.entries[:, 1].nonzero()[:, 0]
        return self.entries[rows, 0], rows

    def frozen(self) -> nn.Module:
        """`find` as it stands now, in operators that any export can hold."""
        return SortedIds(*self.ids_and_rows())

    def clear(self) -> None:
        for name, buffer in self.named_buffers():
            if name != "seed" and buffer.any():  # Zeros never written take no memory.
                buffer.zero_()

    def index(self) -> Index:
        """What the kernels search, built anew if anything but them has written the buffers."""
        if self._index is None or self._index[0] != self._stamp():
            for name, buffer in list(self.named_buffers()):
                setattr(self, name, _for_kernels(buffer))
            index = Index(self.entries, self.clock, self.settings.eviction == "lfu")
            if self.settings.admit_after > 1:
                waiting = Index(self.waiting, self.clock)
                index.admit_after(self.settings.admit_after, waiting, self.sightings)
            self._index = self._stamp(), index
            low, high = self.config.get_weight_init_min(), self.config.get_weight_init_max()
            self.draws = int(self.seed), low, high - low
        return self._index[1]

    def extra_repr(self) -> str:
        return f"{self.settings.eviction}, admit_after={self.settings.admit_after}"

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_index": None}

    def convert(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        return True

    def _stamp(self) -> object:
        names = _BUFFERS if self.settings.admit_after == 1 else _ADMISSION_BUFFERS
        buffers: Any = map(self.__getattr__, names)  # many times as quick as `buffers()`
        try:
            return [(buffer.data_ptr(), version_of(buffer)) for buffer in buffers]
        except RuntimeError:  # A buffer that was made in inference mode has been assigned.
            return None


@torch.inference_mode(False)
def _for_kernels(buffer: Tensor) -> Tensor:
    """As host int64 with a version, which shows later writes. Its memory is kept where it fits."""
    buffer = buffer.to("cpu", torch.int64).contiguous()
    return torch.from_numpy(buffer.numpy()) if buffer.is_inference() else buffer


class SortedIds(nn.Module):
    """Gives each id's row, or -1, by a binary search with a fixed number of steps."""

    ids: Tensor
    rows: Tensor

    def __init__(self, ids: Tensor, rows: Tensor) -> None:
        super().__init__()
        if not len(ids):
            ids, rows = ids.new_zeros(1), rows.new_full((1,), -1)
        ids, order = ids.sort()
        self.count = len(ids)
        self.register_buffer("ids", ids)
        self.register_buffer("rows", rows[order])

    def forward(self, ids: Tensor) -> Tensor:
        low, left = torch.zeros_like(ids), self.count
        while left > 1:
            middle, left = low + left // 2, left - left // 2
            low = middle.where(self.ids.index_select(0, middle) <= ids, low)
        return self.rows.index_select(0, low).where(self.ids.index_select(0, low) == ids, -1)
