"""The scores of a stored model for raw data, written a batch at a time."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serrate.data.scan import Scan
from serrate.data.scores import write_scores
from serrate.data.settings import Reading
from serrate.data.sources import expand
from serrate.data.sources.files import File
from serrate.errors import SerrateError
from serrate.recipe import parse_recipe
from serrate.serving import Predictor
from serrate.training.console import say


def predict(
    run: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    users: Any = None,
    items: Any = None,
    history: Any = None,
    reading: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    verify: bool = True,
    device: str = "cpu",
) -> int:
    """Write a score for each row, in order, after the `keep` columns. Returns the row count."""
    out, rows = Path(out), 0
    predictor = Predictor.load(run, trust_code=trust_code, verify=verify, device=device)
    given = data, users, items, history
    found = [x if x is None else expand(x, predictor.encoder.schema.rules) for x in given]
    refuse_overwriting(out, found)
    data, users, items, history = found
    predictor.use(users=users, items=items, history=history, reading=reading_of(reading))
    keep = [keep] if isinstance(keep, str) else keep
    scan = Scan(predictor.encoder, data, reading_of(reading), keep=keep)
    with write_scores(out, predictor.encoder) as write:
        for batch, kept in scan:
            write(predictor.runner.outputs(batch)[0].numpy(), kept)
            rows += len(batch)
    for note in scan.notes:
        say(note)
    return rows


def refuse_overwriting(out: Path, found: Sequence[Any]) -> None:
    files = (file for inputs in found for file in inputs or () if isinstance(file, File))
    if out.exists() and any(not file.filesystem and out.samefile(file.path) for file in files):
        raise SerrateError(f"{out} is one of the files to score. Choose another --out.")


def reading_of(options: Mapping[str, Any] | None) -> Reading:
    return parse_recipe({"data": dict(options or {})}, "the reading options").data
