"""A model with its loss, in the form that the pipeline and the Trainer call."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.errors import SerrateError
from serrate.metrics.scored import Scored
from serrate.models.named_inputs import named_inputs, pick
from serrate.sparse import Batch

LabelKind = Literal["binary", "regression", "poisson"]


class WithLoss(nn.Module):
    """Maps a Batch to `(loss, scored)`: the loss, and the detached logits and labels for metrics.

    `kinds` is one kind for all labels, or one each. A binary label takes log loss. In units of
    its entry in `scales`, a regression label takes half the squared error, and a Poisson label
    half the deviance from the output, which must be positive. Of several labels, one that is NaN
    adds nothing. The loss is the mean over rows and labels, each row times its weight, and 0 for
    an empty batch. It divides by the rows, not by their weights, so that batches and ranks add up
    exactly.

    The model gets, by keyword, those of the batch's `fields` that its `forward` names.
    """

    _named: tuple[str, ...] = ()  # for a module that an earlier release pickled whole

    def __init__(
        self,
        model: nn.Module,
        kinds: LabelKind | Sequence[LabelKind] = "binary",
        scales: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.model, self._named = model, named_inputs(model)
        self.kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        self.scales = [1.0] * len(self.kinds) if scales is None else list(scales)
        if not self.kinds or not set(self.kinds) <= set(get_args(LabelKind)):
            raise SerrateError(f"kinds is {kinds!r}. A label is one of {get_args(LabelKind)}.")
        if len(self.scales) != len(self.kinds) or not all(scale > 0 for scale in self.scales):
            raise SerrateError(f"scales is {scales}. Give a positive one for each of {self.kinds}.")

    def forward(self, batch: Batch) -> tuple[Tensor, Scored]:
        if batch.labels is None:
            raise SerrateError("this batch has no labels. To score it, call the model inside.")
        named = pick(batch.fields, self._named) if self._named else {}
        logits = _columns(self.model(batch.dense_features, batch.sparse_features, **named))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        labels = _columns(batch.labels).to(logits.dtype)
        if logits.shape != labels.shape or len(self.kinds) not in (1, labels.shape[1]):
            raise SerrateError(
                f"the model gave logits of shape {tuple(logits.shape)} for labels of shape"
                f" {tuple(labels.shape)} and kinds {self.kinds}. Give each label one logit."
            )
        gaps = labels.isnan() if labels.shape[1] > 1 else None
        # A NaN would reach the gradient through a loss that is masked afterwards.
        filled = labels if gaps is None else labels.masked_fill(gaps, 0)
        if len(self.kinds) == 1:
            losses = self._losses(0, logits, filled)
        else:
            columns = range(len(self.kinds))
            losses = torch.stack([self._losses(k, logits[:, k], filled[:, k]) for k in columns], 1)
        if gaps is not None:
            losses = losses.masked_fill(gaps, 0)
        if batch.weights is not None:
            losses = losses * batch.weights.unsqueeze(1)
        loss = losses.sum() / torch.sym_max(losses.numel(), 1)
        return loss, Scored(logits.detach(), labels, batch.weights, batch.groups)

    def _losses(self, label: int, logits: Tensor, labels: Tensor) -> Tensor:
        if self.kinds[label] == "binary":
            return F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        if self.kinds[label] == "poisson":
            fit = labels * logits.log() - labels.xlogy(labels)
            return (logits - labels - fit) / self.scales[label]
        return ((logits - labels) / self.scales[label]).square() / 2


def _columns(values: Tensor) -> Tensor:
    return values.unsqueeze(1) if values.dim() == 1 else values
