"""The model folder, which is `model/` in a run and the whole of an export.

    manifest.json            the model's description, its tables' bits, its fingerprint, its graph,
                             and a checksum of itself and of each other file
    weights.safetensors      its state_dict
    encoder.json             how raw values become ids and numbers
    encoder.safetensors      its vocabularies
    model.py                 only for a user's own class
    model.onnx, ...          only in an export with a graph

Every later release must open version 1: add fields, but never change what one means.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import warn

from serrate.checkpoint.files import digest, stream_tensors
from serrate.data.encoder import Encoder
from serrate.errors import SerrateError
from serrate.serving.pinning import Checksums, Pinned, has_zeros
from serrate.storage import damaged, read_record

VERSION = 2
MANIFEST, WEIGHTS, CODE, DELTA = "manifest.json", "weights.safetensors", "model.py", "delta.json"
IN_RUN = "model"
_ENCODER = "encoder.json", "encoder.safetensors"
_PAGE = 4096  # bytes
FULL_BITS = 32  # Tables as they were trained.


@dataclass(frozen=True)
class ModelFolder:
    """What its manifest says. Checking it needs no torch, and runs none of its code."""

    source: Path
    manifest: Mapping[str, Any]
    checksums: Checksums
    graph: str | None  # its format

    @staticmethod
    def find(run_or_export: str | os.PathLike[str]) -> "ModelFolder":
        source = _model_folder(Path(run_or_export).absolute())
        manifest = read_record(source / MANIFEST, "model", VERSION)
        try:
            *_, graph = (manifest[key] for key in ("model", "fingerprint", "bits", "graph"))
            format = str(graph["format"]) if graph else None
            return ModelFolder(source, manifest, listed(source, manifest), format)
        except (KeyError, TypeError) as error:
            raise damaged(source / MANIFEST, error, "export again") from error

    def pin(self, verify: bool, copy: bool) -> tuple[Pinned, Encoder]:
        checksums, manifest = self.checksums, self.manifest
        files = Pinned(self.source, checksums if verify else dict.fromkeys(checksums), copy)
        with files.named() as folder:
            if verify and "files" not in manifest and manifest["bits"] == FULL_BITS:
                _require_fingerprint(folder, manifest, folder / CODE if CODE in checksums else None)
            elif verify and "files" not in manifest:
                _look_for_lost_writes(folder, self.source)
            return files, Encoder.load(folder)


def listed(folder: Path, manifest: Mapping[str, Any]) -> Checksums:
    """The model's files. The first release listed none, and so recorded no checksums."""
    if "files" in manifest:
        return dict(manifest["files"])
    names = [WEIGHTS, *_ENCODER, CODE]
    if graph := manifest.get("graph"):
        names += [graph["file"], f"{graph['file']}.data"]
    return {name: None for name in names if name in _ENCODER or (folder / name).exists()}


def _require_fingerprint(folder: Path, manifest: Mapping[str, Any], code: Path | None) -> None:
    """Without checksums, the digest of an unquantized model still covers all but its graph."""
    schema = read_record(folder / _ENCODER[0], "encoder", 1)
    del schema["format"], schema["version"]
    source = code.read_bytes().hex() if code and code.exists() else None
    record = [manifest["model"], schema, source]
    for form in (record, json.loads(json.dumps(record), object_pairs_hook=_without_later_fields)):
        tensors = {
            f"{part}/{name}": stream
            for part in ("weights", "encoder")
            for name, stream in stream_tensors(folder / f"{part}.safetensors").items()
        }
        if digest(form, tensors) == manifest["fingerprint"]:
            return
    _require_no_gap_in_vocabularies(folder)
    Encoder.load(folder)  # It may be able to say what is wrong.
    others = ", ".join([*_ENCODER, *[CODE] * bool(code)])
    cause = f"or else {others} or {MANIFEST} is: together they do not match their fingerprint"
    raise damaged(folder / WEIGHTS, cause, "export again")


def _look_for_lost_writes(folder: Path, source: Path) -> None:
    """All that can be done for a quantized model without checksums."""
    _require_no_gap_in_vocabularies(folder)
    weights = stream_tensors(folder / WEIGHTS)
    # An id map's free slots are zeros. A user's own weights may be, so this is no error.
    if not any(".id_map." in name for name in weights) and has_zeros(folder / WEIGHTS, _PAGE):
        warn(
            f"{source / WEIGHTS} may be damaged: it has no checksum, and holds {_PAGE:,} zero bytes"
            " in a row. Export its run again.",
            stacklevel=1,
        )


def _require_no_gap_in_vocabularies(folder: Path) -> None:
    if has_zeros(path := folder / _ENCODER[1], _PAGE):
        raise damaged(path, f"it holds {_PAGE:,} zero bytes in a row", "export again")


def _without_later_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Exporting added these to a model that predated them, and kept its fingerprint."""
    later = ("dynamic", None), ("eviction", "lru"), ("respelled", False)
    return dict(pair for pair in pairs if pair not in later)


def _model_folder(path: Path) -> Path:
    for folder in (path, path / IN_RUN):
        if (folder / MANIFEST).is_file():
            return folder
    if (path / DELTA).is_file():
        raise SerrateError(
            f"{path} is a delta, not a whole model. Load its base, and apply it with"
            " Predictor.apply or serrate serve --deltas."
        )
    if not path.is_dir():
        raise SerrateError(f"there is no folder {path}. Give a run, or an export of one.")
    raise SerrateError(
        f"{path} holds no trained model. Give a finished run (`serrate train --resume` finishes an"
        " interrupted one), or an export of one. To serve versions, name their folders 1, 2, 3, ..."
    )
