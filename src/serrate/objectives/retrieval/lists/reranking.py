"""The second stage: a ranker scores the retrieved candidates, as `predict` would."""

import copy
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from serrate.data.encoder import Encoder
from serrate.data.events.context import Context
from serrate.data.events.histories import Histories
from serrate.data.events.timeline import Ids, Timeline, values_of_ids
from serrate.data.values.chunks import find_column
from serrate.data.values.columns import Floats
from serrate.errors import SerrateError
from serrate.objectives.retrieval.sequences import context_of
from serrate.objectives.routes import Refusal, Runner
from serrate.ops.search import TopK, merge_top_k

CANDIDATES = 100


class Reranker:
    """`context` is the recommender's, whose names for the ids serve a ranker that recorded none."""

    def __init__(self, ranker: Runner, context: Context) -> None:
        self.ranker, encoder = ranker, ranker.encoder
        own = encoder.context or Context({})
        self._keys, self.clock = context.keys | own.keys, own.clock or context.clock
        ours = [*self._keys.values(), *([self.clock.column] if self.clock else [])]
        self.columns = [
            name
            for name in encoder.inputs
            if name not in own.supplied and not find_column(name, ours)
        ]
        """What it reads besides the ids, the time and what it has stored."""
        if not find_column(self._keys["item"], list(encoder.inputs)):
            raise SerrateError(
                f"the ranker reads no column {self._keys['item']!r}, so it cannot tell items apart."
                " Train it with --user and --item."
            )

    def rescored(
        self,
        users: pa.Array,
        items: Ids,
        times: Floats,
        given: dict[str, pa.Array],
        history: tuple[pa.Array, Floats] | None,
        found: TopK,
    ) -> TopK:
        """In the order of the ranker's first label. `given` has its `columns` for each user.

        The items and times of a `history` stand in for those that it has stored of a lone user.
        """
        encoder = self.ranker.encoder
        lacking = (name for name in self.columns if name not in encoder.schema.optional)
        if absent := [name for name in lacking if name not in given]:
            raise Refusal(
                422,
                f"the ranker also reads {', '.join(map(repr, absent))}. Give each, if only empty,"
                ' in "context" or in the file of --for; or train it with such columns in --users or'
                " --items, or under --ignore.",
                field="context",
            )
        if history and encoder.context and encoder.context.histories is not None:
            users = users if users[0].as_py() else pa.array(["-"], users.type)
            encoder = _with_history(encoder, users, *history)
        rows, places = np.nonzero(found.ids.numpy() >= 0)
        columns = {name: column.take(rows) for name, column in given.items()}
        columns[self._keys["user"]] = users.take(rows)
        columns[self._keys["item"]] = items.texts.take(found.ids.numpy()[rows, places])
        if self.clock:
            columns[self.clock.column] = _column_of(times[rows], self.clock.dated)
        scores = torch.full_like(found.scores, -torch.inf)
        scores[rows, places] = self.ranker.outputs(encoder.encode_arrays(pa.table(columns)))[0][
            :, 0
        ]
        if not scores[rows, places].isfinite().all():
            raise Refusal(422, "the ranker gives no finite score. Look for a huge number.")
        order = torch.arange(scores.shape[1]).expand_as(scores)  # Ties keep the first stage's.
        scores, order = merge_top_k([TopK(scores, order)], scores.shape[1])
        return TopK(scores, found.ids.gather(1, order.clamp(min=0)).masked_fill(order < 0, -1))


def _column_of(times: Floats, dated: bool) -> pa.Array:
    if not dated:
        return pa.array(times, mask=np.isnan(times))
    counts = np.nan_to_num(times * 1e6).round().astype(np.int64)
    return pa.array(counts, pa.timestamp("us"), mask=np.isnan(times))


def _with_history(encoder: Encoder, user: pa.Array, items: pa.Array, times: Floats) -> Encoder:
    """Its labels are unknown. An event with no time counts as earlier than any request."""
    context, stored = context_of(encoder)
    codes = stored.items.find(values_of_ids(items).keys).astype(np.int32)
    known = codes >= 0
    timeline = Timeline(Ids(user, "string"), np.zeros(known.sum(), np.int32), times[known])
    labels = np.full(len(timeline) if context.label else 0, np.nan, np.float32)
    events = Histories(timeline, stored.items, codes[known], labels)
    vars(events)["latest"] = np.fmax.reduce(times, initial=stored.latest)
    encoder = copy.copy(encoder)  # which keeps its indexes
    encoder.context = replace(context, histories=events)
    return encoder
