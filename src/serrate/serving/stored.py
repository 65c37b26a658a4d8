"""A model with its encoder and its weights, read from a model folder or written as one."""

import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from serrate.checkpoint.files import digest, read_tensors, write_tensors
from serrate.data.encoder import Encoder
from serrate.embedding import quantize
from serrate.errors import SerrateError
from serrate.models.base import Spec
from serrate.objectives import read_spec
from serrate.serving.folder import (
    CODE,
    FULL_BITS,
    IN_RUN,
    MANIFEST,
    VERSION,
    WEIGHTS,
    ModelFolder,
    listed,
)
from serrate.serving.pinning import Pinned, checksums_of
from serrate.storage import atomic, draft_of, read_record, write_record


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
        found = ModelFolder.find(run_or_export)
        fingerprint, bits = found.manifest["fingerprint"], found.manifest["bits"]
        spec = read_spec(found.manifest["model"])
        files, encoder = found.pin(verify, copy)
        with files.named() as folder:
            weights = read_tensors(folder / WEIGHTS)
        code = None if _user_file(spec) is None else folder / CODE
        graph = (found.graph, folder) if found.graph else None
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
        ours = {MANIFEST, *listed(folder, read_record(folder / MANIFEST, "model", VERSION))}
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


def _user_file(spec: Spec) -> str | None:
    source = spec.model.rpartition(":")[0]
    return source if source.endswith(".py") else None
