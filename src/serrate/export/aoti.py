"""Machine code from AOTInductor, for the processor and the torch release that compiled it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch._inductor.exc import InvalidCxxCompiler
from torch.export import ExportedProgram

from serrate.errors import SerrateError
from serrate.export.formats import Graph, Names


def write(program: ExportedProgram, path: Path, names: Names) -> None:
    if path.suffix != ".pt2":
        raise SerrateError(f"torch loads such a package only from a .pt2 file. Rename {path.name}.")
    try:
        aoti_compile_and_package(program, package_path=str(path))
    except InvalidCxxCompiler as error:
        raise SerrateError(
            "the aoti format needs a C++ compiler. Install g++, or name yours in $CXX."
        ) from error


def load(path: Path) -> Graph:
    # The package's own `__call__` parses its signature every time, which outlasts a small model.
    loader = aoti_load_package(str(path)).loader

    def run(leaves: Sequence[Any]) -> list[Tensor]:
        outputs = loader.run([leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)])
        return [output for output in outputs if isinstance(output, Tensor)]

    return run
