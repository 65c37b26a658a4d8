"""A stored model in use, whatever it was trained for."""

import copy
import logging
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from serrate.data.encoder import Encoder
from serrate.models.base import Spec
from serrate.objectives import objective_of
from serrate.serving.deltas import apply_delta
from serrate.serving.scorers import Scorer, scorer_for
from serrate.serving.stored import StoredModel

if TYPE_CHECKING:
    from serrate.data.events.reading import Update
    from serrate.data.settings import Reading


class ServedModel:
    """Holds the version that answers, and moves to the next. Any number of threads may share it."""

    def __init__(self, stored: StoredModel, trust_code: bool = False, device: str = "cpu") -> None:
        self.objective = objective_of(stored.spec)
        self.runner = scorer_for(stored, trust_code, device)  # Read once a call, replaced whole.
        self._applying = threading.Lock()
        self._update: Update | None = None
        self.given: dict[str, tuple[Any, object]] = {}  # `load`'s files and stamps, for a server

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        users: Any = None,
        items: Any = None,
        history: Any = None,
        trust_code: bool = False,
        verify: bool = True,
        device: str = "cpu",
    ) -> Self:
        """Open a run or an export, checking every byte as it makes the copy that it maps.

        Without `verify`, the folder's own files are mapped, and only the rows in use are read.

        Without `trust_code`, nothing that the folder chooses is run: a pt2 or AOTInductor graph is
        passed over for the weights beside it, and a user's own class needs an ONNX graph.
        `users`, `items` and `history` go to `use`. On a `device` other than the CPU, the weights
        are used and not a graph; answers still come back in host memory.
        """
        model = cls(StoredModel.open(folder, verify, copy=verify), trust_code, device)
        return model._using(users=users, items=items, history=history)

    def _using(self, **given: Any) -> Self:
        self.given = {name: (files, at) for name, files in given.items() if (at := stamp_of(files))}
        self.use(**given)
        return self

    @property
    def encoder(self) -> Encoder:
        return self.runner.encoder

    @property
    def spec(self) -> Spec:
        return self.runner.spec

    @property
    def fingerprint(self) -> str:
        """Names the model in use. It changes with each delta."""
        return self.runner.fingerprint

    @property
    def format(self) -> str:
        """What does the scoring: "safetensors", which is Serrate's own kernels, or a graph."""
        return self.runner.format

    def apply(self, delta: str | os.PathLike[str]) -> None:
        """Move to the model that `serrate export --since` described, or raise and stay as before.

        Each call in progress finishes on the model that it began with.
        """
        with self._applying:
            stored = apply_delta(self.runner.stored, Path(delta))
            scorer = scorer_for(stored, self.runner.trust_code, str(self.runner.device))
            self._move_to(scorer, self._update)

    def use(
        self,
        *,
        users: Any = None,
        items: Any = None,
        history: Any = None,
        reading: "Reading | None" = None,
    ) -> None:
        """Add or replace rows of the side tables, and take histories from other events.

        Each is a path, a glob or a frame, or a list of them. It takes the place of what an earlier
        call gave for the same argument, and stays in force when a delta is applied.
        """
        given = {"users": users, "items": items, "history": history}
        if not (given := {name: files for name, files in given.items() if files is not None}):
            return
        with self._applying:
            update = self.objective.updates()(
                self.runner.stored_encoder, given, reading, self._update
            )
            self._move_to(copy.copy(self.runner), update)
        for note in update.notes:
            logging.getLogger("serrate").warning(note)

    def _move_to(self, scorer: Scorer, update: "Update | None") -> None:
        if update:
            scorer.encoder = update.apply(scorer.stored.encoder)
        for route in self.objective.routes:
            route.warm_up(scorer)
        self.runner, self._update = scorer, update


def stamp_of(files: Any) -> object:
    """What changes when some paths' files do. None for anything else, such as a frame."""
    paths = files if isinstance(files, list | tuple) else [files]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return None
    from serrate.data.sources import expand

    found: Any = expand(paths)
    return [(file.path, file.stamp()) for file in found]
