"""Safetensors files written and read a block of rows at a time, with a checksum for each block.

The safetensors package handles whole tensors and maps whole files, which would double the
memory of a process that holds large tables.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate.distributed.tables.regions import Region
from serrate.errors import SerrateError

BLOCK_BYTES = 4 << 20

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool, "C64": torch.complex64,
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Stream(NamedTuple):
    """A tensor to be written; `blocks` yields its rows as `split_rows` cuts them."""

    shape: Sequence[int]
    dtype: torch.dtype
    blocks: Iterable[Tensor]


class Piece(NamedTuple):
    """A region of a tensor as it lies in a file."""

    file: str
    offset: int
    start: Sequence[int]
    size: Sequence[int]
    block_rows: int
    checksums: Sequence[int]

    @property
    def region(self) -> Region:
        return Region(tuple(self.start), tuple(self.size))


def rows_per_block(size: Sequence[int], dtype: torch.dtype) -> int:
    return max(1, BLOCK_BYTES // max(1, prod(size[1:]) * dtype.itemsize))


def stream_of(tensor: Tensor) -> Stream:
    blocks = Region.whole(tensor.shape).split_rows(rows_per_block(tensor.shape, tensor.dtype))
    return Stream(tensor.shape, tensor.dtype, (tensor[block.index_in()] for block in blocks))


def write_tensors(path: Path, streams: Mapping[str, Stream]) -> tuple[list[int], dict[str, Piece]]:
    """Write one file; return what `check_file` needs, and where each tensor went."""
    # Widest elements first, so that every tensor is aligned for whoever maps the file.
    names = sorted(streams, key=lambda name: -streams[name].dtype.itemsize)
    entries: dict[str, Any] = {}
    end = 0
    for name in names:
        shape, dtype, _ = streams[name]
        start, end = end, end + prod(shape) * dtype.itemsize
        entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % 64)
    header = len(text).to_bytes(8, "little") + text

    pieces = {}
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            shape, dtype, blocks = streams[name]
            offset, checksums = file.tell(), []
            for block in blocks:
                data = _bytes_of(block.cpu().contiguous())
                checksums.append(zlib.crc32(data))
                file.write(data)
            rows = rows_per_block(shape, dtype)
            pieces[name] = Piece(path.name, offset, *Region.whole(shape), rows, checksums)
    return [len(header) + end, len(header), zlib.crc32(header)], pieces


def check_file(path: Path, size: int, header_size: int, header_checksum: int) -> None:
    if not path.is_file():
        raise SerrateError(
            f"{path} is missing, so the saved state is damaged. Restore it from a copy, and save"
            " only to a folder that all hosts share."
        )
    with path.open("rb") as file:
        if path.stat().st_size != size or zlib.crc32(file.read(header_size)) != header_checksum:
            raise damaged(path)


def read_blocks(
    folder: Path, piece: Piece, dtype: torch.dtype, wanted: Region
) -> Iterator[tuple[Region, Tensor]]:
    """Yield the parts of `wanted` that the piece holds, each checked against its checksum."""
    if wanted.empty or (piece.region & wanted).empty:
        return
    path = folder / Path(piece.file).name
    block_bytes = piece.block_rows * prod(piece.size[1:]) * dtype.itemsize
    with path.open("rb") as file:
        for number, region in enumerate(piece.region.split_rows(piece.block_rows)):
            if (overlap := region & wanted).empty:
                continue
            block = torch.empty(region.size, dtype=dtype)
            file.seek(piece.offset + number * block_bytes)
            file.readinto(data := _bytes_of(block))
            if zlib.crc32(data) != piece.checksums[number]:
                raise damaged(path)
            yield overlap, block[overlap.index_in(region)]


def damaged(path: Path) -> SerrateError:
    return SerrateError(
        f"{path} is damaged: it no longer matches its checksum. Restore it from a copy, or use an"
        " earlier checkpoint."
    )


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
