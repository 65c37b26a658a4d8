"""A `torch.export` program, which any Python with torch runs an operator at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils.dlpack import from_dlpack

from serrate.export.formats import Graph, Names, tensors_among
from serrate.torch_private import pytree


def write(program: ExportedProgram, path: Path, names: Names) -> None:
    # They would be pickled, and may be a user's data.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    for tensors in (program.state_dict, program.constants):
        tensors.update({name: _on_own_storage(value) for name, value in tensors.items()})
    with path.open("wb") as file:  # Given a path, torch insists on its own suffix.
        torch.export.save(program, file)


def _on_own_storage(value: Any) -> Any:
    """The same memory. For a view, such as a mapped weight, torch would save all that it views."""
    if not (isinstance(value, Tensor) and value.is_contiguous()):
        return value
    alone = from_dlpack(value.detach()) if value.numel() else value.detach().clone()
    return nn.Parameter(alone, value.requires_grad) if isinstance(value, nn.Parameter) else alone


def load(path: Path) -> Graph:
    with path.open("rb") as file:
        program = torch.export.load(file)
    module, structure = program.module(), program.call_spec.in_spec

    def run(leaves: Sequence[Any]) -> list[Tensor]:
        arguments, _ = pytree.tree_unflatten(leaves, structure)
        return tensors_among(pytree.tree_leaves(module(*arguments)))

    return run
