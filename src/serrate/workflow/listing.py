"""Files of lists: each user's best items, and each item's most similar ones."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console
from rich.progress import track

from serrate.data.scores import write_scores
from serrate.data.sources import expand
from serrate.objectives.retrieval.index import Index, as_written
from serrate.objectives.retrieval.judging import USERS_AT_ONCE
from serrate.objectives.retrieval.lists.filters import Filters, find
from serrate.objectives.retrieval.reading import Asked, read_ids
from serrate.ops.search import TopK
from serrate.serving.recommender import Recommender
from serrate.training.console import on_terminal, say
from serrate.workflow.predicting import reading_of, refuse_overwriting

_ROWS_AT_ONCE = 1 << 16


def recommend(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    history: Any = None,
    include_seen: bool = False,
    candidates: int | None = None,
    **options: Any,
) -> int:
    """Do what `serrate recommend` does, and return how many users were answered.

    The `options` are `k`, `where` and `max_per`, as for `Recommender.recommend`; `asked` (the file
    of `--for`), `only`, `exclude`, `users` and `items`, each a file or a frame; `ranker`; and
    `reading`, `trust_code`, `verify` and `device`, as for `predict`.
    """
    job = _Job(run, Path(out), history, **options)
    index, keys, blank = job.index, job.index.context.keys, 0
    users, times, columns = Asked(index.users.texts, np.full(len(index.users), np.nan), {})
    if job.asked is not None:
        others = index.reranker.columns if index.reranker else ()
        users, times, columns = read_ids(keys["user"], job.asked, job.reading, index.clock, others)

    def lists(rows: slice) -> TopK:
        nonlocal blank
        history = index.histories(users[rows])
        blank += int((history.lengths == 0).sum())
        context = {name: column[rows] for name, column in columns.items()}
        return index.recommend(
            users[rows], history, times[rows], job.filters, include_seen, candidates, context
        )

    job.write(
        as_written(index.learnt_users, users),
        [_own(keys["user"]), _own(keys["item"])],
        lists,
        candidates or 1,
    )
    if blank:
        say(f"{blank:,} of {len(users):,} users have no history, and get the popular items.")
    return len(users)


def similar(run: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> int:
    """Do what `serrate similar` does, with the `options` of `recommend`. Returns the item count."""
    job = _Job(run, Path(out), None, **options)
    index, items = job.index, job.index.items.texts
    written = index.written
    if job.asked is not None:
        items = read_ids(index.context.keys["item"], job.asked, job.reading).ids
        written = as_written(replace(index.items, type=str(written.type)), items)
    names = [_own(index.context.keys["item"]), "similar"]
    job.write(written, names, lambda r: index.similar(items[r], job.filters))
    return len(items)


def _own(name: str) -> str:
    return f"{name}_id" if name in ("rank", "score", "similar") else name


class _Job:
    def __init__(
        self,
        run: str | os.PathLike[str],
        out: Path,
        history: Any,
        *,
        k: int = 10,
        asked: Any = None,
        only: Any = None,
        exclude: Any = None,
        where: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
        users: Any = None,
        items: Any = None,
        ranker: str | os.PathLike[str] | None = None,
        reading: Mapping[str, Any] | None = None,
        trust_code: bool = False,
        verify: bool = True,
        device: str = "cpu",
    ) -> None:
        model = Recommender.load(
            run, ranker=ranker, trust_code=trust_code, verify=verify, device=device
        )
        found = [
            x if x is None else expand(x) for x in (history, asked, only, exclude, users, items)
        ]
        refuse_overwriting(out, found)
        history, self.asked, only, exclude, users, items = found
        self.out, self.reading = out, reading_of(reading)
        model.use(users=users, items=items, history=history, reading=self.reading)
        self.index = index = Index.of(model.runner)
        only, exclude = (
            None if files is None else read_ids(index.context.keys["item"], files, self.reading).ids
            for files in (only, exclude)
        )
        for flag, ids in {"only": only, "exclude": exclude}.items():
            if ids and (count := np.count_nonzero(find(index.items, ids) < 0)):
                say(f"{count:,} of the {len(ids):,} items of --{flag} are not in the catalogue.")
        self.filters: Filters = index.filters(k, only, exclude, where or {}, max_per or {})

    def write(
        self, asked: pa.Array, names: list[str], lists: Callable[[slice], TopK], least: int = 1
    ) -> None:
        items, k = self.index.written, self.filters.k
        step, short = min(USERS_AT_ONCE, _ROWS_AT_ONCE // max(k, least) or 1), 0
        starts, shown = range(0, len(asked) or 1, step), Console(stderr=True)
        with write_scores(self.out, self.index.encoder) as write:
            for start in track(starts, "Listing", console=shown, disable=not on_terminal()):
                scores, ids = (part.numpy() for part in lists(slice(start, start + step)))
                rows, places = np.nonzero(ids >= 0)
                short += int((ids[:, -1] < 0).sum())
                columns = [asked.take(start + rows), items.take(ids[rows, places]), places + 1]
                write(scores[rows, places], pa.table(columns, [*names, "rank"]))
        if short:
            say(f"{short:,} of {len(asked):,} lists are short: too few items may be listed.")
