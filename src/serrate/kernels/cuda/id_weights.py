"""The gradient of per-id weights: each row's product with its bag's gradient."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from serrate.kernels.cuda.reads import list_reads, split_key
from serrate.kernels.cuda.records import tile, unpack, upload
from serrate.kernels.cuda.rows import DTYPES, multiple, pointers, read_rows, tile_for, vector_for
from serrate.kernels.faults import check_request
from serrate.kernels.memory import ROW_TYPES, addresses
from serrate.kernels.request import Piece, Request


def id_weight_gradient(tables: Sequence[Tensor], request: Request, gradient: Tensor) -> Tensor:
    check_request(tables, request)  # They may have been replaced since the lookup.
    layout, count = request.layout, request.ids.shape[0]
    unweighted = request._replace(weights=None)
    kinds = [(table.dtype, bits) for table, bits in zip(tables, layout.bits, strict=True)]
    starts = addresses(*tables, of=ROW_TYPES, on=gradient.device)
    records = [*zip(starts, layout.widths, map(kinds.index, kinds), strict=True), (0, 0, -1)]
    rows, columns, warps = tile_for(min(max(layout.widths), 128))
    with torch.cuda.device_of(gradient):
        owed = [[Piece(unweighted, gradient, table)] for table in range(len(tables))]
        reads = list_reads([table.shape[0] for table in tables], owed, gradient.device)
        products = torch.zeros_like(reads.factors)
        vector = min(vector_for(starts, layout.widths), *reads.vectors)
        for dtype, bits in set(kinds) if len(products) else ():
            _multiply[(-(-len(products) // rows),)](
                upload(records, gradient.device), kinds.index((dtype, bits)), reads.keys,
                reads.gradients, reads.factors, products, len(products), reads.shift,
                rows, columns, vector, DTYPES[dtype], bits, num_warps=warps,
            )  # fmt: skip
    return products.view(len(products) // (count + 1), count + 1)[:, :count].sum(0)


@triton.jit(do_not_specialize=["kind", "count", "shift"])
def _multiply(
    tables: tl.tensor,
    kind: tl.tensor,
    keys: tl.tensor,
    gradients: tl.tensor,
    factors: tl.tensor,
    products: tl.tensor,
    count: tl.tensor,
    shift: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    place = tl.minimum(tile(ROWS), count - 1)
    number, row = split_key(tl.load(keys + place), shift)
    table, width, its_kind = unpack(tables, number, 3)
    live, gradient = its_kind == kind, tl.load(gradients + place)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    column, widest = 0, tl.max(tl.where(live, width, 0))
    while column < widest:
        first = multiple(column, COLUMNS)
        columns = first + tl.arange(0, COLUMNS)[None, :]
        mask = live & (columns < multiple(width, VECTOR))
        values = read_rows(table, row, width, live, first, COLUMNS, DTYPE, BITS, VECTOR)
        total += values * tl.load(pointers(gradient, columns, tl.float32, VECTOR), mask, 0.0)
        column += COLUMNS
    tl.store(products + place, tl.sum(total, 1, keep_dims=True) * tl.load(factors + place), live)
