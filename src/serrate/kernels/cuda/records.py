"""Small tables of int64 that tell one launch about many tensors: their addresses and sizes."""

from collections.abc import Iterable
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import transfers


def upload(records: Iterable[tuple[int, ...]], device: torch.device) -> Tensor:
    """Put records on the device, without waiting for it. Most repeat at every step."""
    if device.type != "cuda":
        return _upload(tuple(records), device, None)
    if torch.cuda.is_current_stream_capturing():
        raise SerrateError(
            "a CUDA graph cannot hold a table's lookup or step, which gather addresses at each"
            " call. Capture the dense layers alone."
        )
    return _upload(tuple(records), device, torch.cuda.current_stream(device).cuda_stream)


# A copy serves only the stream that made it: no other is ordered after its arrival, or before the
# reuse of its memory.
@lru_cache(maxsize=256)
def _upload(records: tuple[tuple[int, ...], ...], device: torch.device, _: int | None) -> Tensor:
    return transfers.upload(records, device)


@triton.jit
def unpack(records: tl.tensor, index: tl.tensor, FIELDS: tl.constexpr) -> tl.tuple:
    """The fields of record `index`, each of that shape. Unused ones are never loaded."""
    fields = (tl.load(records + index * FIELDS),)
    for field in tl.static_range(1, FIELDS):
        value = tl.load(records + index * FIELDS + field)
        fields = fields + (value,)  # type: ignore[assignment]  # noqa: RUF005
    return fields


@triton.jit
def find(records: tl.tensor, count: tl.tensor, value: tl.tensor, FIELDS: tl.constexpr) -> tl.tensor:
    """The last of `count` records whose first field is at most `value`, or else record 0.

    The result is a valid index even if the records are not in order.
    """
    low = value * 0
    while count > 1:
        half = count // 2
        low = tl.where(tl.load(records + (low + half) * FIELDS) <= value, low + half, low)
        count -= half
    return low


@triton.jit
def tile(SIZE: tl.constexpr) -> tl.tensor:
    """The numbers of this program's `SIZE` items, as a column. Offsets from them need 64 bits."""
    return tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)[:, None]
