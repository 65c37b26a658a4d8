"""The scores of a stored model for raw data, written a batch at a time."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.scan import Scan
from serrate.data.scores import write_scores
from serrate.data.settings import Reading
from serrate.data.sources import expand
from serrate.data.sources.files import File
from serrate.data.values.compiling import deferring_numba
from serrate.errors import SerrateError
from serrate.recipe import parse_recipe
from serrate.serving.folder import ModelFolder
from serrate.serving.onnx_scorer import OnnxScorer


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
    out, folder, options = Path(out), ModelFolder.find(run), reading_of(reading)
    keep, tables = [keep] if isinstance(keep, str) else keep, (users, items, history)
    if OnnxScorer.suits(folder) and device == "cpu" and all(given is None for given in tables):
        with deferring_numba():
            graph = OnnxScorer(folder, verify)
            refuse_overwriting(out, [data := expand(data, graph.encoder.schema.rules)])
            return _write(
                out, graph.encoder, Scan(graph.encoder, data, options, keep=keep), graph.scores
            )
    from serrate.serving import Predictor

    model = Predictor.load(run, trust_code=trust_code, verify=verify, device=device)
    found = [x if x is None else expand(x, model.encoder.schema.rules) for x in (data, *tables)]
    refuse_overwriting(out, found)
    data, users, items, history = found
    model.use(users=users, items=items, history=history, reading=options)
    scan = Scan(model.encoder, data, options, keep=keep)
    return _write(out, model.encoder, scan, lambda rows: model.runner.outputs(rows)[0].numpy())


def _write(out: Path, encoder: Encoder, scan: Scan, score: Callable[[Arrays], Any]) -> int:
    count = 0
    with write_scores(out, encoder) as write:
        for rows, _, kept in scan.arrays():
            write(score(rows), kept)
            count += len(rows.dense)
    for note in scan.notes:
        print(note, file=sys.stderr)
    return count


def refuse_overwriting(out: Path, found: Sequence[Any]) -> None:
    files = (file for inputs in found for file in inputs or () if isinstance(file, File))
    if out.exists() and any(not file.filesystem and out.samefile(file.path) for file in files):
        raise SerrateError(f"{out} is one of the files to score. Choose another --out.")


def reading_of(options: Mapping[str, Any] | None) -> Reading:
    return parse_recipe({"data": dict(options or {})}, "the reading options").data
