"""What `serrate inspect` prints, and the recipe that it writes."""

from pathlib import Path
from typing import Any

import tomli_w

from serrate.data.preparation import Prepared, prepare
from serrate.data.settings import LISTED_ROLES, ROLES, DataSettings
from serrate.errors import SerrateError
from serrate.storage import output

_WIDTH = 16
_PREFACE = """\
# Edit this recipe, then: serrate train FILE... --recipe {name} --out RUN
# Roles: {roles}.

"""


def inspect_data(sources: Any, data: DataSettings, recipe: Path | None = None) -> str:
    """Read all the data as training would, and describe it. Training then finds it cached."""
    if recipe and recipe.exists():
        raise SerrateError(f"{recipe} exists, and may hold your edits. Give another --out.")
    prepared = prepare(sources, data=data)
    rows = sum(table.rows for table in prepared.encoder.tables)
    disk = sum(file.stat().st_size for file in prepared.folder.iterdir())
    lines = [
        str(prepared.summary),
        "",
        f"Memory: {rows:,} table rows take {_size(rows * _WIDTH * 4)} at width {_WIDTH} in float32;"
        " row-wise Adagrad adds 4 bytes a row, and Adam twice the tables.",
        f"Disk: the encoded rows take {_size(disk)} in {prepared.folder}.",
    ]
    if not data.label:
        lines.append("No --label was given, so every column is shown as a feature.")
    if recipe:
        with output(recipe) as draft:
            text = tomli_w.dumps(recipe_of(prepared, data))
            preface = _PREFACE.format(name=repr(recipe.name), roles=", ".join(ROLES))
            draft.write_text(preface + text, encoding="utf-8")
        lines.append(f"Wrote the recipe {recipe}.")
    return "\n".join(lines)


def recipe_of(prepared: Prepared, data: DataSettings) -> dict[str, Any]:
    """The recipe that spells out every inferred choice, and so gives the same encoder."""
    schema, features = prepared.encoder.schema, dict[str, dict[str, Any]]()
    derived = prepared.encoder.context.derived if prepared.encoder.context else []
    for column in prepared.summary.columns:
        if column.role != "weight" and column.name not in derived:
            features[column.name] = {"role": "ignore" if column.role == "left out" else column.role}
    for feature in schema.features:
        if settings := feature.recipe(schema.features):
            features[feature.main_column()] |= settings
    for label in schema.labels:
        regression = {"task": label.kind, "loss": label.loss or "squared"}
        features[label.name] = {"positive": label.positive} if label.positive else regression
    others = data.model_dump(
        exclude={*LISTED_ROLES, "positive", "task", "loss"}, exclude_defaults=True
    )
    return {"data": {"label": data.label, **others}, "features": features}


def _size(size: float) -> str:
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
