"""A batch of users' histories, and the loss of a retrieval model on it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from serrate.errors import SerrateError
from serrate.models.retrieval.retriever import Retriever
from serrate.ops import softmax_loss
from serrate.ops.layout import unpack
from serrate.sparse import Batch, JaggedTensor, KeyedJaggedTensor
from serrate.sparse.bags import Rows, positions_of, row_numbers, row_of_each
from serrate.sparse.bundle import Bundle


@dataclass(eq=False)
class Histories(Bundle):
    """B users' T events, and the U items that the batch needs, each described once.

    `history`, `targets` and `negatives` hold places among those items. `targets` is either `[T]`,
    the item that followed each event, or a bag for each user, which followed the whole history.
    `target_times` is `[T]` or `[B]` to match, and `weights` has one for each target.
    With no `negatives`, all U items compete. `log_q` [U] is as in `ops.softmax_loss`.

    With `earlier`, a bag of the items that each user had before their `history`, no item competes
    for a user who has had it by then.
    """

    dense_features: Tensor
    sparse_features: KeyedJaggedTensor
    history: JaggedTensor
    targets: Tensor | JaggedTensor
    negatives: Tensor | None = None
    log_q: Tensor | None = None
    times: Tensor | None = None
    target_times: Tensor | None = None
    weights: Tensor | None = None
    user_dense: Tensor | None = None
    user_sparse: KeyedJaggedTensor | None = None
    earlier: JaggedTensor | None = None

    _tensor_names = (
        "dense_features", "sparse_features", "history", "targets", "negatives", "log_q", "times",
        "target_times", "weights", "user_dense", "user_sparse", "earlier",
    )  # fmt: skip

    def __len__(self) -> int:
        return self.history.lengths().shape[0]

    @staticmethod
    def of(
        catalogue: Batch,
        history: JaggedTensor,
        targets: Tensor | JaggedTensor,
        negatives: Tensor | None = None,
        log_q: Tensor | None = None,
        earlier: JaggedTensor | None = None,
        **rest: Any,
    ) -> Histories:
        """From row numbers of a `catalogue`, of which it keeps only the rows that are needed."""
        if negatives is not None:
            parts = [history, targets, negatives, *([] if earlier is None else [earlier])]
            numbers = [each if isinstance(each, Tensor) else each.values() for each in parts]
            used, places = torch.cat([each.long() for each in numbers]).unique(return_inverse=True)
            if len(used) and used[0] < 0:
                raise SerrateError(f"there is no item {int(used[0])}. Give rows of the catalogue.")
            moved: list[Any] = [
                own if isinstance(each, Tensor) else JaggedTensor(own, offsets=each.offsets())
                for each, own in zip(parts, places.split(list(map(len, numbers))), strict=True)
            ]
            history, targets, negatives = moved[:3]
            earlier = None if earlier is None else moved[3]
            catalogue, log_q = catalogue.select_rows(used), None if log_q is None else log_q[used]
        items = catalogue.dense_features, catalogue.sparse_features
        return Histories(*items, history, targets, negatives, log_q, earlier=earlier, **rest)

    def select_rows(self, rows: Rows) -> Histories:
        """The users picked by indices, a mask or a slice. All the items stay."""
        users = row_numbers(rows, len(self), self.history.device())

        def values_of(jagged: JaggedTensor) -> Tensor:
            return positions_of(jagged.offsets()[users], jagged.lengths()[users])

        events, bags = values_of(self.history), self.targets
        picks = dict.fromkeys(
            ["history", "targets", "target_times", "user_dense", "user_sparse", "earlier"], users
        )
        if isinstance(bags, Tensor):
            picks |= dict.fromkeys(["times", "weights", "targets", "target_times"], events)
        else:
            picks |= {"times": events, "weights": values_of(bags)}
        picked: dict[str, Any] = {
            name: part[picks[name]] if isinstance(part, Tensor) else part.select_rows(users)
            for name in picks
            if (part := getattr(self, name)) is not None
        }
        return replace(self, **picked)


class WithSoftmaxLoss(nn.Module):
    """From `Histories` to `(loss, None)`, as the pipeline and the Trainer expect."""

    def __init__(self, model: Retriever) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Histories) -> tuple[Tensor, None]:
        model, targets = self.model, batch.targets
        vectors = model.items(batch.dense_features, batch.sparse_features)
        (seen,), offsets = unpack(batch.history)
        events = JaggedTensor(vectors.index_select(0, seen), offsets=offsets)
        users = batch.user_dense, batch.user_sparse
        if isinstance(targets, Tensor):
            states = model.encoder.states(events, batch.times, batch.target_times)
            if (known := model.user_vectors(*users)) is not None:
                states = states + known.index_select(0, row_of_each(offsets, seen.shape[0]))
            queries, bags = model.queries(states), None
        else:
            (targets,), bags = unpack(targets)
            if bags.shape != offsets.shape:
                raise SerrateError("targets must have one bag for each row of history.")
            queries = model(events, batch.times, batch.target_times, *users)
            queries = queries.index_select(0, row_of_each(bags, targets.shape[0]))
        drawn = {"negatives": batch.negatives, "log_q": batch.log_q, "weights": batch.weights}
        had = None if batch.earlier is None else _spans(batch.earlier, batch.history, bags)
        return softmax_loss(queries, model.keys(vectors), targets, **drawn, exclude=had), None


def _spans(earlier: JaggedTensor, history: JaggedTensor, bags: Tensor | None) -> Tensor:
    """Each item that a user had, and the queries that come after it: theirs, or their `bags`'."""
    bounds, spans = history.offsets() if bags is None else bags, []
    for had in earlier, history:
        (items,), offsets = unpack(had)
        rows = row_of_each(offsets, items.shape[0])
        in_turn = had is history and bags is None
        starts = torch.arange(items.shape[0], device=items.device) if in_turn else bounds[rows]
        spans.append(torch.stack([items, starts, bounds[rows + 1]], 1))
    return torch.cat(spans)
