"""What a user can say about how their files are written."""

import codecs
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator


class Reading(BaseModel):
    """How to read a file. What is left unset is found from each file's first lines."""

    model_config = ConfigDict(extra="forbid")

    separator: str | None = Field(default=None, min_length=1)
    header: bool | None = None
    skip_lines: int | None = Field(default=None, ge=0)
    quote: str | None = Field(default=None, max_length=1)
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    skip_bad_rows: bool = False
    # Which files and columns are read, and as what. A run keeps the rules that it began with.
    rules: Literal[1, 2] = 2

    @field_validator("separator")
    @classmethod
    def _spell_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator in ("tab", "\\t") else separator

    @field_validator("encoding")
    @classmethod
    def _name_codec(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding; try cp1252 or utf-16") from None
        return codecs.lookup(encoding).name
