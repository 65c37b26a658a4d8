"""Which features move a recommender's scores, and which past items led to a recommended one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from serrate.data.settings import Reading
from serrate.data.values.columns import Floats, as_texts
from serrate.data.values.keys import Longs
from serrate.errors import SerrateError
from serrate.objectives.base import Bars, Line, Plot
from serrate.objectives.evaluation import sampler
from serrate.objectives.explanation import (
    EXAMPLES,
    SHOWN,
    Example,
    Explanation,
    Mixer,
    Write,
    columns_of,
    ranked,
)
from serrate.objectives.retrieval.index import Index, as_written
from serrate.objectives.retrieval.lists.filters import find
from serrate.objectives.retrieval.lists.search import queries_of
from serrate.objectives.retrieval.reading import read_ids
from serrate.objectives.retrieval.sequences import describe_ids, describe_users, user_features
from serrate.objectives.routes import Runner
from serrate.sparse import Batch

_RECENT, _UNORDERED = 50, 200  # past items that are tried, if events have an order and if not
_WRITTEN = 5  # past items in a line of the file
_SAMPLE, _PAIRS_AT_ONCE = 128, 1024


class Pairs(NamedTuple):
    """Requests, each with an item's place in the catalogue, which is negative if it has none."""

    users: pa.Array
    times: Floats
    items: Longs

    def take(self, rows: Longs) -> "Pairs":
        return Pairs(self.users.take(rows), self.times[rows], self.items[rows])


class Explainer:
    def __init__(self, model: Runner) -> None:
        self._model, self.index = model, Index.of(model)
        self._blend = self.index.blend

    def lists(self, users: pa.Array, times: Floats, k: int) -> Longs:
        search = self.index.search(users, self.index.histories(users), times, False)
        return search.blended(search.model(k), self._blend).ids.numpy()

    def causes(self, pairs: Pairs) -> tuple[Floats, list[dict[str, float]]]:
        """Each pair's score, and how much lower it would be without each of the past items."""
        index, scores = self.index, np.full(len(pairs.items), np.nan)
        effects, requests = [dict[str, float]() for _ in scores], dict[Any, list[int]]()
        for row in np.flatnonzero(pairs.items >= 0).tolist():
            requests.setdefault((pairs.users[row], str(pairs.times[row])), []).append(row)
        for rows in requests.values():
            items = torch.from_numpy(pairs.items[rows])
            past = index.histories(pairs.users.take(rows[:1])).items
            if not len(past):
                scores[rows] = index.counts.popularity[items, 0].numpy()
                continue
            tried = list(dict.fromkeys(past[::-1].tolist()))
            tried = tried[: _RECENT if index.context.clock else _UNORDERED]
            users, times, _ = pairs.take(np.full(1 + len(tried), rows[0]))
            history = index.histories(users)
            history = history.keep(history.items != np.array([-1, *tried])[history.rows])
            whole, *without = index.search(users, history, times, True).scores(items, self._blend)
            scores[rows], names = whole.numpy(), index.items.texts.take(tried).to_pylist()
            for row, own in zip(rows, (whole - torch.stack(without)).T.tolist(), strict=True):
                effects[row] = dict(zip(names, own, strict=True))
        return scores, effects

    def explain(self, sample: Pairs, shown: Pairs, count: int) -> Explanation:
        texts, examples = self.index.items.texts, []
        for user, _, item, score, own in zip(*shown, *self.causes(shown), strict=True):
            if item >= 0:
                effects = {f"had {name}": each for name, each in ranked(own, SHOWN).items()}
                name = f"item {texts[item]} for user {user}"
                examples.append(Example(name, float(score), effects))
        sample = sample.take(np.flatnonzero(sample.items >= 0))
        if not len(sample.items):
            raise SerrateError("there is no known item to explain. Check the file's ids.")
        return Explanation(count, "the score", ranked(self._importance(sample)), examples)

    @torch.no_grad()
    def _importance(self, pairs: Pairs) -> dict[str, float]:
        """Of the history as a whole, the users' columns, and those of the item that is scored."""
        index, model, encoder = self.index, self._model, self._model.encoder
        module: Any = model.module
        random, own = sampler(), np.arange(_SAMPLE)
        users, times, items = pairs.take(own % len(pairs.items))
        others = index.users.texts.take(random.integers(len(index.users), size=_SAMPLE))
        users = pa.concat_arrays([users, others])
        items = np.append(items, random.integers(len(index.items), size=_SAMPLE))
        history = index.histories(users).last(index.spec.max_length)
        (dense, named), of_users = columns_of(encoder), user_features(encoder)[1]

        def queries(rows: Longs, known: Batch | None) -> Tensor:
            return queries_of(module, index.vectors, history.take(rows), times, known)

        def keys(described: Batch) -> Tensor:
            return module.keys(model.outputs(described)[0].to(model.device))  # type: ignore[no-any-return]

        def scores(queries: Tensor, keys: Tensor) -> Floats:
            return (queries * keys).sum(1).numpy(force=True)

        known = describe_users(encoder, users)
        described = describe_ids(encoder, "items", index.items.texts.take(items))
        asking = None if known is None else known.select_rows(slice(_SAMPLE))
        asked, wanted = queries(own, asking), keys(described)[:_SAMPLE]
        moved = scores(queries(own + _SAMPLE, asking) - asked, wanted)
        mixer = Mixer(described, [n for at, n in enumerate(dense) if at not in of_users], named)
        found = {"(history)": float(np.abs(moved).mean())}
        found |= mixer.importance(lambda rows: scores(asked, keys(rows)), own, own + _SAMPLE)
        if known is not None:
            mixer = Mixer(known, [dense[at] for at in of_users], named)
            found |= mixer.importance(
                lambda rows: scores(queries(own, rows), wanted), own, own + _SAMPLE
            )
        return found


