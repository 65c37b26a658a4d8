"""A `torch.export` program, which any Python with torch runs an operator at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from serrate.export.formats import Graph, Names


def write(program: ExportedProgram, path: Path, names: Names) -> None:
    # They would be pickled, and may be a user's data.
    program.example_inputs = None
    with path.open("wb") as file:  # Given a path, torch insists on its own suffix.
        torch.export.save(program, file)


def load(path: Path) -> Graph:
    with path.open("rb") as file:
        program = torch.export.load(file)
    module, structure = program.module(), program.call_spec.in_spec

    def run(leaves: Sequence[Any]) -> list[Tensor]:
        arguments, _ = pytree.tree_unflatten(leaves, structure)
        return [leaf for leaf in pytree.tree_leaves(module(*arguments)) if isinstance(leaf, Tensor)]

    return run
