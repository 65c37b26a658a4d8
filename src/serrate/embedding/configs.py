"""How tables are described. Names and argument order are TorchRec's."""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from numbers import Integral
from typing import Literal, TypeVar

import torch
from torch import Tensor

from serrate.errors import SerrateError


class PoolingType(Enum):
    SUM = "SUM"
    MEAN = "MEAN"


class DataType(Enum):
    """How rows are stored. The integer types are made by `quantize`, and do not train."""

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    INT8 = "INT8"
    INT4 = "INT4"
    INT2 = "INT2"


FLOAT_TYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
}
INTEGER_BITS = {DataType.INT8: 8, DataType.INT4: 4, DataType.INT2: 2}


MOST_MAPPED_ROWS = 2**32 - 1  # A map's index holds rows in 32 bits.


@dataclass(frozen=True)
class DynamicIds:
    """Makes a table take any 64-bit ids, each with a row of its own while there is room.

    In training, an id gets a row once it has been seen `admit_after` times. When the table is full,
    that is the row of the least recently (`"lru"`) or least often (`"lfu"`) seen id. Sightings are
    counted for the latest `candidates` ids: by default the table's rows, and at least 65,536.
    """

    eviction: Literal["lru", "lfu"] = "lru"
    admit_after: int = 1
    candidates: int | None = None

    def __post_init__(self) -> None:
        if self.eviction not in ("lru", "lfu"):
            raise SerrateError(f"eviction is {self.eviction!r}. Choose 'lru' or 'lfu'.")
        _check_count("admit_after", self.admit_after)
        if self.candidates is not None:
            _check_count("candidates", self.candidates)


@dataclass(frozen=True)
class RowCache:
    """Keeps only `rows` of a table's rows, with their optimizer state, on the compute device.

    The whole table lives in host memory, or in scratch files in `folder`.
    """

    rows: int
    folder: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _check_count("a cache's rows", self.rows)


@dataclass
class TableConfig:
    """A table of `num_embeddings` rows, read by `feature_names` (by default, its own name).

    Rows start uniform within `sqrt(1 / num_embeddings)` of zero, unless the bounds or `init_fn`,
    which fills the weight in place, say otherwise. With `dynamic`, ids are raw 64-bit values and
    `num_embeddings` is how many of them can have a row at once.
    """

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    _: KW_ONLY
    init_fn: Callable[[Tensor], Tensor | None] | None = None
    need_pos: bool = False  # TorchRec's sharding asks for this; nothing here needs it
    dynamic: DynamicIds | None = None
    cache: RowCache | None = None

    def __post_init__(self) -> None:
        for setting, least in (("num_embeddings", 0), ("embedding_dim", 1)):
            value = getattr(self, setting)
            if not isinstance(value, Integral) or int(value) < least:
                raise SerrateError(
                    f"table {self.name!r} has {setting}={value!r}. Use an integer from {least} up."
                )
            setattr(self, setting, int(value))
        if isinstance(self.feature_names, str):
            raise SerrateError(f"feature_names must be a list. Pass [{self.feature_names!r}].")
        self.feature_names = list(self.feature_names or filter(None, [self.name]))
        self.data_type = _member(DataType, self.data_type)
        for setting, kind in (("dynamic", DynamicIds), ("cache", RowCache)):
            if not isinstance(value := getattr(self, setting), kind | None):
                raise SerrateError(
                    f"table {self.name!r} has {setting}={value!r}. Give a {kind.__name__}, or None."
                )
        if self.dynamic and self.num_embeddings > MOST_MAPPED_ROWS:
            raise SerrateError(
                f"table {self.name!r} has dynamic ids, and so at most {MOST_MAPPED_ROWS:,} rows."
                " Lower num_embeddings."
            )

    def get_weight_init_max(self) -> float:
        return self._default_bound() if self.weight_init_max is None else self.weight_init_max

    def get_weight_init_min(self) -> float:
        return -self._default_bound() if self.weight_init_min is None else self.weight_init_min

    def num_features(self) -> int:
        return len(self.feature_names)

    def _default_bound(self) -> float:
        return float(max(self.num_embeddings, 1) ** -0.5)


@dataclass
class EmbeddingConfig(TableConfig):
    """A table that gives one row for each id."""


@dataclass
class EmbeddingBagConfig(TableConfig):
    """A table that pools the rows of each bag of ids into one."""

    pooling: PoolingType = field(default=PoolingType.SUM, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pooling = _member(PoolingType, self.pooling)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= MOST_MAPPED_ROWS:
        raise SerrateError(f"{name} is {value!r}. Give an integer from 1 to {MOST_MAPPED_ROWS:,}.")


Choice = TypeVar("Choice", bound=Enum)


def _member(choices: type[Choice], value: object) -> Choice:
    """Accept a member, its name in either case, or TorchRec's member of the same name."""
    name = str(getattr(value, "name", value)).upper()
    if name not in choices.__members__:
        raise SerrateError(
            f"{value!r} is not a {choices.__name__}. Choose from {', '.join(choices.__members__)}."
        )
    return choices[name]
