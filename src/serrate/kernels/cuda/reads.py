"""List every read of a row that a backward pass owes a gradient to.

The host does not know how many ids each feature has, so the list has a place for every id of a
request. A feature that several tables read, or that had several backward passes, needs several
places: its slots go in different layers, each as long as the request's ids and one more.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.records import find, tile, unpack, upload
from serrate.kernels.cuda.rows import vector_for
from serrate.kernels.memory import FLOAT32, addresses
from serrate.kernels.request import Piece, Request, without_overlap

_TILE = 256
_FIELDS = tl.constexpr(7)


class Source(NamedTuple):
    """One slot's bags, and where their gradients are."""

    first: int
    bags: int
    mean: int
    key: int  # of its table's row 0
    rows: int
    gradient: int  # the address of its first bag's
    stride: int


class Reads(NamedTuple):
    """A read's key is `table << shift | row`. A place with no read has row 0 of one more table.

    The last place never has a read.
    """

    keys: Tensor
    gradients: Tensor  # the address of the bag's gradient
    factors: Tensor  # the id's weight, over the bag's length for a mean
    shift: int
    vectors: list[int]  # for each table, the `VECTOR` that its gradients allow


def list_reads(
    sizes: Sequence[int], owed: Sequence[Sequence[Piece]], device: torch.device
) -> Reads:
    """`sizes` has each table's rows, and `owed` its pieces."""
    shift = (max(sizes) - 1).bit_length()
    requests: dict[tuple[int, ...], tuple[Request, list[Source]]] = {}
    vectors = []
    for number, (size, pieces) in enumerate(zip(sizes, owed, strict=True)):
        own = []
        for request, gradient, table in pieces:
            _, sources = requests.setdefault(tuple(map(id, request[1:])), (request, []))
            for index in request.layout.slots_of[table]:
                _, first, bags, mean, start, stride = request.layout.slots[index]
                if bags:
                    at = addresses(gradient, of=FLOAT32, on=device)[0] + 4 * start
                    own.append(Source(first, bags, int(mean), number << shift, size, at, stride))
                    sources.append(own[-1])
        vectors.append(vector_for([s.gradient for s in own], [s.stride for s in own]))

    layers = [(r, each) for r, sources in requests.values() for each in without_overlap(sources)]
    counts = [request.ids.shape[0] + 1 for request, _ in layers]
    unread = len(sizes) << shift
    # Narrow keys halve the passes of the sort.
    dtypes = torch.int32 if unread < 2**31 else torch.int64, torch.int64, torch.float32
    keys, gradients, factors = (torch.empty(sum(counts), dtype=d, device=device) for d in dtypes)
    filled = 0
    for ((_, ids, offsets, weights), sources), count in zip(layers, counts, strict=True):
        bags = 0 if offsets is None else offsets.shape[0] - 1
        _list[(-(-count // _TILE),)](
            upload(sources, device), len(sources), ids, count - 1, offsets, bags, weights,
            keys, gradients, factors, filled, unread, _TILE,
        )  # fmt: skip
        filled += count
    return Reads(keys, gradients, factors, shift, vectors)


@triton.jit(do_not_specialize=["source_count", "id_count", "bag_count", "filled", "unread"])
def _list(
    sources: tl.tensor,
    source_count: tl.tensor,
    ids: tl.tensor,
    id_count: tl.tensor,
    offsets: tl.tensor,
    bag_count: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    gradients: tl.tensor,
    factors: tl.tensor,
    filled: tl.tensor,
    unread: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Each id looks for its bag, so a place has one writer whatever the offsets hold."""
    place = tile(TILE)
    bag = place if offsets is None else find(offsets, bag_count, place, 1)
    source = unpack(sources, find(sources, source_count, bag, _FIELDS), _FIELDS)
    first, bags, mean, key, rows, gradient, stride = source
    row = tl.load(ids + place, place < id_count, -1)
    read = (bag >= first) & (bag < first + bags) & (row >= 0) & (row < rows)
    factor = tl.full((TILE, 1), 1.0, tl.float32)
    if offsets is not None:
        length = tl.load(offsets + bag + 1) - tl.load(offsets + bag)
        factor = tl.div_rn(factor, tl.where(mean != 0, tl.maximum(length, 1), 1).to(tl.float32))
    if weights is not None:
        factor *= tl.load(weights + place, read, 0.0)
    tl.store(keys + filled + place, tl.where(read, key + row, unread), place <= id_count)
    tl.store(gradients + filled + place, gradient + (bag - first) * stride * 4, place <= id_count)
    tl.store(factors + filled + place, factor, place <= id_count)


@triton.jit
def split_key(key: tl.tensor, shift: tl.tensor) -> tl.tuple:
    """The table and the row."""
    table = key.to(tl.int64) >> shift
    return table, key - (table << shift)
