"""The files and tables that paths, folders, globs and frames stand for."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

from serrate.data.sources.textfiles import suffix_of
from serrate.data.values.frames import as_arrow, is_frame
from serrate.errors import SerrateError

_IN_FOLDERS = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".jsonl", ".ndjson")


def expand(sources: Any) -> list[Path | pa.Table]:
    """The files and tables that a path, folder, glob or frame stands for, or a list of those."""
    if is_frame(sources):
        return [as_arrow(sources)]
    if not isinstance(sources, str | os.PathLike):
        if not isinstance(sources, Iterable) or not (parts := list(sources)):
            raise SerrateError("There is no data. Give a path, an Arrow table or a data frame.")
        return [found for source in parts for found in expand(source)]
    path = Path(sources).expanduser()
    if path.is_file():  # Before any glob: `day[1].csv` is a name, not a pattern for `day1.csv`.
        return [path]
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        files = [f for f in files if not any(p[0] in "._" for p in f.relative_to(path).parts)]
        files = [file for file in files if suffix_of(file) in _IN_FOLDERS] or files
        if not files:
            raise SerrateError(f"The folder {path} holds no data files. Check the path.")
        return [*sorted(files, key=natural_order)]
    if path.exists():
        raise SerrateError(
            f"{path} is a pipe or a device, and can be read only once. Save it first."
        )
    matches = sorted(glob.glob(str(path), recursive=True), key=natural_order)
    if not matches:
        raise SerrateError(f"There is no file {path}. Check the path.")
    return list(dict.fromkeys(file for match in matches for file in expand(match)))


def natural_order(name: object) -> list[tuple[int, str]]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.findall(r"(\d{1,30})|(\D+)", str(name).casefold())
    return [(int(digits or -1), text) for digits, text in parts]
