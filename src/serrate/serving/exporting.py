"""From a run to an export: a whole model, perhaps with a graph, or a delta."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from serrate.checkpoint.files import digest
from serrate.errors import SerrateError
from serrate.export.formats import writable_format
from serrate.serving.deltas import apply_delta, write_delta
from serrate.serving.graph import write_model_graph
from serrate.serving.stored import FULL_BITS, StoredModel, all_tensors
from serrate.storage import output

BITS = (FULL_BITS, 16, 8, 4, 2)


def export_model(
    run: Path,
    out: Path,
    format: str | None = None,
    bits: int | None = None,
    since: Sequence[Path] = (),
    trust_code: bool = False,
    without_users: Any = None,
) -> StoredModel:
    """Write the new folder `out`, whole or not at all, and return the model that it stands for.

    `since` is a run or an export, and then any deltas that have been applied to it.
    `without_users` is a file or a frame of users whom a recommender is to hold nothing of.
    """
    if bits not in (None, *BITS):
        raise SerrateError(f"tables cannot be exported in {bits} bits. Choose from {list(BITS)}.")
    if format is not None and since:
        raise SerrateError("a delta has no graph. Leave out either --format or --since.")
    if format is not None:
        writable_format(format)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise SerrateError(f"{out} already exists. Choose another --out, or delete it first.")
    model = StoredModel.open(run)
    if format is not None and not model.spec.traceable:
        raise SerrateError(f"a model for {model.spec.objective} has no graph. Leave out --format.")
    if without_users is not None:
        from serrate.objectives.retrieval.reading import without

        encoder = without(model.encoder, without_users)
        fingerprint = digest(model.fingerprint, all_tensors({}, encoder.state()[1]))
        model = replace(model, encoder=encoder, fingerprint=fingerprint)
    base = None
    if since:
        start = StoredModel.open(since[0]).with_bits(bits, trust_code)
        base = reduce(apply_delta, since[1:], start)
    model = model.with_bits(bits if base is None else base.bits, trust_code)
    with output(out) as draft:
        if base is not None:
            write_delta(base, model, draft)
        elif format is None:
            model.write(draft)
        else:
            model.write(draft, write_model_graph(model, format, draft, trust_code))
        for each in filter(None, (model, base)):
            each.check()  # What was read is what was verified.
    return model
