"""A generated log in the shape of Criteo's: a label, 13 counts and 26 hexadecimal ids, as TSV.

Each contender reads it in a fresh process, so each reader imports only its own library.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from pyarrow import csv

from serrate.storage import output

if TYPE_CHECKING:
    from serrate.data.preparation import Prepared

COUNTS = 13
# The distinct values of each id column in the data of Criteo's Display Advertising Challenge.
DISTINCT = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip

_ALPHA = 1.05
_ROWS_AT_ONCE = 100_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_log(path: Path, rows: int, vocabulary: int) -> None:
    """Ids follow Zipf's law over at most `vocabulary` values a column. Some cells are empty."""
    rng = np.random.default_rng(0)
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with output(path) as draft, draft.open("wb") as file:
        for start in range(0, rows, _ROWS_AT_ONCE):
            size = min(_ROWS_AT_ONCE, rows - start)
            columns = [pa.array((rng.random(size) < 0.25).astype(np.int8))]
            for at in range(COUNTS):
                counts = rng.lognormal(at % 4, 1.5, size).astype(np.int64)
                columns.append(pa.array(counts, mask=rng.random(size) < 0.15 * (at % 4)))
            for at, distinct in enumerate(DISTINCT):
                gaps = rng.random(size) < 0.4 * (at % 6 == 5)
                columns.append(_ids(rng.random(size), min(distinct, vocabulary), at, gaps))
            csv.write_csv(pa.table(columns, [str(at) for at in range(len(columns))]), file, options)


def _ids(draws: np.ndarray, distinct: int, column: int, gaps: np.ndarray) -> pa.Array:
    power = 1 - _ALPHA
    ranks = ((1 + draws * ((distinct + 1) ** power - 1)) ** (1 / power)).astype(np.uint32)
    words = (ranks + np.uint32(column << 24)) * np.uint32(0x9E3779B1)  # Odd, so one to one.
    digits = _HEX[words[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
    return pa.array(digits.view("S8")[:, 0], pa.string(), mask=gaps)


def read_with_serrate(log: Path, cache: Path) -> tuple[int, "Prepared"]:
    from serrate.data import DataSettings, prepare

    prepared = prepare(log, data=DataSettings(label=["c0"]), cache=cache)
    return prepared.summary.train_rows + prepared.summary.valid_rows, prepared


def read_with_pandas(log: Path, cache: Path) -> tuple[int, object]:
    import pandas

    frame = pandas.read_csv(log, sep="\t", header=None)
    codes = [pandas.factorize(frame[name]) for name in frame.columns[1 + COUNTS :]]
    return len(frame), (frame, codes)
