"""Each query's best items, a block of items at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SCORES = 1 << 22  # in a block


class Search(NamedTuple):
    """Query `excluded_for[n]` must not get item `excluded[n]`, which may be any number."""

    queries: Tensor  # [B, D]
    items: Tensor  # [M, D]
    allowed: Tensor  # [M], bool
    excluded: Tensor
    excluded_for: Tensor
    k: int


def search(call: Search) -> tuple[Tensor, Tensor]:
    """The scores and the items' numbers [B, k], as `best` orders them."""
    step = max(_SCORES // max(len(call.queries), 1), call.k)
    found = search_block(call, 0, step)
    for first in range(step, len(call.items), step):
        both = zip(found, search_block(call, first, first + step), strict=True)
        scores, ids = (torch.cat(pair, 1) for pair in both)
        found = best(scores, ids, call.k)
    return found


def search_block(call: Search, first: int, end: int | None) -> tuple[Tensor, Tensor]:
    scores = (call.queries @ call.items[first:end].T).where(call.allowed[first:end], -torch.inf)
    count, places = scores.shape[1], call.excluded - first
    places = places.where((places >= 0) & (places < count), count)  # a spare column takes the rest
    scores = F.pad(scores, (0, 1)).index_put(
        (call.excluded_for, places), scores.new_tensor(-torch.inf)
    )
    ids = torch.arange(count, device=scores.device) + first
    return best(scores[:, :count], ids.expand(scores.shape[0], -1), call.k)


def merge(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`best`, for candidates in any order."""
    ids, order = ids.sort(stable=True)
    return best(scores.gather(1, order), ids, k)


def best(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The highest first, with NaN above all and ties in the order given; then -inf and id -1."""
    scores, order = F.pad(scores, (0, k), value=-torch.inf).sort(stable=True, descending=True)
    scores, ids = scores[:, :k].contiguous(), F.pad(ids, (0, k)).gather(1, order[:, :k])
    return scores, ids.masked_fill(scores == -torch.inf, -1)
