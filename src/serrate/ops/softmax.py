"""The softmax loss of queries against items, with no matrix of all their scores."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.errors import SerrateError
from serrate.kernels.reference.softmax import Softmax, scores
from serrate.ops.calling import kernels, opaque, widened
from serrate.ops.layout import integers


def softmax_loss(
    queries: Tensor,
    items: Tensor,
    targets: Tensor,
    *,
    negatives: Tensor | None = None,
    log_q: Tensor | None = None,
    weights: Tensor | None = None,
    exclude: Tensor | None = None,
) -> Tensor:
    """The mean over `queries` [N, D] of the cross-entropy of their `targets` among `items` [M, D].

    With `negatives`, item numbers that all queries share, a target competes with those alone, and
    never with itself. `log_q` [M] is taken off each item's score: the log of its chance to be
    drawn. Each query's loss is times its entry in `weights`, and no queries give 0.

    A row `(item, start, end)` of `exclude` [S, 3] keeps that item from competing for the queries
    in `start:end`, as one that their user has had. It takes a bit for each query and rival.
    """
    check_vectors(queries, items)
    check_each("query", queries, targets=targets, weights=weights)
    check_each("item", items, log_q=log_q)
    targets = integers(targets, "targets", items.shape[0])
    own = (widened(queries, queries) * items.index_select(0, targets)).sum(1)
    own = own if log_q is None else own - log_q.index_select(0, targets)
    if negatives is not None:
        negatives = integers(negatives, "negatives", items.shape[0])
        log_q = None if log_q is None else log_q.index_select(0, negatives)
        if exclude is not None:  # A span names one row, so an item's draws share one.
            negatives, draws, counts = negatives.unique(return_inverse=True, return_counts=True)
            shared = items.new_zeros(negatives.shape, dtype=own.dtype)
            shared = shared if log_q is None else shared.scatter(0, draws, log_q.to(own.dtype))
            log_q, exclude = shared - counts.log(), _renumbered(exclude, negatives, items.shape[0])
        items = items.index_select(0, negatives)
    others = log_sum_exp(
        queries, items, log_q=log_q, skip=targets, item_ids=negatives, exclude=exclude
    )
    return mean_loss(own, others, weights)


def _renumbered(spans: Tensor, kept: Tensor, count: int) -> Tensor:
    """With each item's place among those `kept`, or -1."""
    places = kept.new_full((count,), -1).scatter(0, kept, torch.arange(len(kept)).to(kept))
    item = integers(_checked_spans(spans)[:, 0], "exclude", count)
    return torch.cat([places[item, None], spans[:, 1:]], 1)


def _checked_spans(spans: Tensor) -> Tensor:
    if spans.shape[1:] != (3,) or spans.is_floating_point():
        raise SerrateError("exclude must be integers [S, 3]: an item, and a span of the queries.")
    return spans.long()


def log_sum_exp(
    queries: Tensor,
    items: Tensor,
    *,
    log_q: Tensor | None = None,
    skip: Tensor | None = None,
    item_ids: Tensor | None = None,
    exclude: Tensor | None = None,
) -> Tensor:
    """`(queries @ items.T - log_q).logsumexp(1)`. Results for parts of the items merge likewise.

    Query n passes over the items whose id is `skip[n]`. `item_ids` are 0, 1, ... by default.
    `exclude` is as in `softmax_loss`, and a row for an item that is not among these does nothing.
    """
    check_vectors(queries, items)
    check_each("query", queries, skip=skip)
    check_each("item", items, log_q=log_q, item_ids=item_ids)
    if log_q is not None and log_q.requires_grad:
        raise SerrateError("log_q is a constant, and gets no gradient. Detach it.")
    if skip is None or item_ids is None:
        item_ids = torch.arange(items.shape[0], device=items.device)
    skip = item_ids.new_full(queries.shape[:1], -1) if skip is None else skip
    bias = items.new_zeros(items.shape[0]) if log_q is None else -log_q
    call = (
        *(widened(each, queries) for each in (queries, items, bias)),
        skip.long(),
        item_ids.long(),
        skip.new_zeros(0, 3).long() if exclude is None else _checked_spans(exclude),
    )
    if torch.compiler.is_exporting():
        return scores(Softmax(*call)).logsumexp(1)
    totals: Tensor = _LogSumExp.apply(*call)
    return totals


def mean_loss(own: Tensor, others: Tensor, weights: Tensor | None) -> Tensor:
    """The cross-entropy, from each target's score and the log-sum-exp of its rivals'."""
    losses = F.softplus(others - own)
    return (losses if weights is None else losses * weights).sum() / max(losses.shape[0], 1)


def check_vectors(queries: Tensor, items: Tensor) -> None:
    matrices = queries.dim() == items.dim() == 2 and queries.shape[1] == items.shape[1] > 0
    floats = queries.is_floating_point() and items.is_floating_point()
    if not (matrices and floats) or queries.device != items.device:
        found = [f"{x.dtype} {tuple(x.shape)} on {x.device}" for x in (queries, items)]
        raise SerrateError(
            f"queries and items must be floats [N, D] and [M, D] on one device, but are {found}."
        )


def check_each(kind: str, vectors: Tensor, **tensors: Tensor | None) -> None:
    """Each of the `tensors` that is given must have one entry for each of the `vectors`."""
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.shape, tensor.device) != (
            vectors.shape[:1],
            vectors.device,
        ):
            raise SerrateError(
                f"{name} is {tuple(tensor.shape)} on {tensor.device}. Give one for each {kind}:"
                f" {vectors.shape[0]}, on {vectors.device}."
            )


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Tensor) -> Tensor:
        totals, means = _log_sum_exp(call[0], list(call[1:]))
        ctx.save_for_backward(totals, means, *call)
        return totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        totals, means, *call = ctx.saved_tensors
        for_items = _item_gradient(gradient, totals, call) if ctx.needs_input_grad[1] else None
        return means * gradient[:, None], for_items, None, None, None, None


@opaque(lambda queries, _: (queries.new_empty(queries.shape[0]), queries.new_empty(queries.shape)))
def _log_sum_exp(queries: Tensor, rest: list[Tensor]) -> tuple[Tensor, Tensor]:
    found: tuple[Tensor, Tensor] = kernels("softmax", queries).forward(Softmax(queries, *rest))
    return found


@opaque(lambda gradient, _, call: gradient.new_empty(call[1].shape))
def _item_gradient(gradient: Tensor, totals: Tensor, call: list[Tensor]) -> Tensor:
    found: Tensor = kernels("softmax", gradient).backward(Softmax(*call), totals, gradient)
    return found
