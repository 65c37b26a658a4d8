"""Texts, as the vectors that a sentence-transformers model makes of them."""

import hashlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from serrate.checkpoint.files import digest, read_tensors, write_tensors
from serrate.data.features.feature import JSON_SCALAR, Description, Feature, Record
from serrate.data.features.plan import Plan, Settings
from serrate.data.features.sample import Guess, Sample
from serrate.data.features.vector import Vector
from serrate.data.values.cells import BLANKS, Notation, respell, text_of
from serrate.data.values.columns import Column, Singles, as_texts, is_list, plain
from serrate.errors import SerrateError
from serrate.storage import atomic, cache_home

_PROBE, _PROBED = "A red wool coat, size 12.", 8
_LOCK = threading.Lock()  # Chunks are parsed on several threads, and a model uses all the cores.


@dataclass
class Text(Vector):
    """A cell is a text, or the vector that was made of one. Only a new text loads the model."""

    model: str = ""  # A name on the hub, or a folder.
    probe: list[float] = field(default_factory=list)  # Of one text's vector, to know the model by.

    role, section = "text", "texts"
    keys, guesses_settings = frozenset(), False
    json_schema: ClassVar[Record] = JSON_SCALAR | {"description": "A text."}

    @classmethod
    def by_type(cls, sample: Sample) -> None:
        """It is never guessed, since it may download a model."""

    @classmethod
    def assume(cls, sample: Sample) -> Guess:
        if sample.nested:
            raise SerrateError(
                f"Column {sample.name!r} holds {sample.typed.type}, not text. Join its words, or"
                " leave it out of --text."
            )
        return Guess(cls.role)

    @classmethod
    def plan(cls, name: str, settings: Settings, plan: Plan) -> list[Self]:
        model = plan.data["text_model"]
        if (folder := Path(model).expanduser()).is_dir():
            model = str(folder.resolve())
        probe = _load(model)[1]
        return [cls(name, len(probe), model=model, probe=probe[:_PROBED].tolist())]

    def read(self, column: Column, notation: Notation) -> Singles:
        if is_list((column := plain(column)).type):
            return super().read(column, notation)
        texts = as_texts(column).cast(pa.large_binary())  # Parquet's may not be valid UTF-8.
        coded = pc.dictionary_encode(texts, null_encoding="encode")
        return np.asarray(
            self._embed(coded.dictionary.to_pylist(), keep=True)[coded.indices.to_numpy()]
        )

    def parse_records(self, records: Sequence[Record]) -> Singles:
        """Their texts are not kept, or a server's requests would fill the disk."""
        cells = [record[self.name] for record in records]
        ready = np.array([isinstance(cell, list | tuple | np.ndarray) for cell in cells], np.bool_)
        vectors = np.empty((len(records), self.width), np.float32)
        vectors[ready] = super().parse_records([*compress(records, ready)])
        vectors[~ready] = self._embed([*compress(cells, ~ready)], keep=False)
        return vectors

    def _embed(self, cells: list[Any], keep: bool) -> Singles:
        texts = [respell(text_of(cell)).strip(BLANKS) for cell in cells]
        keys = {text: hashlib.sha256(text.encode()).digest() for text in texts if text}
        found = {"": np.full(self.width, np.nan, np.float32)}
        if keys:
            folder = cache_home() / "texts" / digest([self.model, self.probe], {})
            with _LOCK:
                known = _known(folder)
                if new := [text for text, key in keys.items() if key not in known]:
                    vectors = self._encode(new)
                    found |= zip(new, vectors, strict=True)
                    if keep:
                        _keep(folder, [keys[text] for text in new], vectors)
            found |= {text: known[key] for text, key in keys.items() if text not in found}
        return np.array([found[text] for text in texts], np.float32).reshape(-1, self.width)

    def _encode(self, texts: list[str]) -> Singles:
        model, probe = _load(self.model)
        if len(probe) != self.width or not np.allclose(probe[:_PROBED], self.probe, atol=1e-3):
            raise SerrateError(
                f"The text model {self.model} is not the one that column {self.name!r} was trained"
                " with. Put that one back, or train again."
            )
        return np.asarray(model.encode(texts, show_progress_bar=False), np.float32)

    def describe(self, features: Sequence[Feature]) -> list[Description]:
        details = [f"{self.width:,} numbers from {self.model}"]
        return [Description(self.name, self.role, details, None, self.name)]


@cache
def _load(name: str) -> tuple[Any, Singles]:
    """A model, and its vector for the probe."""
    try:
        import torch
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise SerrateError(
            f"New texts need sentence-transformers ({error}). Run: pip install 'serrate[text]'"
        ) from error
    try:
        with torch.random.fork_rng([]):
            model = SentenceTransformer(name, device="cpu", trust_remote_code=False)
        return model, np.asarray(model.encode(_PROBE, show_progress_bar=False), np.float32)
    except Exception as error:  # The hub, its client and each kind of model raise their own.
        cause = str(error).strip().partition("\n")[0]
        raise SerrateError(
            f"The text model {name} cannot be loaded ({cause}). It must be on the hub or in a"
            " folder, and have no code of its own. In training, name it with --text-model."
        ) from error


@cache
def _known(folder: Path) -> dict[bytes, Singles]:
    """The vectors on disk, by their texts' digests."""
    known: dict[bytes, Singles] = {}
    for path in folder.glob("[!.]*.safetensors"):
        with suppress(OSError, SerrateError, KeyError):  # What is damaged is encoded again.
            part = read_tensors(path, "numpy")
            if path.stem == digest(None, part):
                known |= zip(map(bytes, part["keys"]), part["vectors"], strict=True)
    return known


def _keep(folder: Path, keys: list[bytes], vectors: Singles) -> None:
    _known(folder).update(zip(keys, vectors, strict=True))
    digests = np.frombuffer(bytearray().join(keys), np.uint8).reshape(len(keys), -1)
    part: dict[str, Any] = {"keys": digests, "vectors": vectors}
    path = folder / f"{digest(None, part)}.safetensors"
    with suppress(OSError, SerrateError), atomic(path) as draft:  # The file only saves time.
        write_tensors(draft, part)
