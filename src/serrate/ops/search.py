"""Each query's best items by dot product, found exactly and in blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels.reference.top_k import Search, merge, search_block
from serrate.ops.calling import kernels, opaque, widened
from serrate.ops.layout import unpack
from serrate.ops.softmax import check_each, check_vectors
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import row_of_each


class TopK(NamedTuple):
    """`[B, k]` each, best first; of equal scores, the lower id. Short lists end in -inf and -1."""

    scores: Tensor
    ids: Tensor


def top_k(
    queries: Tensor,
    items: Tensor,
    k: int,
    *,
    exclude: JaggedTensor | Tensor | None = None,
    allowed: Tensor | None = None,
    first_id: int = 0,
) -> TopK:
    """The best `k` of `items` [M, D] for each of `queries` [B, D]. It has no gradient.

    The items' ids count from `first_id`. `exclude` is jagged, with the ids that each query must not
    get, and `allowed` is a mask [M] of the items that any may get.
    """
    check_search(queries, items, k, exclude, allowed)
    if allowed is None:
        allowed = torch.ones(items.shape[0], dtype=torch.bool, device=items.device)
    excluded = rows = allowed.new_zeros(0, dtype=torch.int64)
    if exclude is not None:
        (excluded,), offsets = unpack(exclude)
        excluded, rows = excluded.long() - first_id, row_of_each(offsets, excluded.shape[0])
    queries, items = (widened(each.detach(), queries) for each in (queries, items))
    if torch.compiler.is_exporting():
        scores, ids = search_block(Search(queries, items, allowed, excluded, rows, k), 0, None)
    else:
        scores, ids = _top_k(queries, [items, allowed, excluded, rows], k)
    return TopK(scores, ids.where(ids < 0, ids + first_id) if first_id else ids)


def merge_top_k(parts: Sequence[TopK], k: int) -> TopK:
    """The result for all items, from those for parts of them, in any order."""
    scores, ids = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    return TopK(*merge(scores, ids, k))


def check_search(
    queries: Tensor,
    items: Tensor,
    k: int,
    exclude: JaggedTensor | Tensor | None,
    allowed: Tensor | None,
) -> None:
    check_vectors(queries, items)
    check_each("item", items, allowed=allowed)
    if k < 1:
        raise SerrateError(f"k is {k}. Ask for 1 item or more.")
    if allowed is not None and allowed.dtype != torch.bool:
        raise SerrateError(f"allowed is {allowed.dtype}. Give a mask, with a bool for each item.")
    if exclude is not None:
        (excluded,), offsets = unpack(exclude)
        check_each("query", queries, exclude=offsets[1:])
        if excluded.dim() != 1 or (excluded.is_floating_point() and excluded.numel()):
            raise SerrateError("exclude must hold integers: the ids of items.")


def _empty_lists(queries: Tensor, _: object, k: int) -> tuple[Tensor, Tensor]:
    shape = queries.shape[0], k
    return queries.new_empty(shape), queries.new_empty(shape, dtype=torch.int64)


@opaque(_empty_lists)
def _top_k(queries: Tensor, rest: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    scores, ids = kernels("top_k", queries).search(Search._make([queries, *rest, k]))
    if (broken := scores[:, 0].isnan()).any():
        raise SerrateError(
            f"query {int(broken.nonzero()[0])} has a score that is NaN, so its items have no order."
            " Check that the queries and the items are finite."
        )
    return scores, ids
