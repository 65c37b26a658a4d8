"""The difference between two models, as a folder of `delta.json` and `changes.safetensors`.

Every tensor, be it a table, a vocabulary, an id map or a dense weight, is treated alike:

    new = concat(base[:kept[name]], changes["tail/" + name])
    new[changes["rows/" + name]] = changes["values/" + name]

so rows past `kept` are dropped. A tensor that is sent whole has `kept` 0, and one that has not
changed has no entry in `changes`.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from serrate.checkpoint.files import Stream, bytes_of, digest, read_tensors, write_tensors
from serrate.data.encoder import Encoder
from serrate.errors import SerrateError
from serrate.kernels.memory import allocate
from serrate.objectives import read_spec
from serrate.serving.folder import DELTA
from serrate.serving.pinning import Pinned, checksums_of, shared
from serrate.serving.stored import StoredModel, all_tensors
from serrate.storage import damaged, read_record, write_record

VERSION = 1
CHANGES = "changes.safetensors"


def write_delta(base: StoredModel, model: StoredModel, folder: Path) -> None:
    """Fill a folder that nobody reads yet with what turns `base` into `model`."""
    _require_same_service(base, model)
    schema, arrays = model.encoder.state()
    olds = all_tensors(base.weights, base.encoder.state()[1])
    kept, changes = {}, dict[str, Tensor]()
    for name, new in all_tensors(model.weights, arrays).items():
        kept[name], parts = _difference(olds.get(name), new)
        changes |= {f"{part}/{name}": tensor for part, tensor in parts.items()}
    fields = {
        "base": base.fingerprint,
        "fingerprint": model.fingerprint,
        "bits": model.bits,
        "model": model.spec.to_json(),
        "encoder": schema,
        "kept": kept,
    }
    folder.mkdir()
    write_tensors(folder / CHANGES, changes)
    checked = {"checksum": digest(fields, changes), "delta": fields, "files": checksums_of(folder)}
    write_record(folder / DELTA, "delta", VERSION, checked, sealed=True)


def read_delta(folder: Path) -> dict[str, Any]:
    if not (folder / DELTA).is_file():
        raise SerrateError(f"{folder} is not a delta. Make one with serrate export --since.")
    return read_record(folder / DELTA, "delta", VERSION)


def apply_delta(base: StoredModel, folder: Path) -> StoredModel:
    """The model that the delta leads to. `base` is left as it is, and shares what is unchanged."""
    record = read_delta(folder)
    fields = record.get("delta", {})
    start, end, bits = (fields.get(key) for key in ("base", "fingerprint", "bits"))
    if start != base.fingerprint:
        fix = "Apply the deltas that come before it, in order, to the export that they start from."
        raise SerrateError(
            f"delta {folder} turns model {start} ({bits} bits) into {end}, but this is model"
            f" {base.fingerprint} ({base.bits} bits). "
            + ("It has been applied." if end == base.fingerprint else fix)
        )
    files = Pinned(folder, record.get("files", {CHANGES: None}), copy=True)
    with files.named() as copy:
        changes = read_tensors(copy / CHANGES)
    if "files" not in record and digest(fields, changes) != record.get("checksum"):
        raise damaged(
            folder / CHANGES, f"it does not match the checksum in {DELTA}", "export again"
        )
    base.check()
    olds = all_tensors(base.weights, base.encoder.state()[1])
    parts: dict[str, dict[str, Tensor]] = {"weights": {}, "encoder": {}}
    for name, kept in fields["kept"].items():
        part, _, key = name.partition("/")
        patch = [changes.get(f"{kind}/{name}") for kind in ("rows", "values", "tail")]
        new = _patched(olds.get(name), kept, *patch)
        parts[part][key] = shared(new) if any(each is not None for each in patch) else new
    files.check()
    arrays = {name: tensor.numpy() for name, tensor in parts["encoder"].items()}
    spec = read_spec(fields["model"])
    encoder = Encoder.from_state(fields["encoder"], arrays)
    model = StoredModel(spec, encoder, parts["weights"], end, bits, base.code, files=base.files)
    _require_same_service(base, model)
    return model


def _require_same_service(base: StoredModel, model: StoredModel) -> None:
    """A delta may change numbers, but neither the code that runs nor what callers send and get."""

    def traits(each: StoredModel) -> dict[str, object]:
        return {
            "model": (each.spec.objective, each.spec.model, each.code and each.code.read_bytes()),
            "columns": each.encoder.inputs,
            **each.spec.promises,
            "bits": each.bits,
        }

    theirs = traits(base)
    if differing := [name for name, ours in traits(model).items() if ours != theirs.get(name)]:
        raise SerrateError(
            f"a delta cannot change the {' or the '.join(differing)} of its base. Export the whole"
            " model, without --since."
        )


def _difference(old: Tensor | None, new: Tensor) -> tuple[int, dict[str, Tensor]]:
    whole = 0, {"tail": new}
    if old is None or not (old.dim() and new.dim() and old.numel() and new.numel()):
        return whole
    if (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:]):
        return whole
    kept, size = min(len(old), len(new)), math.prod(new.shape[1:]) * new.itemsize
    # As bytes, so that a NaN equals itself and -0.0 differs from 0.0.
    olds, news = (map(bytes_of, Stream.of(tensor[:kept]).blocks) for tensor in (old, new))
    changed = [np.not_equal(a, b).reshape(-1, size).any(1) for a, b in zip(olds, news, strict=True)]
    rows = torch.from_numpy(np.concatenate(changed)).nonzero()[:, 0]
    if len(rows) * (size + rows.itemsize) >= kept * size:
        return whole
    parts = {"rows": rows, "values": new[rows], "tail": new[kept:]}
    return kept, {kind: part for kind, part in parts.items() if len(part)}


def _patched(
    old: Tensor | None, kept: int, rows: Tensor | None, values: Tensor | None, tail: Tensor | None
) -> Tensor:
    if old is None or not kept:
        assert tail is not None
        return tail.clone()  # The delta's file may then be deleted or written over.
    if rows is None and tail is None:
        return old[:kept]
    tail = old[:0] if tail is None else tail
    new = allocate((kept + len(tail), *old.shape[1:]), old.dtype, old.device)
    new[:kept], new[kept:] = old[:kept], tail
    if rows is not None and values is not None:
        new[rows] = values
    return new
