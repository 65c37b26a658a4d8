"""Text files, plain or compressed, as blocks of whole rows."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from serrate.data.limits import MAX_LINE_BYTES
from serrate.data.sources.files import File
from serrate.data.values.keys import Bytes
from serrate.errors import SerrateError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

_LINE_END = re.compile(rb"\r\n?|\n")


class Block(NamedTuple):
    first: int  # The number of its first line.
    lines: int
    data: bytearray  # UTF-8, with a line end last.


def compression_of(path: str | PurePath) -> str | None:
    return COMPRESSIONS.get(os.path.splitext(path)[1].lower())


def suffix_of(path: str | PurePath) -> str:
    """The suffix that names a file's format: `.csv` for `log.CSV.gz`."""
    return os.path.splitext(os.path.splitext(path)[0] if compression_of(path) else path)[1].lower()


def end_of_lines(data: bytearray) -> int:
    """Where the last whole line ends. A final CR is left, as an LF may follow it."""
    feed = data.rfind(b"\n")
    return max(feed, data.rfind(b"\r", feed + 1, -1)) + 1


def read_blocks(
    path: File,
    encoding: str,
    size: int,
    skip: int = 0,
    end_of_rows: Callable[[bytearray], int] = end_of_lines,
) -> Iterator[Block]:
    """Yield about `size` bytes at a time, from below the first `skip` lines."""
    line, rest = 1, bytearray()
    try:
        source = pa.input_stream(path.open(), compression_of(path.path) if path.size else None)
        with pa.transcoding_input_stream(source, encoding, "utf-8") as stream:
            more = True
            while more:
                data, more = _read_after(rest, stream, size, path.size + 1)
                if line == 1 and data.startswith(codecs.BOM_UTF8):
                    del data[:3]
                if not more and data and not data.endswith(b"\n"):
                    data += b"\n"
                if len(rest) > MAX_LINE_BYTES or _starts_too_long(data):
                    raise SerrateError(
                        f"{path}, line {line}: the row is longer than the limit of"
                        f" {MAX_LINE_BYTES >> 20} MiB. Check that the file has one row a line,"
                        " and that every quote is closed (or pass --quote '')."
                    )
                while line <= skip and (found := _LINE_END.search(data, 0, end_of_lines(data))):
                    del data[: found.end()]
                    line += 1
                end = 0 if line <= skip else end_of_rows(data) if more else len(data)
                rest = data[end:]
                del data[end:]
                if data:
                    data.isascii() or data.decode()
                    block = Block(line, count_lines(data), data)
                    yield block
                    line += block.lines
    except UnicodeError as error:
        where = str(path)
        if isinstance(error, UnicodeDecodeError) and encoding == "utf-8":
            where += f", line {line + count_lines(error.object[: error.start])}"
        raise not_text(where, encoding) from None
    except OSError as error:
        raise SerrateError(f"{path} is damaged or cut short ({error}). Copy it again.") from None


def not_text(where: str, encoding: str) -> SerrateError:
    return SerrateError(
        f"{where}: this is not {encoding.upper()} text. Name the file's encoding with --encoding"
        " (Excel writes cp1252 or utf-16), or save it as UTF-8 CSV or as Parquet."
    )


def as_bytes(data: bytes | bytearray) -> Bytes:
    return np.frombuffer(memoryview(data).toreadonly(), np.uint8)


def count_lines(data: bytes | bytearray) -> int:
    """How many line ends there are, of any of the three kinds."""
    feeds = as_bytes(data) == 0x0A
    bare = np.count_nonzero((as_bytes(data)[:-1] == 0x0D) & ~feeds[1:]) if b"\r" in data else 0
    return int(np.count_nonzero(feeds) + bare) + data.endswith(b"\r")


def _read_after(
    rest: bytearray, stream: pa.NativeFile, size: int, likely: int
) -> tuple[bytearray, bool]:
    """`rest` and the next `size` bytes, and whether more may follow.

    Room is made for the `likely` bytes first: a whole block's would cost a small file dear.
    """
    data, filled, end = bytearray(len(rest) + min(size, likely)), len(rest), len(rest) + size
    data[:filled] = rest
    while filled < end and (count := stream.readinto(memoryview(data)[filled:])):
        filled += count
        if filled == len(data):
            data += bytes(min(3 * filled, end - filled))
    del data[filled:]
    return data, filled == end


def _starts_too_long(data: bytearray) -> bool:
    """Only the first line can be too long: a block's other lines came in one read."""
    return len(data) > MAX_LINE_BYTES and not _LINE_END.search(data, 0, MAX_LINE_BYTES + 1)
