"""Machine code from AOTInductor, for the processor and the torch release that compiled it."""

from pathlib import Path

from torch.export import ExportedProgram

from serrate.errors import SerrateError
from serrate.export.formats import Graph, Names, tensors_among
from serrate.torch_private import inductor


def write(program: ExportedProgram, path: Path, names: Names) -> None:
    if path.suffix != ".pt2":
        raise SerrateError(f"torch loads such a package only from a .pt2 file. Rename {path.name}.")
    try:
        inductor().aoti_compile_and_package(program, package_path=str(path))
    except inductor().exc.InvalidCxxCompiler as error:
        raise SerrateError(
            "the aoti format needs a C++ compiler. Install g++, or name yours in $CXX."
        ) from error


def load(path: Path) -> Graph:
    # The package's own `__call__` parses its signature every time, which outlasts a small model.
    run = inductor().aoti_load_package(str(path)).loader.run
    return lambda leaves: tensors_among(run([leaf.contiguous() for leaf in tensors_among(leaves)]))
