"""From a run to an export: a whole model, perhaps with a graph, or a delta."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from serrate.checkpoint.files import digest
from serrate.errors import SerrateError
from serrate.export.formats import writable_format
from serrate.kernels.devices import device_named
from serrate.objectives import objective_of
from serrate.serving.deltas import apply_delta, write_delta
from serrate.serving.folder import FULL_BITS
from serrate.serving.graph import write_model_graph
from serrate.serving.list_graph import write_list_graph
from serrate.serving.scorers import Scorer
from serrate.serving.stored import StoredModel, all_tensors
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
    device: str = "cpu",
    exact: bool = False,
) -> StoredModel:
    """Write the new folder `out`, whole or not at all, and return the model that it stands for.

    `since` is a run or an export, and then any deltas that have been applied to it.
    `without_users` is a file or a frame of users whom a recommender is to hold nothing of.
    An export suits every device. With a `device` other than the CPU, it is tried there first.
    With `exact`, a large catalogue gets no approximate index.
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
    if device_named(device).type != "cpu":
        _require_same_outputs(model, trust_code, device)
    with output(out) as draft:
        if base is None and not exact:
            draft.mkdir()
            for note in objective_of(model.spec).export(Scorer(model, trust_code), draft):
                print(note, flush=True)
        if base is not None:
            write_delta(base, model, draft)
        elif format is None:
            model.write(draft)
        elif not model.spec.traceable:
            model.write(draft, write_list_graph(Scorer(model, trust_code), format, draft))
        else:
            model.write(draft, write_model_graph(model, format, draft, trust_code))
        for each in filter(None, (model, base)):
            each.check()  # What was read is what was verified.
    return model


def _require_same_outputs(model: StoredModel, trust_code: bool, device: str) -> None:
    row = model.encoder.encode_arrays([dict.fromkeys(model.encoder.inputs)])
    here, there = (Scorer(model, trust_code, each).outputs(row)[0] for each in ("cpu", device))
    if not there.allclose(here, rtol=1e-2, atol=1e-3, equal_nan=True):
        raise SerrateError(
            f"a row scores {there.tolist()} on {device}, and {here.tolist()} on the CPU. Serve this"
            " model on the CPU, and report the fault with the output of `make gpu-check`."
        )
