"""A ranker's stored description, and the table of the built-in ones."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.errors import SerrateError
from serrate.models.base import Device, Spec, find_model
from serrate.models.layers import Fields
from serrate.models.ranking.adapted import CURVES, Adapted
from serrate.models.ranking.dcn import DCNv2
from serrate.models.ranking.deepfm import DeepFM
from serrate.models.ranking.din import DIN
from serrate.models.ranking.dlrm import DLRM, DLRM_DCN
from serrate.models.ranking.final_mlp import FinalMLP
from serrate.models.ranking.loss import LabelKind, WithLoss
from serrate.models.ranking.mmoe import MMoE
from serrate.sparse import KeyedJaggedTensor


@dataclass(frozen=True)
class LabelSpec:
    """A label, with its mean and standard deviation over the training rows."""

    name: str
    kind: LabelKind = "binary"
    mean: float = 0.5
    deviation: float = 1.0

    @property
    def shift(self) -> float:
        """The output that predicts the mean. A Poisson label's has a factor instead."""
        if self.kind != "binary":
            return self.mean if self.kind == "regression" else 0.0
        rate = min(max(self.mean, 1e-6), 1 - 1e-6)
        return math.log(rate / (1 - rate))

    @property
    def scale(self) -> float:
        return (self.deviation or 1.0) if self.kind != "binary" else 1.0


@dataclass(frozen=True)
class RankerSpec(Spec):
    """The model is called as `(tables, dense_in_features, out_features, **options)`.

    Tables that hold the features named by the options `target` and `history` come unpooled, as
    `sequences`.
    """

    objective = "ranking"

    labels: Sequence[LabelSpec]
    options: Mapping[str, Any] = field(default_factory=dict)
    numeric_bins: int = 0
    init_std: float = 0.01
    weighted: bool = False  # whether ids come with weights, for the pooled tables to apply
    vector_width: int = 0  # how many dense values, at the end, come from vectors and get no curves
    ordered: Sequence[str] = ()  # the lists whose ids get learned weights by their places

    @property
    def outputs(self) -> dict[str, int]:
        return {"scores": len(self.labels), "logits": len(self.labels)}

    @property
    def promises(self) -> dict[str, object]:
        return {"labels": [(label.name, label.kind) for label in self.labels]}

    def to_json(self) -> dict[str, Any]:
        # The objective goes unnamed: this is part of the fingerprints that deltas are tied to.
        fields = dataclasses.asdict(self)
        if not self.vector_width:
            del fields["vector_width"]
        if not self.ordered:
            del fields["ordered"]
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        labels = [LabelSpec(**label) for label in fields["labels"]]
        return super().from_json({**fields, "labels": labels})

    def build(self, device: Device = None) -> nn.Module:
        return build_model(self, device)

    def with_loss(self, model: nn.Module) -> WithLoss:
        kinds = [label.kind for label in self.labels]
        return WithLoss(model, kinds, [label.scale for label in self.labels])

    def infer(
        self, model: nn.Module, dense: Tensor, sparse: KeyedJaggedTensor, **fields: Any
    ) -> tuple[Tensor, Tensor]:
        logits = model(dense, sparse, **fields).float()
        return self.scores(logits), logits

    def scores(self, logits: Tensor) -> Tensor:
        """Outputs [B, K] as users see them: a probability, or a regression label's own value."""
        columns = zip(self.labels, logits.unbind(1), strict=True)
        return torch.stack([z.sigmoid() if y.kind == "binary" else z for y, z in columns], dim=1)


def _dlrm(
    tables: EmbeddingBagCollection,
    dense_in_features: int,
    out_features: int,
    *,
    dense_layer_sizes: Sequence[int] = (64,),
    layer_sizes: Sequence[int] = (256, 128),
    cross_layers: int = 0,
    rank: int = 64,
    dropout: float = 0.0,
) -> DLRM:
    """Options give hidden layers only: the tables and the labels decide each MLP's last size."""
    bottom = [*dense_layer_sizes, max(Fields(tables).widths, default=64)]
    shared = tables, dense_in_features, bottom, [*layer_sizes, out_features]
    if cross_layers:
        return DLRM_DCN(*shared, cross_layers, rank, dropout=dropout)
    return DLRM(*shared, dropout=dropout)


MODELS: dict[str, Callable[..., nn.Module]] = {
    "dcnv2": DCNv2,
    "deepfm": DeepFM,
    "din": DIN,
    "dlrm": _dlrm,
    "finalmlp": FinalMLP,
    "mmoe": MMoE,
}


def build_model(spec: RankerSpec, device: Device = None, folder: Path = Path()) -> nn.Module:
    make = find_model(spec.model, MODELS, folder)
    options = dict(spec.options)
    parameters = list(inspect.signature(make).parameters)
    unpooled = _unpooled_features(spec) if "sequences" in parameters else []
    whole = [table for table in spec.tables if set(unpooled) & set(table.features)]
    bags = [table.pooled(spec.init_std) for table in spec.tables if table not in whole]
    place = None if device is None else torch.device(device)
    if unpooled:
        sequences = [table.unpooled(spec.init_std) for table in whole]
        options["sequences"] = EmbeddingCollection(sequences, device=place)
    numbers = spec.dense_width - spec.vector_width
    dense_width = spec.dense_width + (numbers * CURVES if spec.numeric_bins else 0)
    if make is DIN and options["history"] in spec.ordered:
        options["weighted"] = True
    weighted = spec.weighted or bool(set(spec.ordered) - set(unpooled))
    arguments = EmbeddingBagCollection(bags, weighted, place), dense_width, len(spec.labels)
    try:
        model = make(*arguments, **options)
    except TypeError as error:
        known = [name for name in parameters[3:] if name != "sequences"]
        raise SerrateError(
            f"model {spec.model!r} cannot be built with the options {dict(spec.options)}: {error}."
            f" It takes (tables, dense_in_features, out_features), then options from {known}."
        ) from error
    shift, logged = [y.shift for y in spec.labels], [y.kind == "poisson" for y in spec.labels]
    scale = [(y.mean or 1.0) if y.kind == "poisson" else y.scale for y in spec.labels]
    model = Adapted(model, numbers, spec.numeric_bins, shift, scale, logged, ordered=spec.ordered)
    return model if place is None or place.type == "meta" else model.to(place)


def _unpooled_features(spec: RankerSpec) -> list[str]:
    features = [feature for table in spec.tables for feature in table.features]
    named = [spec.options.get("target"), spec.options.get("history")]
    if not all(name in features for name in named):
        raise SerrateError(
            f"model {spec.model!r} needs the options `target` (the item's column) and `history`"
            f" (a list column), and got {named}. Choose them from {features}."
        )
    return [str(name) for name in named]
