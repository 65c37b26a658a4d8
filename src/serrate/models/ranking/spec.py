"""A model described as JSON, from which training, scoring and export all build the same module."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from serrate.embedding import (
    DataType,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from serrate.errors import SerrateError
from serrate.models.layers import Device, Fields
from serrate.models.ranking.adapted import CURVES, Adapted
from serrate.models.ranking.dcn import DCNv2
from serrate.models.ranking.deepfm import DeepFM
from serrate.models.ranking.din import DIN
from serrate.models.ranking.dlrm import DLRM, DLRM_DCN
from serrate.models.ranking.final_mlp import FinalMLP
from serrate.models.ranking.loss import LabelKind, WithLoss
from serrate.models.ranking.mmoe import MMoE
from serrate.models.user_code import load_class


@dataclass(frozen=True)
class TableSpec:
    name: str
    rows: int
    width: int
    features: Sequence[str]
    pooling: Literal["mean", "sum"] = "mean"
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    dynamic: Mapping[str, Any] | None = None  # the arguments of `DynamicIds`


@dataclass(frozen=True)
class LabelSpec:
    """A label, with its mean and standard deviation over the training rows."""

    name: str
    kind: LabelKind = "binary"
    mean: float = 0.5
    deviation: float = 1.0

    @property
    def shift(self) -> float:
        """The output that predicts the mean."""
        if self.kind == "regression":
            return self.mean
        rate = min(max(self.mean, 1e-6), 1 - 1e-6)
        return math.log(rate / (1 - rate))

    @property
    def scale(self) -> float:
        return (self.deviation or 1.0) if self.kind == "regression" else 1.0


@dataclass(frozen=True)
class RankerSpec:
    """`model` is a name in MODELS, or a user's `file.py:Class` or `package.module:Class`.

    Either is called as `(tables, dense_in_features, out_features, **options)`. Tables that hold
    the features named by the options `target` and `history` come unpooled, as `sequences`.
    """

    model: str
    tables: Sequence[TableSpec]
    dense_width: int
    labels: Sequence[LabelSpec]
    options: Mapping[str, Any] = field(default_factory=dict)
    numeric_bins: int = 0
    init_std: float = 0.01
    weighted: bool = False  # whether ids come with weights, for the pooled tables to apply

    @property
    def runs_user_code(self) -> bool:
        return ":" in self.model

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        try:
            tables = [TableSpec(**table) for table in fields["tables"]]
            labels = [LabelSpec(**label) for label in fields["labels"]]
            return cls(**{**fields, "tables": tables, "labels": labels})
        except (KeyError, TypeError) as error:
            raise SerrateError(
                f"the model's description is damaged ({error}). Restore it from a copy."
            ) from error

    def with_loss(self, model: nn.Module) -> WithLoss:
        kinds = [label.kind for label in self.labels]
        return WithLoss(model, kinds, [label.scale for label in self.labels])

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
    """Build a freshly initialised model; a user's file is looked for in `folder`.

    With the device "meta" only the tables are left unallocated, ready for `shard`.
    """
    make = find_model(spec.model, folder)
    options = dict(spec.options)
    parameters = list(inspect.signature(make).parameters)
    unpooled = _unpooled_features(spec) if "sequences" in parameters else []
    bags, sequences = _table_configs(spec, unpooled)
    place = None if device is None else torch.device(device)
    if unpooled:
        options["sequences"] = EmbeddingCollection(sequences, device=place)
    dense_width = spec.dense_width * (1 + CURVES if spec.numeric_bins else 1)
    arguments = EmbeddingBagCollection(bags, spec.weighted, place), dense_width, len(spec.labels)
    try:
        model = make(*arguments, **options)
    except TypeError as error:
        known = [name for name in parameters[3:] if name != "sequences"]
        raise SerrateError(
            f"model {spec.model!r} cannot be built with the options {dict(spec.options)}: {error}."
            f" It takes (tables, dense_in_features, out_features), then options from {known}."
        ) from error
    shift, scale = [y.shift for y in spec.labels], [y.scale for y in spec.labels]
    model = Adapted(model, spec.dense_width, spec.numeric_bins, shift, scale)
    return model if place is None or place.type == "meta" else model.to(place)


def find_model(name: str, folder: Path = Path()) -> Callable[..., nn.Module]:
    """The constructor that `name` stands for. A user's class is imported, which runs its file."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    if name.rpartition(":")[0]:
        return load_class(name, nn.Module, folder)
    raise SerrateError(
        f"there is no model {name!r}. Choose from {', '.join(MODELS)}, or name your own"
        " nn.Module as file.py:Class."
    )


def _unpooled_features(spec: RankerSpec) -> list[str]:
    features = [feature for table in spec.tables for feature in table.features]
    named = [spec.options.get("target"), spec.options.get("history")]
    if not all(name in features for name in named):
        raise SerrateError(
            f"model {spec.model!r} needs the options `target` (the item's column) and `history`"
            f" (a list column), and got {named}. Choose them from {features}."
        )
    return [str(name) for name in named]


def _table_configs(
    spec: RankerSpec, unpooled: Sequence[str]
) -> tuple[list[EmbeddingBagConfig], list[EmbeddingConfig]]:
    bags, sequences = [], []
    bound = spec.init_std * math.sqrt(3)
    for table in spec.tables:
        shared: dict[str, Any] = {
            "name": table.name,
            "num_embeddings": table.rows,
            "embedding_dim": table.width,
            "feature_names": list(table.features),
            "data_type": DataType[table.precision.upper()],
            "weight_init_min": -bound,
            "weight_init_max": bound,
            "dynamic": DynamicIds(**table.dynamic) if table.dynamic else None,
        }
        if set(unpooled) & set(table.features):
            sequences.append(EmbeddingConfig(**shared))
        else:
            bags.append(EmbeddingBagConfig(**shared, pooling=PoolingType[table.pooling.upper()]))
    return bags, sequences
