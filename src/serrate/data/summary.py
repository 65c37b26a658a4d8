"""What was made of the data, for its user to check."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.features.plan import Plan
from serrate.data.features.vector import Vector
from serrate.data.features.vocabulary import MISSING, UNKNOWN
from serrate.data.sources import Source
from serrate.printing import format_table

_LISTED_FILES = 5


@dataclass(frozen=True)
class ColumnSummary:
    name: str
    role: str
    detail: str = ""
    rows: int = 0  # Of its table.
    missing: float = 0.0  # The share of training rows.
    unknown: float = 0.0  # The share of held-out values, or of training values if none are held.


@dataclass(frozen=True)
class Summary:
    files: list[str]
    train_rows: int
    valid_rows: int
    columns: list[ColumnSummary]
    notes: list[str]
    header: Sequence[str] = ()  # The training files' own columns.

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Summary":
        return cls(**{**record, "columns": [ColumnSummary(**one) for one in record["columns"]]})

    def __str__(self) -> str:
        rows = [
            (
                c.name,
                c.role,
                f"{c.rows:,}" * bool(c.rows),
                *(f"{rate:.1%}" if rate else "" for rate in (c.missing, c.unknown)),
                c.detail,
            )
            for c in self.columns
        ]
        header = "column", "role", "table rows", "missing", "unknown", ""
        table = format_table(header, rows, right=(2, 3, 4))
        counts = f"{self.train_rows:,} rows to train on, {self.valid_rows:,} to validate"
        return "\n".join([*self.files, counts, "", table, *[""] * bool(self.notes), *self.notes])


def is_warning(note: str) -> bool:
    return note.startswith("Warning")


def describe_files(sources: Sequence[Source]) -> list[str]:
    """A line for each of the first files, and for any later one that is read differently."""
    lines, seen = [], set()
    for at, source in enumerate(sources):
        if at < _LISTED_FILES or source.description not in seen:
            lines.append(f"{source.name}: {source.description}")
        seen.add(source.description)
    others = len(sources) - len(lines)
    return lines + [f"and {others:,} more like these"] * bool(others)


def unknown_rates(encoder: Encoder, sample: Arrays) -> dict[str, float]:
    unknown, values = sample.occurrences(UNKNOWN)
    return dict(zip(encoder.keys, (unknown / values.clip(1)).tolist(), strict=True))


def describe_columns(
    plan: Plan, encoder: Encoder, train: Arrays, valid: Arrays | None
) -> list[ColumnSummary]:
    """`train` and `valid` are samples of the two sets."""
    rows, unknown = len(train.dense), unknown_rates(encoder, valid or train)
    gaps = train.occurrences(MISSING)[0] + (train.lengths.reshape(-1, rows) == 0).sum(axis=1)
    missing = dict(zip(encoder.keys, (gaps / rows).tolist(), strict=True))
    missing |= {vector.name: vector.missing for vector in encoder.schema.of(Vector)}
    schema, tables = encoder.schema, {table.name: table for table in encoder.tables}
    kinds = {
        v.table: "dynamic ids" if v.dynamic else "hashed" for v in schema.vocabularies if v.hash
    }
    found = {name: ColumnSummary(name, "left out", why) for name, why in plan.left_out.items()}
    if schema.weight:
        found[schema.weight] = ColumnSummary(schema.weight, "weight")

    for line in (line for f in schema.features for line in f.describe(schema.features)):
        table, feature, details = line.table or "", line.feature or "", list(line.details)
        others = [name for name in tables[table].features if name != feature] if table else []
        details += [kinds[table]] if table in kinds else []
        details += [f"shares a table with {', '.join(others)}"] * bool(others)
        details += ["also the group"] * (line.column == schema.group)
        facts = tables[table].rows if table else 0, missing.get(feature, 0), unknown.get(feature, 0)
        found[line.column] = ColumnSummary(line.column, line.role, ", ".join(details), *facts)
    found |= {y.name: ColumnSummary(y.name, "label", y.describe()) for y in schema.labels}
    position = {name: at for at, name in enumerate(plan.columns)}
    return sorted(found.values(), key=lambda column: position.get(column.name, len(position)))


def find_rare_labels(encoder: Encoder, valid_rows: int) -> list[str]:
    """A small set is plain to see, but a rare class in a large one is not."""
    rare = {
        y.name: valid_rows * min(y.mean, 1 - y.mean) for y in encoder.labels if y.kind == "binary"
    }
    return [
        f"Warning: expect only {rows:.1f} of the validation rows in the rarer class of {name!r}, so"
        " the metrics and the choice of epoch are rough. Give --valid more, or raise `holdout`."
        for name, rows in rare.items()
        if rows < min(10, valid_rows / 20)
    ]
