"""A line through each of a ranker's outputs, fitted on the validation rows (Platt scaling).

It is folded into the model's `scale` and `shift`, so it goes wherever the weights go. Its level and
its slope each move only as far as the evidence exceeds its noise. The rows of one visit or one hour
lean one way together, so the noise is measured between blocks of consecutive rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from serrate.data.cache.dataset import Dataset
from serrate.data.loader import Loader
from serrate.distributed import ranks
from serrate.metrics import Meter, Scored
from serrate.metrics.curve import Floats, sigmoid
from serrate.models.ranking.adapted import Adapted
from serrate.models.ranking.spec import RankerSpec
from serrate.objectives.base import Calibration, Score

_BLOCKS, _BATCH_ROWS, _MOST_ROWS = 32, 4096, 1 << 19
_FEWEST_ROWS, _FEWEST_OF_A_CLASS = 100, 10
_STEEPEST = 4.0  # and its inverse the flattest, so that the order of the scores always stands
_DOUBT = 4  # How many times the noise that the blocks add is counted: it is itself a rough guess.


def calibrate(
    spec: RankerSpec,
    model: Adapted,
    rows: Dataset,
    count: int,
    score: Score,
    former: Calibration | None,
) -> Calibration:
    """Fit the last `count` of the `rows`. Once it has learnt them, they can tell only the level."""
    sampled, batch = min(count, _MOST_ROWS), rows.batcher()
    size = min(-(-sampled // _BLOCKS), _BATCH_ROWS)

    def take(places: Any, epoch: int) -> Any:
        gaps = places // size * size * (count - sampled) // sampled
        return batch(len(rows) - count + places + gaps, epoch)

    loader = Loader(take, sampled, size, None, ranks.rank(), ranks.world_size())
    score(loader, found := _Outputs(len(loader)))
    blocks, weights, *columns = np.concatenate(found.parts, axis=1)
    scale, shift = (buffer.double().numpy(force=True) for buffer in (model.scale, model.shift))
    kept = (former.buffers["scale"].numpy() / scale).tolist() if former else [None] * len(scale)
    notes = []
    for at, label in enumerate(spec.labels):
        outputs, labels = columns[at], columns[len(scale) + at]
        known = ~np.isnan(labels) & (weights > 0)
        own = outputs[known], labels[known], weights[known], blocks[known].astype(np.int64)
        slope, level = fit_line(label.kind, *own, kept[at])
        scale[at], shift[at] = slope * scale[at], slope * shift[at] + level
        if (slope, level) != (1, 0):
            unit = "logit" if label.kind == "binary" else "score"
            notes.append(
                f"Calibrated on the validation rows: the {unit} of {label.name!r} is {slope:.3g}"
                f" times the model's own, {level:+.3g}."
            )
    buffers = {"scale": scale, "shift": shift}
    return Calibration({name: torch.tensor(b).float() for name, b in buffers.items()}, notes)


def fit_line(
    kind: str, outputs: Floats, labels: Floats, weights: Floats, blocks: Any, slope: float | None
) -> tuple[float, float]:
    """The slope, unless it is given, and the intercept. A Poisson label has only a factor."""
    rarer = min(labels.sum(), (1 - labels).sum()) if kind == "binary" else np.count_nonzero(labels)
    if len(labels) < _FEWEST_ROWS or rarer < _FEWEST_OF_A_CLASS:
        return 1.0, 0.0
    if kind == "poisson":
        factor = float(weights @ labels / (weights @ outputs))
        errors = weights * (labels - factor * outputs) / (weights @ outputs)
        return 1 + _shrunk(factor - 1, errors, blocks), 0.0

    def newton(inputs: Floats, start: Floats) -> tuple[Floats, Floats]:
        """The best coefficients to add to the outputs, and each row's part in their errors."""
        found = np.zeros(len(inputs))
        for _ in range(30):
            means = start + found @ inputs
            means = sigmoid(means) if kind == "binary" else means
            curvatures = weights * (means * (1 - means) if kind == "binary" else 1)
            inverse = np.linalg.pinv(inputs * curvatures @ inputs.T)
            errors = inverse @ inputs * weights * (labels - means)
            step = errors.sum(axis=1)
            found += step / max(np.abs(step).max(), 1) if kind == "binary" else step
            if np.abs(step).max() < 1e-4:
                break
        return found, errors

    centre, ones = np.average(outputs, weights=weights), np.ones((1, len(outputs)))
    if slope is None:
        spread = outputs.std() or 1.0
        found, errors = newton(np.vstack([ones, (outputs - centre) / spread]), outputs)
        slope = 1 + _shrunk(found[1] / spread, errors[1] / spread, blocks)
        slope = min(max(slope, 1 / _STEEPEST), _STEEPEST)
    # Another slope should leave the mean score where it was, as far as the level is not moved.
    (plain,), (errors,) = newton(ones, outputs)
    (level,) = (plain,) if slope == 1 else newton(ones, centre + slope * (outputs - centre))[0]
    return slope, float(level - plain + _shrunk(plain, errors, blocks) + (1 - slope) * centre)


def _shrunk(estimate: float, errors: Floats, blocks: Any) -> float:
    """The positive-part James-Stein estimate."""
    alone = float(errors @ errors)
    noise = alone + _DOUBT * max(float(np.sum(np.bincount(blocks, errors) ** 2)) - alone, 0)
    return float(estimate - noise / estimate) if estimate**2 > noise else 0.0


class _Outputs(Meter):
    """Keeps, for each row of so many batches: its block, weight, outputs and labels."""

    def __init__(self, batches: int) -> None:
        self._batches = batches
        self.reset()

    def reset(self) -> None:
        self.notes, self.parts = [], list[Floats]()

    def update(self, output: Scored) -> None:
        logits, labels = (each.double().numpy(force=True).T for each in output[:2])
        weights = np.ones(logits.shape[1]) if output.weights is None else output.weights.cpu()
        block = np.full(logits.shape[1], len(self.parts) * _BLOCKS // self._batches)
        self.parts.append(np.vstack([block, weights, logits, labels]))

    def state_dict(self) -> dict[str, Any]:
        return {"parts": self.parts}

    def add_state(self, state: Mapping[str, Any]) -> None:
        self.parts += state["parts"]

    def results(self) -> tuple[dict[str, float], list[str]]:
        return {}, []