def explain_pairs(model: Runner, files: Any, reading: Reading, write: Write | None) -> Explanation:
    """The files list users: each with an item, or else for the first of their list."""
    explainer = Explainer(model)
    index = explainer.index
    user, item = index.context.keys["user"], index.context.keys["item"]
    users, times, others = read_ids(user, files, reading, index.clock, [item])
    if not len(users):
        raise SerrateError("there are no rows to explain. Check the step that wrote the data.")
    given = as_texts(others[item].combine_chunks()) if others else None

    def pairs(rows: Longs) -> Pairs:
        own = users.take(rows), times[rows]
        items = find(index.items, given.take(rows)) if given else explainer.lists(*own, 1)[:, 0]
        return Pairs(*own, items)

    every = np.arange(len(users))
    known = every[find(index.items, given) >= 0] if given else every
    sample = sampler().permutation(known)[:_SAMPLE]
    found = explainer.explain(pairs(sample), pairs(known[:EXAMPLES]), len(users))
    if unknown := len(every) - len(known):
        found.notes.append(f"{unknown:,} rows are of unknown items, and have no score.")
    if blank := np.count_nonzero(find(index.users, users) < 0):
        found.notes.append(
            f"{blank:,} rows are of users with no history, who get the popular items."
        )
    if write:
        asked, listed = as_written(index.users, users), given and as_written(index.items, given)
        catalogue = as_written(index.items, index.items.texts)
        for rows in np.split(every, every[_PAIRS_AT_ONCE::_PAIRS_AT_ONCE]):
            scores, effects = explainer.causes(own := pairs(rows))
            first = catalogue.take(pa.array(own.items, mask=own.items < 0))
            ids = {user: asked.take(rows), item: listed.take(rows) if listed else first}
            write(scores, pa.table(ids | _strongest(effects, catalogue.type)))
    return found


def _strongest(effects: list[dict[str, float]], kind: pa.DataType) -> dict[str, pa.Array]:
    """The file's columns for the past items that raised each score."""
    best = [sorted((-size, name) for name, size in each.items() if size > 0) for each in effects]
    columns = {}
    for at in range(_WRITTEN):
        own = [(each[at][1], -each[at][0]) if at < len(each) else (None, None) for each in best]
        names, sizes = zip(*own, strict=True)
        columns[f"because_{at + 1}"] = pa.array(names, pa.string()).cast(kind)
        columns[f"effect_{at + 1}"] = pa.array(sizes, pa.float32())
    return columns


def exhibit_model(model: Runner) -> Iterator[Plot | Bars]:
    """Some users' first items explained, and how their lists lean towards the popular items."""
    explainer = Explainer(model)
    index = explainer.index
    users = index.users.texts.take(sampler().permutation(len(index.users))[:_SAMPLE])
    times = np.full(len(users), np.nan)
    lists = explainer.lists(users, times, min(10, len(index.items)))
    if (lists < 0).all():  # Everybody has had everything.
        return
    order = index.counts.sightings.argsort(kind="stable")
    counts = index.counts.sightings, np.bincount(lists[lists >= 0], minlength=len(order))
    taken, listed = (np.append(0, each[order].cumsum()) / each.sum() for each in counts)
    marks = np.linspace(0, 1, 11)
    line = Line("first ten", marks.tolist(), np.interp(marks, taken, listed).tolist(), "dotted")
    yield Plot(
        "Calibration: share of lists",
        "share of events, rarest items first",
        [line],
        diagonal=True,
        section="Slices",
    )
    pairs = Pairs(users, times, lists[:, 0])
    shown = pairs.take(np.arange(len(users))[:EXAMPLES])
    yield from explainer.explain(pairs, shown, len(users)).exhibits()
