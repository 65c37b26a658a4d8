"""The one reader and writer of safetensors files. For NumPy arrays, it needs no torch.

The writer is our own, because the safetensors package holds whole tensors, refuses tied ones, and
keeps no checksums. This one holds a block of rows at a time, and returns a checksum for each.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from serrate.errors import SerrateError
from serrate.storage import damaged

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = "Tensor | NDArray[Any]"

BLOCK_BYTES = 4 << 20
_CACHE_LINE = 64

# From the name that torch and NumPy give a type, to the one that safetensors gives it.
DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "bool": "BOOL", "complex64": "C64",
}  # fmt: skip


class Stream(NamedTuple):
    """A tensor that is never whole in memory: `blocks` yields its rows, `block_rows` at a time."""

    shape: Sequence[int]
    dtype: Any
    block_rows: int
    blocks: Iterable[Array]

    @staticmethod
    def of(array: "Array | Stream") -> "Stream":
        if isinstance(array, Stream):
            return array
        rows = rows_per_block(array.shape, array.dtype)
        cuts = range(0, len(array), rows) if array.ndim else None
        blocks = [array] if cuts is None else (array[at : at + rows] for at in cuts)
        return Stream(array.shape, array.dtype, rows, blocks)

    @property
    def nbytes(self) -> int:
        return int(prod(self.shape) * self.dtype.itemsize)


class Piece(NamedTuple):
    """The part of a tensor that begins at index `start`, as it lies in a file."""

    file: str
    offset: int
    start: Sequence[int]
    size: Sequence[int]
    block_rows: int
    checksums: Sequence[int]


def write_tensors(
    path: Path, tensors: Mapping[str, "Array | Stream"]
) -> tuple[list[int], dict[str, Piece]]:
    """Write one file; return what `check_file` needs, and where each tensor went."""
    streams = {name: Stream.of(t) for name, t in tensors.items()}
    # Widest elements first, so that every tensor is aligned for whoever maps the file. Then sizes
    # that are whole cache lines, so that most tables and matrices start on one.
    order = {name: (-s.dtype.itemsize, s.nbytes % _CACHE_LINE > 0) for name, s in streams.items()}
    streams = {name: streams[name] for name in sorted(order, key=order.__getitem__)}
    entries, end = {}, 0
    for name, stream in streams.items():
        start, end, dtype = end, end + stream.nbytes, DTYPES[dtype_name(stream.dtype)]
        entries[name] = {"dtype": dtype, "shape": stream.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    header = len(text).to_bytes(8, "little") + text

    pieces = {}
    with path.open("wb") as file:
        file.write(header)
        for name, (shape, _, rows, blocks) in streams.items():
            offset, checksums = file.tell(), []
            for data in map(bytes_of, blocks):
                checksums.append(zlib.crc32(data))
                file.write(data)
            pieces[name] = Piece(path.name, offset, [0] * len(shape), shape, rows, checksums)
    return [len(header) + end, len(header), zlib.crc32(header)], pieces


def read_tensors(
    path: Path, framework: Literal["torch", "numpy"] = "torch", mapped: tuple[str, ...] = ()
) -> dict[str, Any]:
    """All of a file. Torch's tensors are views of it: pages load when read, and are shared.

    NumPy's are copies, but for read-only views of those whose names start as one in `mapped`.
    """
    with _opened(path, framework) as file:
        names = file.keys()
        views = _map_tensors(path, [name for name in names if name.startswith(mapped)])
        return {name: views[name] if name in views else file.get_tensor(name) for name in names}


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise damaged(path, error, "export again") from error


def _map_tensors(path: Path, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    if not names:
        return {}
    first, entries = _read_header(path)
    data, dtypes = np.asarray(np.memmap(path, mode="r"))[first:], {v: k for k, v in DTYPES.items()}

    def view(entry: Mapping[str, Any]) -> NDArray[Any]:
        own = data[slice(*entry["data_offsets"])]
        return own.view(dtypes[entry["dtype"]]).reshape(entry["shape"])

    return {name: view(entries[name]) for name in names}


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the tensors begin, and their entries."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return 8 + size, json.loads(file.read(size))


def stream_tensors(path: Path) -> dict[str, Stream]:
    """All of a file, in blocks of bytes that do not stay in memory. Types are given by name."""

    def blocks(start: int, end: int) -> Iterable[Array]:
        for at in range(start, end, BLOCK_BYTES):
            yield np.fromfile(path, np.uint8, min(BLOCK_BYTES, end - at), offset=first + at)

    with _opened(path, "numpy") as file:
        names, (first, entries) = file.keys(), _read_header(path)
    dtypes, found = {v: k for k, v in DTYPES.items()}, {name: entries[name] for name in names}
    return {
        name: Stream(entry["shape"], dtypes[entry["dtype"]], 0, blocks(*entry["data_offsets"]))
        for name, entry in found.items()
    }


def read_block(folder: Path, piece: Piece, number: int, block: Array) -> None:
    """Fill `block`, which is contiguous and on the host, and check it. Nothing is mapped."""
    path, data = folder / Path(piece.file).name, bytes_of(block)
    with path.open("rb") as file:
        file.seek(piece.offset + number * piece.block_rows * prod(piece.size[1:]) * block.itemsize)
        file.readinto(data)
    if zlib.crc32(data) != piece.checksums[number]:
        raise mismatched(path)


def check_file(path: Path, size: int, header_size: int, header_checksum: int) -> None:
    if not path.is_file():
        raise SerrateError(
            f"{path} is missing, so the saved state is damaged. Restore it from a copy, and save"
            " only to a folder that all hosts share."
        )
    with path.open("rb") as file:
        if path.stat().st_size != size or zlib.crc32(file.read(header_size)) != header_checksum:
            raise mismatched(path)


def mismatched(path: Path) -> SerrateError:
    return damaged(path, "it no longer matches its checksum", "use an earlier checkpoint")


def digest(record: object, tensors: Mapping[str, "Array | Stream"]) -> str:
    """Of JSON data and tensors, however they lie in a file. Stored fingerprints depend on it."""
    layout = {name: [f"torch.{dtype_name(t.dtype)}", list(t.shape)] for name, t in tensors.items()}
    hasher = hashlib.sha256(json.dumps([record, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        for block in Stream.of(tensors[name]).blocks:
            hasher.update(bytes_of(block))
    return hasher.hexdigest()[:32]


def rows_per_block(shape: Sequence[int], dtype: Any) -> int:
    return max(1, BLOCK_BYTES // max(1, int(prod(shape[1:]) * dtype.itemsize)))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(array: Array) -> memoryview:
    """The array's own memory, if that is contiguous and on the host, and otherwise a copy."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    import torch

    packed = array.detach().cpu().contiguous()
    return packed.as_strided([packed.numel()], [1]).view(torch.uint8).numpy().data
