"""The log-sum-exp of queries' products with items, a block of each at a time."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

_QUERIES, _ITEMS = 1024, 2048  # in a block


class Softmax(NamedTuple):
    """A score is `query . item + bias`, or -inf where the item's id is the query's.

    A row `(item, start, end)` of `spans` also makes that item's score -inf for those queries.
    """

    queries: Tensor  # [N, D]
    items: Tensor  # [M, D]
    bias: Tensor  # [M]
    query_ids: Tensor  # [N], int64
    item_ids: Tensor  # [M], int64
    spans: Tensor  # [S, 3], int64


def forward(call: Softmax) -> tuple[Tensor, Tensor]:
    """Each query's log-sum-exp [N], and its gradient [N, D]: the items' mean under the softmax."""
    totals = call.queries.new_full(call.queries.shape[:1], -torch.inf)
    means = call.queries.new_zeros(call.queries.shape)
    for own, _, found in _blocks(call):
        totals[own] = torch.logaddexp(totals[own], found.logsumexp(1))
    for own, seen, found in _blocks(call):
        means[own] += _shares(found, totals[own]) @ call.items[seen]
    return totals, means


def backward(call: Softmax, totals: Tensor, gradient: Tensor) -> Tensor:
    """The items' gradient."""
    result = call.items.new_zeros(call.items.shape)
    for own, seen, found in _blocks(call):
        result[seen] += _shares(found, totals[own]).T @ (call.queries[own] * gradient[own, None])
    return result


def scores(call: Softmax) -> Tensor:
    found = call.queries @ call.items.T + call.bias
    barred = call.query_ids[:, None] == call.item_ids
    if call.spans.shape[0]:
        (queries, items), (item, start, end) = found.shape, call.spans.unbind(1)
        steps = ((item >= 0) & (item < items) & (start < end)).int()
        edges, item = steps.new_zeros(queries + 1, items + 1), item.clamp(0, items)
        edges.index_put_((start.clamp(0, queries), item), steps, accumulate=True)
        edges.index_put_((end.clamp(0, queries), item), -steps, accumulate=True)
        barred = barred | (edges.cumsum(0)[:-1, :-1] > 0)
    return found.masked_fill(barred, -torch.inf)


def _shares(found: Tensor, totals: Tensor) -> Tensor:
    return (found - totals.masked_fill(totals == -torch.inf, 0)[:, None]).exp()


def _blocks(call: Softmax) -> Iterator[tuple[slice, slice, Tensor]]:
    queries, items, bias, query_ids, item_ids, spans = call
    for top, first in product(range(0, len(queries), _QUERIES), range(0, len(items), _ITEMS)):
        own, seen = slice(top, top + _QUERIES), slice(first, first + _ITEMS)
        moved = torch.cat([spans[:, :1] - first, spans[:, 1:] - top], 1)
        ids = query_ids[own], item_ids[seen]
        yield own, seen, scores(Softmax(queries[own], items[seen], bias[seen], *ids, moved))
