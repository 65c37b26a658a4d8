"""What a user can say about their data: the `[data]` and `[features.NAME]` sections of a recipe."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from serrate.data.features import KINDS
from serrate.data.limits import MAX_LIST_LENGTH, MAX_TABLE_ROWS
from serrate.data.sources.reading import Reading

__all__ = ["DataSettings", "FeatureSettings", "Reading"]

Names = Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]
Value = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, int | float) else x)]
Weights = Annotated[  # On the command line, "view=1,purchase=5".
    dict[str, Annotated[float, Field(allow_inf_nan=False, le=1e30)]],
    BeforeValidator(
        lambda x: (
            dict(pair.rpartition("=")[::2] for pair in x.split(",")) if isinstance(x, str) else x
        )
    ),
]
ROLES = (*(kind.role for kind in KINDS if not kind.derived_by), "ignore")
if TYPE_CHECKING:
    Role = str
else:
    Role = Literal[ROLES]


class DataSettings(Reading):
    """What the columns are for, and which rows are held out."""

    label: Names = Field(default=[])
    positive: Value | None = None
    task: Literal["binary", "regression"] | None = None
    loss: Literal["squared", "poisson"] | None = None
    categorical: Names = Field(default=[])
    numeric: Names = Field(default=[])
    vector: Names = Field(default=[])
    text: Names = Field(default=[])
    text_model: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    ignore: Names = Field(default=[])
    weight: str | None = None
    weights: Weights | None = None
    group: str | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    users: Names = Field(default=[])
    items: Names = Field(default=[])
    history_length: int = Field(default=50, ge=0, le=MAX_LIST_LENGTH)
    history_labels: bool = False
    holdout: float = Field(default=0.1, ge=0, le=0.5)
    split_by: str | None = None
    min_count: int = Field(default=2, ge=1)
    max_values: int | None = Field(default=None, ge=1, le=MAX_TABLE_ROWS)
    buckets: int | None = Field(default=None, ge=0, le=4096)

    @model_validator(mode="after")
    def _record_text_model(self) -> Self:
        """So that a run keeps its model if the default changes."""
        self.model_fields_set.update(["text_model"] if self.text else [])
        return self


# The roles that `[data]`, and so the command line, can give to a list of columns.
LISTED_ROLES = [role for role in ROLES if role in DataSettings.model_fields]


class FeatureSettings(BaseModel):
    """One column's settings or, with `cross`, a new feature made of others."""

    model_config = ConfigDict(extra="forbid")

    role: Role | None = None
    # Categories and lists
    table: str | None = None
    min_count: int | None = Field(default=None, ge=1)
    max_values: int | None = Field(default=None, ge=1, le=MAX_TABLE_ROWS)
    hash: int | None = Field(default=None, ge=1, le=MAX_TABLE_ROWS)
    dynamic: int | None = Field(default=None, ge=1, le=MAX_TABLE_ROWS)
    eviction: Literal["lru", "lfu"] | None = None
    # Lists
    separator: str | None = Field(default=None, min_length=1)
    ordered: bool | None = None
    max_length: int | None = Field(default=None, ge=1, le=MAX_LIST_LENGTH)
    weights: str | None = None
    weight_separator: str | None = Field(default=None, min_length=1)
    # Numbers
    scaling: Literal["standard", "log", "quantile", "none"] | None = None
    buckets: int | None = Field(default=None, ge=0, le=4096)
    # Timestamps
    format: str | None = None
    parts: list[Literal["time", "hour", "weekday", "day", "month"]] | None = None
    # Vectors
    width: int | None = Field(default=None, ge=1, le=MAX_LIST_LENGTH)
    # Crosses
    cross: list[str] | None = Field(default=None, min_length=2)
    # Labels
    positive: Value | None = None
    task: Literal["binary", "regression"] | None = None
    loss: Literal["squared", "poisson"] | None = None


class Mask(BaseModel):
    """What a share of the training rows, drawn anew in each epoch, shows for some features."""

    model_config = ConfigDict(extra="forbid")

    rate: float = Field(ge=0, le=1)
    unknown: Names = Field(default=[])  # categories, as a value that was never seen
    missing: Names = Field(default=[])
    swapped: Names = Field(default=[])  # numbers, as those of another row
