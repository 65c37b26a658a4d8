"""Each contender's reading of a log. It runs in a fresh process, so each imports only its own."""

from pathlib import Path
from typing import TYPE_CHECKING

from serrate.bench.data.log import COUNTS

if TYPE_CHECKING:
    from serrate.data.preparation import Prepared


def read_with_serrate(log: Path, cache: Path) -> tuple[int, "Prepared"]:
    from serrate.data import DataSettings, prepare

    prepared = prepare(log, data=DataSettings(label=["c0"]), cache=cache)
    return prepared.summary.train_rows + prepared.summary.valid_rows, prepared


def read_with_pandas(log: Path, cache: Path) -> tuple[int, object]:
    import pandas

    frame = pandas.read_csv(log, sep="\t", header=None)
    codes = [pandas.factorize(frame[name]) for name in frame.columns[1 + COUNTS :]]
    return len(frame), (frame, codes)
