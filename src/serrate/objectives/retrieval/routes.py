"""What a recommender answers, in Python and at `POST /recommend` and `POST /similar`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from serrate.data.encoder import Encoder
from serrate.data.values.cells import BadCell, show
from serrate.objectives.retrieval.index import Index
from serrate.objectives.retrieval.lists.filters import MAX_K, Filters, find, texts_of
from serrate.objectives.retrieval.sequences import Sequences
from serrate.objectives.routes import Record, Refusal, Route, Runner, Schema
from serrate.objectives.unknown import count_unknown
from serrate.ops.search import TopK

MAX_HISTORY = 10_000

_ID: Schema = {"type": ["string", "number"]}
_IDS: Schema = {"type": "array", "items": _ID}
_FILTERS: dict[str, Schema] = {
    "k": {"type": "integer", "minimum": 1, "maximum": MAX_K, "default": 10},
    "only": _IDS,
    "exclude": _IDS,
    "where": {"type": "object", "description": "For a column of the items, a value or a list."},
    "max_per": {"type": "object", "description": "For a column, the most items of each value."},
}
_TYPES: dict[str, Any] = {"array": list | tuple, "object": Mapping, "boolean": bool}


class _Listing(Route):
    """A request is one row, and its reply one list."""

    fields: ClassVar[dict[str, Schema]]

    def parse(self, request: Any, max_rows: int) -> tuple[list[Record], None]:
        if not isinstance(request, dict):
            raise Refusal(422, f"the body must be an object, with any of {', '.join(self.fields)}.")
        request = {name: value for name, value in request.items() if value is not None}
        for name, value in request.items():
            if name not in self.fields:
                raise Refusal(422, f"there is no field {show(name)}. Use {', '.join(self.fields)}.")
            if not isinstance(value, _TYPES.get(kind := str(self.fields[name]["type"]), object)):
                raise Refusal(422, f"{name!r} is {show(value)}. Give a JSON {kind}.", field=name)
        if (length := len(request.get("history", ()))) > max_rows:
            raise Refusal(
                413, f"a history of {length:,} is over the limit of {max_rows:,}. Send its end."
            )
        return [request], None

    def answer(self, model: Runner, rows: Any, shared: Record | None) -> list[dict[str, Any]]:
        index, replies = Index.of(model), []
        for row in rows:
            ids = (None if name not in row else texts_of(row[name]) for name in ("only", "exclude"))
            only, exclude = ids
            columns = row.get("where", {}), row.get("max_per", {})
            found, rest = self.find(
                index, row, index.filters(row.get("k", 10), only, exclude, *columns)
            )
            (scores,), (codes,) = found.scores.tolist(), found.ids.tolist()
            items = [index.written[code].as_py() for code in codes if code >= 0]
            replies.append(
                {"items": items, "scores": scores[: len(items)], "model": model.fingerprint, **rest}
            )
        return replies

    def find(self, index: Index, row: Record, filters: Filters) -> tuple[TopK, dict[str, Any]]:
        """The list, and any further fields of the reply."""
        raise NotImplementedError

    def reply(self, results: Any) -> dict[str, Any]:
        return dict(results[0])

    def schemas(self, encoder: Encoder, max_rows: int) -> tuple[Schema, dict[str, Schema]]:
        request = {"type": "object", "additionalProperties": False, "properties": self.fields}
        scores = {"type": "array", "items": {"type": "number"}}
        return request, {"items": _IDS, "scores": scores, "model": {"type": "string"}}


class Recommend(_Listing):
    name = "recommend"
    fields: ClassVar = {
        "user": _ID,
        "history": {"type": "array", "description": 'Oldest first: ids, or {"item", "time"}.'},
        "time": _ID,
        "include_seen": {"type": "boolean", "default": False},
        "candidates": {"type": "integer", "description": "How many items a ranker rescores."},
        "context": {"type": "object", "description": "Further columns that a ranker reads."},
        **_FILTERS,
    }

    def find(self, index: Index, row: Record, filters: Filters) -> tuple[TopK, dict[str, Any]]:
        users, times = texts_of([row.get("user")]), np.array([_moment(index, row.get("time"))])
        given = row.get("history")
        history = index.histories(users) if given is None else _history(index, given)
        stages = row.get("candidates"), _context(row.get("context", {})), given is not None
        found = index.recommend(
            users, history, times, filters, row.get("include_seen", False), *stages
        )
        unknown = 0 if given is None else len(given) - len(history.items)
        if "user" in row:
            count_unknown(index.context.keys["user"], int(find(index.users, users)[0] < 0), 1)
        if given:
            count_unknown(index.context.keys["item"], unknown, len(given))
        rest: dict[str, Any] = {"unknown_items": unknown} if unknown else {}
        if index.reranker:
            rest["ranker"] = index.reranker.ranker.fingerprint
        return found, rest

    def warm_up(self, model: Runner) -> None:
        index = Index.of(model)
        blank = {"context": dict.fromkeys(index.reranker.columns)} if index.reranker else {}
        self.answer(model, [blank, {"history": [index.items.texts[0].as_py()], **blank}], None)


class Similar(_Listing):
    name = "similar"
    fields: ClassVar = {"item": _ID, **_FILTERS}

    def find(self, index: Index, row: Record, filters: Filters) -> tuple[TopK, dict[str, Any]]:
        if "item" not in row:
            raise Refusal(422, 'name the item to find others like, as "item".', field="item")
        return index.similar(texts_of([row["item"]]), filters), {}

    def warm_up(self, model: Runner) -> None:
        self.answer(model, [{"item": Index.of(model).items.texts[0].as_py()}], None)


def _context(fields: Mapping[str, Any]) -> dict[str, pa.Array]:
    try:
        return {name: pa.array([value]) for name, value in fields.items()}
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise Refusal(422, f"the context cannot be read: {error}.", field="context") from None


def _moment(index: Index, value: Any) -> float:
    if value is None:
        return math.nan
    if not (clock := index.clock):
        raise Refusal(422, "the model was trained without --time. Leave the times out.")
    try:
        moment = clock.read_value(value)
    except (BadCell, OverflowError) as error:
        raise Refusal(422, f"a time cannot be read: {error}.", field="time") from None
    if math.isinf(moment):
        raise Refusal(422, "a time is infinite. Give a real one, or null.", field="time")
    return moment


def _history(index: Index, entries: Sequence[Any]) -> Sequences:
    """The known items of a list of ids, of pairs of id and time, or of objects with both."""
    clock, items, times = index.clock, [], []
    own = {index.context.keys["item"]: "item", **({clock.column: "time"} if clock else {})}
    for entry in entries:
        if isinstance(entry, Mapping):
            entry = {own.get(name, name): value for name, value in entry.items()}
        match entry:
            case {"item": item, **rest} if rest.keys() <= {"time"}:
                time = rest.get("time")
            case [item, time]:
                pass
            case Mapping() | [*_]:
                raise Refusal(422, f'{show(entry)} is no event. Give an id, or "item" and "time".')
            case item:
                time = None
        items.append(item)
        times.append(_moment(index, time))
    codes, moments = find(index.items, texts_of(items)), np.array(times, np.float64)
    if (np.diff(moments[~np.isnan(moments)]) < 0).any():
        raise Refusal(422, "the history goes back in time. Give it oldest first.", field="history")
    events = Sequences(np.array([0, len(codes)]), codes, moments, np.ones(len(codes), np.float32))
    return events.keep(codes >= 0)


RECOMMEND, SIMILAR = Recommend(), Similar()
