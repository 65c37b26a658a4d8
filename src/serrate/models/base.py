"""A model described as JSON, from which training, scoring and export all build the same module."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from serrate.embedding import DataType, DynamicIds, EmbeddingBagConfig, EmbeddingConfig, PoolingType
from serrate.errors import SerrateError
from serrate.models.user_code import load_class
from serrate.sparse import KeyedJaggedTensor

Device = torch.device | str | None


@dataclass(frozen=True)
class TableSpec:
    name: str
    rows: int
    width: int
    features: Sequence[str]
    pooling: Literal["mean", "sum"] = "mean"
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    dynamic: Mapping[str, Any] | None = None  # the arguments of `DynamicIds`

    def pooled(self, init_std: float) -> EmbeddingBagConfig:
        pooling = PoolingType[self.pooling.upper()]
        return EmbeddingBagConfig(**self._settings(init_std), pooling=pooling)

    def unpooled(self, init_std: float) -> EmbeddingConfig:
        return EmbeddingConfig(**self._settings(init_std))

    def _settings(self, init_std: float) -> dict[str, Any]:
        bound = init_std * math.sqrt(3)
        return {
            "name": self.name,
            "num_embeddings": self.rows,
            "embedding_dim": self.width,
            "feature_names": list(self.features),
            "data_type": DataType[self.precision.upper()],
            "weight_init_min": -bound,
            "weight_init_max": bound,
            "dynamic": DynamicIds(**self.dynamic) if self.dynamic else None,
        }


@dataclass(frozen=True)
class Spec(ABC):
    """Each objective has a subclass, with the further fields that its models are built from.

    `model` is the name of a built-in one, or a user's `file.py:Class` or `package.module:Class`.
    """

    objective: ClassVar[str]
    traceable: ClassVar[bool] = True  # whether a graph of `infer` can stand for the model

    model: str
    tables: Sequence[TableSpec]
    dense_width: int

    @property
    def runs_user_code(self) -> bool:
        return ":" in self.model

    @property
    @abstractmethod
    def outputs(self) -> dict[str, int]:
        """The name and the width of each `[B, width]` tensor that `infer` gives."""

    @property
    def promises(self) -> dict[str, object]:
        """What callers rely on, by name, and a delta may therefore not change."""
        return {"outputs": self.outputs}

    @abstractmethod
    def build(self, device: Device = None) -> nn.Module:
        """A fresh model. On "meta" only the tables are left unallocated, ready for `shard`."""

    @abstractmethod
    def with_loss(self, model: nn.Module) -> nn.Module:
        """The model as the Trainer calls it: from a Batch to the loss and what metrics take."""

    @abstractmethod
    def infer(
        self, model: nn.Module, dense: Tensor, sparse: KeyedJaggedTensor, **fields: Any
    ) -> tuple[Tensor, ...]:
        """The `outputs` of a stored model. An export's graph is a trace of this."""

    def to_json(self) -> dict[str, Any]:
        return {"objective": self.objective, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**{**fields, "tables": [TableSpec(**table) for table in fields["tables"]]})


def find_model(
    name: str, models: Mapping[str, Callable[..., nn.Module]], folder: Path = Path()
) -> Callable[..., nn.Module]:
    """The constructor that `name` stands for. A user's class is imported, which runs its file."""
    if name.lower() in models:
        return models[name.lower()]
    if name.rpartition(":")[0]:
        return load_class(name, nn.Module, folder)
    raise SerrateError(
        f"there is no model {name!r}. Choose from {', '.join(models)}, or name your own"
        " nn.Module as file.py:Class."
    )
