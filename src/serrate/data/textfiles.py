"""Text files, plain or compressed, as blocks of whole lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from serrate.data.limits import MAX_LINE_BYTES
from serrate.errors import SerrateError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


def suffix_of(path: Path) -> str:
    """The suffix that names a file's format: `.csv` for `log.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def count_lines(text: str) -> int:
    """How many line ends a text holds, of any of the three kinds."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def read_blocks(
    path: Path, encoding: str, size: int, skip: int = 0, quote: str | None = None
) -> Iterator[tuple[int, int, bytes]]:
    """Yield about `size` bytes of UTF-8 at a time, each with its first line's number and its count
    of lines. A block does not end between a `quote` and its partner."""
    with _open(path, encoding) as stream:
        for _ in range(skip):
            stream.readline(MAX_LINE_BYTES)
        line = skip + 1
        while start := stream.read(size):
            parts = [start, stream.readline(MAX_LINE_BYTES + 1)]
            begun = len(start) - 1 - max(start.rfind("\n"), start.rfind("\r"))
            if begun + len(parts[1]) > MAX_LINE_BYTES:
                raise SerrateError(
                    f"{path}, line {line + count_lines(start)}: the line is longer than the limit"
                    f" of {MAX_LINE_BYTES >> 20} MiB. Check that the file has one row a line."
                )
            # An inch mark has no partner, so the search gives up after the length of one row.
            quotes, extra = sum(part.count(quote) for part in parts if quote and quote in part), 0
            while quote and quotes % 2 and parts[-1] and extra < MAX_LINE_BYTES:
                parts.append(stream.readline())
                quotes, extra = quotes + parts[-1].count(quote), extra + len(parts[-1])
            block = "".join(parts)
            block += "" if block.endswith(("\n", "\r")) else "\n"
            try:
                data = block.encode()
            except UnicodeEncodeError as error:
                where = f"{path}, line {line + count_lines(block[: error.start])}"
                raise not_text(where, encoding) from None
            lines = count_lines(block) if "\r" in block else _count_feeds(data)
            yield line, lines, data
            line += lines


def not_text(where: str, encoding: str) -> SerrateError:
    return SerrateError(
        f"{where}: this is not {encoding.upper()} text. Name the file's encoding with --encoding"
        " (Excel writes cp1252 or utf-16), or save it as UTF-8 CSV or as Parquet."
    )


def _count_feeds(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Ten times str.count.


@contextmanager
def _open(path: Path, encoding: str) -> Iterator[TextIO]:
    """Bytes that cannot be decoded stay in the text as surrogates, so that their line is known."""
    codec = "utf-8-sig" if encoding == "utf-8" else encoding
    with path.open("rb") as raw:
        compression = COMPRESSIONS.get(path.suffix.lower())
        binary = (
            io.BufferedReader(pa.CompressedInputStream(raw, compression)) if compression else raw
        )
        try:
            yield io.TextIOWrapper(binary, codec, errors="surrogateescape", newline="")
        except UnicodeError:
            raise not_text(str(path), encoding) from None
        except OSError as error:
            raise SerrateError(
                f"{path} is damaged or cut short ({error}). Copy it again."
            ) from None
