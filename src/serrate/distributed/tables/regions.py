"""A rank's part of a larger tensor, and how it appears in a `state_dict`."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.torch_private import wrapper_subclass


class Region(NamedTuple):
    """A box within a tensor: its first index and its size along each dimension."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def empty(self) -> bool:
        return prod(self.size) == 0

    def __and__(self, other: "Region") -> "Region":
        start = tuple(map(max, self.start, other.start))
        ends = [min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True)]
        return Region(start, tuple(max(0, end - at) for at, end in zip(start, ends, strict=True)))

    def split_rows(self, rows: int) -> list["Region"]:
        """Blocks of `rows` rows, and a last one of those that are left."""
        if not self.size:
            return [self]
        (first, *start), (count, *size) = self
        return [
            Region((first + row, *start), (min(rows, count - row), *size))
            for row in range(0, count, rows)
        ]

    def index_in(self, outer: "Region | None" = None) -> tuple[slice, ...]:
        """Where this region lies in a tensor that holds `outer`, by default the whole."""
        origin = outer.start if outer else (0,) * len(self.start)
        return tuple(slice(a - o, a - o + n) for a, n, o in zip(*self, origin, strict=True))


def _converted(name: str) -> Any:
    """A method such as `to`, run on the shard's own values."""

    def method(self: "TensorShard", *args: Any, **kwargs: Any) -> Tensor:
        local = getattr(self.local, name)(*args, **kwargs)
        return self if local is self.local else TensorShard(local, self.region, self.shape)

    return method


class TensorShard(Tensor):
    """A tensor of the whole table's shape, of which this rank holds `local`, at `region`.

    `torch.distributed.checkpoint` saves it and loads into it. It refuses arithmetic, which
    could only see a part.
    """

    local: Tensor
    region: Region

    def __new__(cls, local: Tensor, region: Region, shape: Sequence[int]) -> Self:
        self = wrapper_subclass(cls, torch.Size(shape), local)
        self.local, self.region = local, region
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TensorShard(shape={tuple(self.shape)}, {self.region})"

    def __reduce_ex__(self, protocol: object) -> Any:
        return TensorShard, (self.local, self.region, tuple(self.shape))

    def __deepcopy__(self, memo: object) -> "TensorShard":
        return TensorShard(self.local.clone(), self.region, self.shape)

    to, cpu, cuda, type_as = map(_converted, ("to", "cpu", "cuda", "type_as"))
    double, float, half, bfloat16 = map(_converted, ("double", "float", "half", "bfloat16"))

    def full_tensor(self) -> Tensor:
        """Assemble the whole tensor on every rank, all of which must call this."""
        whole = self.local.new_empty(self.shape)
        parts = ranks.gather_tensors(self.local.contiguous().view(-1).view(torch.uint8))
        for part, (start, size) in zip(parts, ranks.gather(self.region), strict=True):
            if len(part):
                whole[Region(start, size).index_in()] = part.view(self.dtype).view(size)
        return whole

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        aten, shard = torch.ops.aten, args[0]
        if func.overloadpacket in (aten.detach, aten.clone, aten.empty_like):
            return cls(func(shard.local, *args[1:], **(kwargs or {})), shard.region, shard.shape)
        if func is aten.new_empty.default and tuple(args[1]) == shard.shape:  # for async_save
            local = func(shard.local, shard.local.shape, **(kwargs or {}))
            return cls(local, shard.region, shard.shape)
        raise SerrateError(
            f"{func} needs a whole table, and this rank holds one shard of it. Use `.local` for the"
            " shard, `.full_tensor()` on every rank for the whole, or `save_state` to save it."
        )

    # The three methods below are what torch.distributed.checkpoint asks of a sharded value.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [] if self.region.empty else [ChunkStorageMetadata(*map(torch.Size, self.region))]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.local)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: object) -> Tensor:
        return self.local


# `torch.load` goes by the name in the file, and earlier releases wrote another.
for _kind in (Region, TensorShard):
    _former = f"serrate.distributed.regions.{_kind.__name__}"
    torch.serialization.add_safe_globals([_kind, (_kind, _former)])


def as_shard(tensor: Tensor) -> TensorShard:
    """A shard as it is, and any other tensor as the one shard of itself."""
    if isinstance(tensor, TensorShard):
        return tensor
    return TensorShard(tensor.detach(), Region.whole(tensor.shape), tensor.shape)
