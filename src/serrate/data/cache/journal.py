"""Files that only grow, and marks to which they can be cut back after a kill."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


class Journal:
    """Opening one goes back to the last mark that the files bear out, or else removes them.

    Nothing is flushed for a mark: one whose bytes never reached the disk is just passed over.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._marks = folder, folder / "marks.jsonl"
        folder.mkdir(parents=True, exist_ok=True)
        found = {path.name: path.stat().st_size for path in folder.iterdir()}
        self.sizes: dict[str, int] = {}
        self.facts: dict[str, Any] = {}  # Those of that mark.
        lines = self._marks.read_bytes().splitlines() if self._marks.exists() else []
        for line in reversed(lines):
            with suppress(ValueError):  # A kill may cut the last line short.
                sizes, facts = json.loads(line)
                if all(found.get(name, -1) >= size for name, size in sizes.items()):
                    self.sizes, self.facts = sizes, facts
                    break
        for name in found:
            if name in self.sizes:
                os.truncate(folder / name, self.sizes[name])
            else:
                (folder / name).unlink()
        if self.facts:
            self.mark(self.facts)

    def append(self, name: str, array: NDArray[Any], start: int | None = None) -> None:
        """Add to a file, or replace all of it from byte `start` on."""
        with (self.folder / name).open("ab") as file:
            if start is not None and start != self.sizes.get(name, 0):
                self.sizes[name] = file.truncate(start)
            self.sizes[name] = self.sizes.get(name, 0) + file.write(array.view("u1").data)

    def mark(self, facts: Mapping[str, Any]) -> None:
        with self._marks.open("a", encoding="utf-8") as file:
            file.write(json.dumps([self.sizes, facts]) + "\n")
