"""What being near adds to an item's score, and how validation fits that."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.metrics import Meter
from serrate.objectives.retrieval.lists.walks import SIGNALS
from serrate.objectives.retrieval.sequences import among

_WEIGHTS = 0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 16.0
_RANGE = 20  # A signal under about one part in this of the best's counts for little.
_FOLDS, _INPUTS, _HIDDEN = 3, 2 * SIGNALS + 3, 24
_RIVALS = 50  # of the model's own best items, against which the near ones are fitted
_LEAST_USERS = 200  # Fewer would be learnt by heart.
_STEPS, _BATCH, _RATE, _DECAY = 500, 64, 0.04, 100


class Near(NamedTuple):
    """B users' N near items. An empty place has the id -1, and signals of 0."""

    ids: Tensor
    signals: Tensor  # [B, N, SIGNALS]
    scores: Tensor  # the model's
    sightings: Tensor  # each item's number of events
    lengths: Tensor  # [B], of the histories

    @property
    def shares(self) -> Tensor:
        """Each signal as a share of the user's highest."""
        return self.signals / self.signals.amax(1, keepdim=True).clamp(min=1e-30)

    @property
    def folds(self) -> Tensor:
        """Each user's, by a hash of their near items."""
        return (self.ids * 2654435761 % 1000003).sum(1) % _FOLDS


class Blend(nn.Module):
    """A bonus for each near item: `weight * log(1 + 20 s)`, where `s` is its first signal's share;
    or, once `fitted`, what some small networks make of all that is known of it, on average.

    No bonus is negative, so the best items are among the near ones and the model's own best.
    """

    weight: Tensor
    fitted: Tensor
    usual: Tensor  # each signal's highest, for the median user
    moments: Tensor  # the inputs' means and spreads
    hidden: Tensor  # a network for each fold, with its bias in the last row
    out: Tensor
    _crossed = False

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.register_buffer("weight", torch.tensor(float(weight)))
        self.register_buffer("fitted", torch.tensor(0.0))
        self.register_buffer("usual", torch.ones(SIGNALS))
        self.register_buffer("moments", torch.ones(2, _INPUTS))
        self.register_buffer("hidden", torch.zeros(_FOLDS, _INPUTS + 1, _HIDDEN))
        self.register_buffer("out", torch.zeros(_FOLDS, _HIDDEN + 1, 1))

    def __bool__(self) -> bool:
        return bool(self.weight or self.fitted)

    def __str__(self) -> str:
        return "by a network fitted on validation" if self.fitted else f"at {float(self.weight):g}"

    def crossed(self) -> "Blend":
        """For validation: each user gets only the network that was fitted without their fold."""
        crossed = copy(self)
        crossed._crossed = True
        return crossed

    def forward(self, near: Near) -> Tensor:
        if not self.fitted:
            return float(self.weight) * (_RANGE * near.shares[..., 0]).log1p()
        mean, spread = self.moments.cpu()
        inputs = (_inputs(near, self.usual.cpu()) - mean) / spread
        each = _networks(inputs.expand(_FOLDS, -1, -1, -1), self.hidden.cpu(), self.out.cpu())
        return each[near.folds, torch.arange(len(inputs))] if self._crossed else each.mean(0)


class Cases(Meter):
    """The users whose later items are near, or among the model's best. No blend helps the rest."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.notes, self._parts = [], list[list[Tensor]]()

    def update(self, output: Any) -> None:
        search, targets = output.search, output.trial.targets
        near, (scores, best) = search.near, search.model(_RIVALS)
        again = torch.from_numpy(among(best.numpy(), near.ids.numpy()))
        ids = torch.cat([near.ids, best.masked_fill(again, -1)], 1)
        wanted = torch.from_numpy(among(ids.numpy(), targets.items, targets.rows))
        kept = wanted.any(1) & (near.ids >= 0).any(1)
        rivals = scores.masked_fill(again, -torch.inf)
        self._parts.append([part[kept] for part in (*near, rivals, wanted)])

    def state_dict(self) -> dict[str, Any]:
        return {"parts": self._parts}

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._parts = [*self._parts, *state["parts"]]

    def results(self) -> tuple[dict[str, float], list[str]]:
        return {}, []

    def best_blend(self, former: Blend) -> Blend:
        """By NDCG@10. Of equals it is the `former`, or else the simplest."""
        *parts, rivals, wanted = map(torch.cat, zip(*self._parts, strict=True))
        near, blends = Near(*parts), [former, *map(Blend, _WEIGHTS)]
        if len(wanted) >= _LEAST_USERS and len(near.folds.unique()) > 1:
            blends.append(_fit(near, rivals, wanted))
        gains = 1 / torch.arange(2, 12).log2()
        ideal = gains.cumsum(0)[wanted.sum(1).clamp(max=10) - 1]

        def quality(blend: Blend) -> float:
            listed = torch.cat([near.scores + blend.crossed()(near), rivals], 1).topk(10).indices
            return float((wanted.gather(1, listed) * gains / ideal[:, None]).sum())

        return max(blends, key=quality)


def _inputs(near: Near, usual: Tensor) -> Tensor:
    behind = (near.scores - near.scores.amax(1, keepdim=True).clamp(min=-1e30)).clamp(min=-15)
    counts = near.sightings, near.lengths[:, None].expand_as(behind)
    scaled = _RANGE * near.shares, _RANGE / usual * near.signals, torch.stack(counts, 2)
    return torch.cat([torch.cat(scaled, 2).log1p_(), behind[..., None]], 2)


def _networks(inputs_FBNI: Tensor, hidden: Tensor, out: Tensor) -> Tensor:
    units = hidden[:, -1:].baddbmm(inputs_FBNI.flatten(1, 2), hidden[:, :-1]).relu_()
    return F.softplus(out[:, -1:].baddbmm(units, out[:, :-1])).view(inputs_FBNI.shape[:3])


@torch.enable_grad()
def _fit(near: Near, rivals: Tensor, wanted: Tensor) -> Blend:
    """By the softmax loss of the wanted items among these."""
    blend, random = Blend(0), torch.Generator().manual_seed(0)
    blend.usual = near.signals.amax(1).median(0).values.clamp(min=1e-6)
    inputs = _inputs(near, blend.usual)
    spread, mean = torch.std_mean(inputs[near.ids >= 0], 0)
    blend.moments = torch.stack([mean, spread.clamp(min=0.1)])
    inputs = inputs.sub_(mean).div_(blend.moments[1])
    hidden, out = (0.1 * torch.randn(b.shape, generator=random) for b in (blend.hidden, blend.out))
    out[:, -1], sharpness = 2, torch.zeros(())
    learnt: Iterable[Tensor] = [each.requires_grad_() for each in (hidden, out, sharpness)]
    optimizer = torch.optim.AdamW(learnt, weight_decay=_DECAY / len(wanted))
    scores = torch.cat([near.scores, rivals], 1).clamp(min=-1e4)
    shares = wanted / wanted.sum(1, keepdim=True)
    others = (near.folds != torch.arange(_FOLDS)[:, None]).float()
    drawn = others.multinomial(_STEPS * _BATCH, replacement=True, generator=random)
    for step, rows in enumerate(drawn.split(_BATCH, 1)):
        bonus = F.pad(_networks(inputs[rows], hidden, out), (0, rivals.shape[1]))
        logits = (scores[rows] + bonus) * sharpness.exp()
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), shares[rows].flatten(0, 1)).backward()
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        optimizer.step()
    blend.hidden, blend.out, blend.fitted = hidden.detach(), out.detach(), torch.tensor(1.0)
    return blend
