"""Scoring queries against a table's own rows, which ties a model's output to its input."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from serrate import ops
from serrate.embedding.lookup import look_up
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels.request import Layout, Slot
from serrate.ops.layout import integers, unpack
from serrate.ops.search import check_search
from serrate.ops.softmax import check_each, check_vectors, mean_loss
from serrate.sparse import JaggedTensor

_BLOCK = 1 << 21  # values decoded at a time


class Holders:
    """The ranks among which a table's rows are divided. This is the case of one, which has all."""

    def __init__(self, table: Table) -> None:
        self.first, self.shape = 0, (table.num_embeddings, table.embedding_dim)

    def together(self) -> AbstractContextManager[None]:
        """An error in this block is raised on every rank."""
        return nullcontext()

    def ask(self, *tensors: Tensor) -> list[Sequence[Tensor]]:
        """Every rank's tensors, in rank order. The first is the queries, and is differentiable."""
        return [tensors]

    def answer(self, parts: Sequence[Tensor]) -> Tensor:
        """Hand each rank its part, and stack what each had for this one."""
        return parts[0].unsqueeze(0)


def table_softmax_loss(
    table: Table,
    queries: Tensor,
    targets: Tensor,
    *,
    negatives: Tensor | None = None,
    log_q: Tensor | None = None,
    weights: Tensor | None = None,
) -> Tensor:
    """`ops.softmax_loss` with the table's rows as items. Only those that compete get a gradient.

    If the table is sharded, every rank calls this with its own queries, and no row leaves its rank.
    """
    holders = _holders(table)
    with holders.together():
        whole = _stand_in(table, holders, queries)
        check_each("query", queries, targets=targets, weights=weights)
        check_each("item", whole, log_q=log_q)
        asked = [integers(targets, "targets", len(whole))]
        asked += [] if negatives is None else [integers(negatives, "negatives", len(whole))]
    requests = holders.ask(queries.float(), *asked)
    held = torch.arange(table.num_embeddings if negatives is None else 0, device=queries.device)
    everything, parts = _rows(table, held), []
    for vectors, wanted, *drawn in requests:
        rivals = drawn[0][_holds(table, holders, drawn[0])] if drawn else held + holders.first
        items = _rows(table, rivals - holders.first) if drawn else everything
        chances = None if log_q is None else log_q[rivals]
        others = ops.log_sum_exp(vectors, items, log_q=chances, skip=wanted, item_ids=rivals)
        mine = _holds(table, holders, wanted)
        found = (vectors[mine] * _rows(table, wanted[mine] - holders.first)).sum(1)
        parts.append(torch.stack([torch.zeros_like(others).masked_scatter(mine, found), others]))
    own, others = holders.answer(parts).unbind(1)
    own = own.sum(0) if log_q is None else own.sum(0) - log_q[asked[0]]
    # With no rival anywhere, -inf would give a gradient of NaN.
    return mean_loss(own, others.clamp(min=-1e30).logsumexp(0), weights)


@torch.no_grad()
def table_top_k(
    table: Table,
    queries: Tensor,
    k: int,
    *,
    exclude: JaggedTensor | Tensor | None = None,
    allowed: Tensor | None = None,
) -> ops.TopK:
    """`ops.top_k` with the table's rows as items, of any precision.

    If the table is sharded, every rank calls this with its own queries, and one `k` and `allowed`.
    """
    holders = _holders(table)
    with holders.together():
        check_search(queries, _stand_in(table, holders, queries), k, exclude, allowed)
        if exclude is None:
            none = queries.new_zeros(len(queries), dtype=torch.int64)
            exclude = JaggedTensor(none[:0], lengths=none)
        (excluded,), offsets = unpack(exclude)
    lists = [
        _search(table, holders.first, vectors, k, JaggedTensor(ids, offsets=bounds), allowed)
        for vectors, ids, bounds in holders.ask(queries.float(), excluded.long(), offsets)
    ]
    scores, ids = (holders.answer(parts) for parts in zip(*lists, strict=True))
    return ops.merge_top_k(list(map(ops.TopK, scores, ids)), k)


def _search(
    table: Table, first: int, queries: Tensor, k: int, exclude: JaggedTensor, allowed: Tensor | None
) -> ops.TopK:
    count, in_place = table.num_embeddings, table.weight.dtype == torch.float32 and not table.maps
    step = max(count if in_place else _BLOCK // queries.shape[1], 1)
    found: list[ops.TopK] = []
    for start in range(0, max(count, 1), step):
        end = min(start + step, count)
        if in_place:
            items = table.weight.detach()
        else:
            rows = torch.arange(start, end, device=queries.device)
            items = table.read_rows(rows) if table.maps else _rows(table, rows)
        mask = None if allowed is None else allowed[first + start : first + end]
        items = items.view(end - start, queries.shape[1])  # A rank with no rows has no width.
        part = ops.top_k(queries, items, k, exclude=exclude, allowed=mask, first_id=first + start)
        found = [ops.merge_top_k([*found, part], k) if found else part]
    return found[0]


def _holders(table: Table) -> Holders:
    if not isinstance(table, Table):
        raise SerrateError(f"expected a table, such as tables.embeddings['item'], not {table!r}.")
    if table.config.dynamic:
        raise SerrateError(
            f"table {table.config.name!r} has dynamic ids, so its rows are not a catalogue. Look"
            " the items up, and pass their vectors to serrate.ops."
        )
    holders: Holders = getattr(table, "holders", None) or Holders(table)
    return holders


def _stand_in(table: Table, holders: Holders, queries: Tensor) -> Tensor:
    """The whole table's shape with no memory, once the queries are known to fit it."""
    whole = torch.zeros((), device=table.device).expand(holders.shape)
    check_vectors(queries, whole)
    return whole


def _holds(table: Table, holders: Holders, ids: Tensor) -> Tensor:
    return (ids >= holders.first) & (ids < holders.first + table.num_embeddings)


def _rows(table: Table, rows: Tensor) -> Tensor:
    count, width, name = len(rows), table.embedding_dim, (table.config.name,)
    slots = (Slot(0, 0, count, False, 0, width),)
    layout = Layout(slots, (count, width), (width,), (table.bits,), name, name)
    return look_up([table], layout, rows, None)
