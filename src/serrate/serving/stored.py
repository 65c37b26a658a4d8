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
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from warnings import warn

import torch
from torch import Tensor, nn

from serrate.checkpoint.files import digest, read_tensors, stream_tensors, write_tensors
from serrate.data.encoder import Encoder
from serrate.embedding import quantize
from serrate.errors import SerrateError
from serrate.models.base import Spec
from serrate.objectives import read_spec
from serrate.serving.pinning import Checksums, Pinned, checksums_of, has_zeros
from serrate.storage import atomic, damaged, draft_of, read_record, write_record

VERSION = 2
MANIFEST, WEIGHTS, CODE, DELTA = "manifest.json", "weights.safetensors", "model.py", "delta.json"
IN_RUN = "model"
_ENCODER = "encoder.json", "encoder.safetensors"
_PAGE = 4096  # bytes
FULL_BITS = 32  # Tables as they were trained.


@dataclass(frozen=True)
class StoredModel:
    """Two of these with one `fingerprint` hold the same encoder and the same weights."""

    spec: Spec
    encoder: Encoder
    weights: Mapping[str, Tensor]
    fingerprint: str
    bits: int = FULL_BITS
    code: Path | None = None  # the file that defines a user's class
    graph: tuple[str, Path] | None = None  # its format, and the folder that holds it
    files: Pinned | None = None  # what its weights are views of

    @staticmethod
    def of(
        spec: Spec, encoder: Encoder, weights: Mapping[str, Tensor], folder: Path = Path()
    ) -> "StoredModel":
        """A model that has just been trained. A user's file is looked for in `folder`."""
        schema, arrays = encoder.state()
        file = _user_file(spec)
        code = None if file is None else folder / file
        source = None if code is None else code.read_bytes().hex()
        fingerprint = digest([spec.to_json(), schema, source], all_tensors(weights, arrays))
        return StoredModel(spec, encoder, weights, fingerprint, code=code)

    @staticmethod
    def open(
        run_or_export: str | os.PathLike[str], verify: bool = True, copy: bool = False
    ) -> "StoredModel":
        """Check a folder and map its weights, or those of a `copy`. This runs none of its code."""
        source = _model_folder(Path(run_or_export).absolute())
        manifest = read_record(source / MANIFEST, "model", VERSION)
        try:
            spec = read_spec(manifest["model"])
            fingerprint, bits, graph = manifest["fingerprint"], manifest["bits"], manifest["graph"]
            format, checksums = graph and str(graph["format"]), _listed(source, manifest)
        except (KeyError, TypeError) as error:
            raise damaged(source / MANIFEST, error, "export again") from error
        files = Pinned(source, checksums if verify else dict.fromkeys(checksums), copy)
        with files.named() as folder:
            code = None if _user_file(spec) is None else folder / CODE
            weights = read_tensors(folder / WEIGHTS)
            if verify and "files" not in manifest and bits == FULL_BITS:
                _require_fingerprint(folder, manifest, code)
            elif verify and "files" not in manifest:
                _look_for_lost_writes(folder, source, weights)
            encoder = Encoder.load(folder)
        graph = (format, folder) if format else None
        return StoredModel(spec, encoder, weights, fingerprint, bits, code, graph, files)

    def check(self) -> None:
        """Raise if its files are used in place, and have been written over since it was opened."""
        if self.files:
            self.files.check()

    def build(self, trust_code: bool = False) -> nn.Module:
        """The model, in eval mode, on these very weights and not on copies."""
        spec = self.spec
        if spec.runs_user_code and not trust_code:
            raise SerrateError(
                f"this model is the class {spec.model!r}, and loading it runs that code. If you"
                " trust whoever made the folder, pass --trust-code (in Python, trust_code=True)."
                " Once exported as ONNX, it loads without."
            )
        if self.code is not None:
            spec = replace(spec, model=f"{self.code}:{spec.model.rpartition(':')[2]}")
        with torch.random.fork_rng([]):  # Initial weights are drawn only to be replaced.
            model = spec.build("meta")
        if self.bits != FULL_BITS:
            model = quantize(model, self.bits)
        try:
            model.load_state_dict(self.weights, assign=True)
        except (RuntimeError, SerrateError) as error:
            raise SerrateError(
                f"the stored weights do not fit the model {self.spec.model!r}. Restore the folder,"
                f" or the model's code, from a copy. {error}"
            ) from error
        return model.eval().requires_grad_(False)

    def with_bits(self, bits: int | None, trust_code: bool = False) -> "StoredModel":
        """This model with its tables quantized. None leaves them as they are."""
        if bits in (None, self.bits):
            return self
        if self.bits != FULL_BITS:
            raise SerrateError(
                f"this model's tables are in {self.bits} bits already. Export the run it came from."
            )
        assert bits is not None
        weights = quantize(self.build(trust_code), bits).state_dict()
        fingerprint = digest([self.fingerprint, bits], {})
        return replace(self, weights=weights, fingerprint=fingerprint, bits=bits, graph=None)

    def write(self, folder: Path, graph: Mapping[str, Any] | None = None) -> None:
        """Fill a folder that nobody reads yet. `graph` describes one that is already in it."""
        folder.mkdir(exist_ok=True)
        write_tensors(folder / WEIGHTS, self.weights)
        self.encoder.save(folder)
        if self.code is not None:
            shutil.copyfile(self.code, folder / CODE)
        fields = {"fingerprint": self.fingerprint, "bits": self.bits, "graph": graph}
        fields |= {"model": self.spec.to_json(), "files": checksums_of(folder)}
        write_record(folder / MANIFEST, "model", self.encoder.version, fields, sealed=True)


def save_model(run: Path, spec: Spec, encoder: Encoder, weights: Mapping[str, Tensor]) -> None:
    """Store a run's model in place of any older one. A user's file is looked for in the run."""
    target = (run / IN_RUN).resolve()
    require_only_model(target)
    # The older model moves to a draft's name, and so is deleted, just as the new one takes its own.
    older = draft_of(target)
    with atomic(target) as draft:
        StoredModel.of(spec, encoder, weights, run).write(draft)
        if target.exists():
            target.rename(older)
    shutil.rmtree(older, ignore_errors=True)


def require_only_model(folder: Path) -> None:
    """Refuse to replace a folder that holds anything but a model's own files."""
    ours = set()
    if (folder / MANIFEST).exists():
        ours = {MANIFEST, *_listed(folder, read_record(folder / MANIFEST, "model", VERSION))}
    for path in folder.rglob("*"):
        made = path.is_dir() or path.parent.name == "__pycache__"
        if not made and path.relative_to(folder).as_posix() not in ours:
            raise SerrateError(
                f"the model belongs in {folder}, which holds {path.name}, a file that Serrate did"
                " not write. Move that away, then add --resume."
            )


def all_tensors(weights: Mapping[str, Tensor], arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """A model's weights and its encoder's arrays, under names that cannot clash."""
    tensors = {f"weights/{name}": tensor for name, tensor in weights.items()}
    with warnings.catch_warnings():  # They are only read, and a copy may not fit in memory.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return tensors | {f"encoder/{name}": torch.from_numpy(a) for name, a in arrays.items()}


def _listed(folder: Path, manifest: Mapping[str, Any]) -> Checksums:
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


def _look_for_lost_writes(folder: Path, source: Path, weights: Mapping[str, Tensor]) -> None:
    """All that can be done for a quantized model without checksums."""
    _require_no_gap_in_vocabularies(folder)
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


def _user_file(spec: Spec) -> str | None:
    source = spec.model.rpartition(":")[0]
    return source if source.endswith(".py") else None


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
