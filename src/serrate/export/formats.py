"""The graph formats. Each is a module of this package with a `write` and a `load`."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from serrate.errors import SerrateError

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Graph = Callable[[Sequence[Any]], Sequence[Tensor]]
"""A loaded graph: the leaves of a module's arguments in, the tensors of its result out."""


class Names(NamedTuple):
    """Of the tensors that go in and come out, for a format that is fed by name."""

    inputs: Sequence[str]
    outputs: Sequence[str]


class Files(Protocol):
    def write(self, program: "ExportedProgram", path: Path, names: Names) -> None: ...
    def load(self, path: Path) -> Graph: ...


class Format(NamedTuple):
    module: str
    file: str  # in a model folder
    runs_code: bool  # when loaded
    packages: tuple[str, ...] = ()  # the first is all that loading needs

    def files(self) -> Files:
        files: Any = import_module(self.module)
        return files  # type: ignore[no-any-return]

    @property
    def can_load(self) -> bool:
        return all(map(find_spec, self.packages[:1]))


FORMATS = {
    "pt2": Format("serrate.export.pt2", "model.pt2", True),
    "onnx": Format("serrate.export.onnx", "model.onnx", False, ("onnxruntime", "onnxscript")),
    "aoti": Format("serrate.export.aoti", "model.aoti.pt2", True),
}


def tensors_among(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def writable_format(name: str) -> Format:
    if name not in FORMATS:
        raise SerrateError(f"there is no format {name!r}. Choose from {', '.join(FORMATS)}.")
    if not all(map(find_spec, FORMATS[name].packages)):
        raise SerrateError(f"the {name} format needs an extra: pip install 'serrate[{name}]'.")
    return FORMATS[name]
