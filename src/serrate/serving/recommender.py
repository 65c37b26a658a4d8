"""Lists of items for users and for items, from a run or an export."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from serrate.errors import SerrateError
from serrate.objectives.retrieval.routes import MAX_HISTORY, RECOMMEND, SIMILAR
from serrate.objectives.retrieval.spec import RetrieverSpec
from serrate.objectives.routes import Route
from serrate.serving.predictor import Predictor
from serrate.serving.scorers import Scorer
from serrate.serving.served import ServedModel
from serrate.serving.stored import StoredModel

if TYPE_CHECKING:
    from serrate.data.settings import Reading

Ids = Iterable[Any] | None
_WHOLE = str, bytes, Mapping


class Recommender(ServedModel):
    """Answers as the server does, in the user's own ids. Any number of threads may share one.

    >>> model = Recommender.load("run")
    >>> model.recommend(user=7, k=2, where={"in_stock": True})
    {'items': [31, 4], 'scores': [9.41, 8.77], 'model': '5c1f...'}
    """

    def __init__(self, stored: StoredModel, trust_code: bool = False, device: str = "cpu") -> None:
        if not isinstance(stored.spec, RetrieverSpec):
            raise SerrateError(
                f"this model was trained for {stored.spec.objective}, and only a recommender lists"
                " items. Train one with --user and --item, and no --label."
            )
        super().__init__(stored, trust_code, device)
        self._ranker: Predictor | None = None

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        ranker: str | os.PathLike[str] | None = None,
        users: Any = None,
        items: Any = None,
        history: Any = None,
        trust_code: bool = False,
        verify: bool = True,
        device: str = "cpu",
    ) -> Self:
        """As `Predictor.load`. A `ranker`, which is a run or an export too, rescores each list."""
        loading: dict[str, Any] = {"trust_code": trust_code, "verify": verify, "device": device}
        model = super().load(folder, **loading)
        if ranker is not None:
            model._ranker = Predictor.load(ranker, **loading)
            model._move_to(copy.copy(model.runner), None)
        return model._using(users=users, items=items, history=history)

    def use(
        self,
        *,
        users: Any = None,
        items: Any = None,
        history: Any = None,
        reading: "Reading | None" = None,
    ) -> None:
        """As `Predictor.use`. A ranker gets those of the files that hold anything it reads."""
        given = {"users": users, "items": items, "history": history}
        given = {name: files for name, files in given.items() if files is not None}
        if self._ranker and given:
            from serrate.objectives.retrieval.reading import shared_out

            given, theirs = shared_out(given, self.encoder, self._ranker.encoder, reading)
            try:
                self._ranker.use(**theirs, reading=reading)
            except SerrateError as error:
                raise SerrateError(f"for the ranker: {error}") from error
            if not given:
                with self._applying:
                    self._move_to(copy.copy(self.runner), self._update)
        super().use(**given, reading=reading)

    def recommend(
        self,
        user: Any = None,
        k: int = 10,
        *,
        history: Ids = None,
        time: Any = None,
        include_seen: bool = False,
        only: Ids = None,
        exclude: Ids = None,
        where: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
        candidates: int | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The best `k` items at `time`, or the popular ones for a user with no history.

        `history` replaces the stored one: oldest first, ids or pairs of id and time. `where` keeps
        the items that have a value, or any of a list, in each column. `max_per` caps how many may
        share a value of a column. A ranker rescores so many `candidates`, and finds in `context`
        the columns that it has not stored.
        """
        asked = {
            "user": user,
            "history": _listed(history),
            "time": time,
            "include_seen": include_seen,
            "candidates": candidates,
            "context": context,
        }
        return self._ask(RECOMMEND, asked, k, only, exclude, where, max_per)

    def similar(
        self,
        item: Any,
        k: int = 10,
        *,
        only: Ids = None,
        exclude: Ids = None,
        where: Mapping[str, Any] | None = None,
        max_per: Mapping[str, int] | None = None,
    ) -> dict[str, Any]:
        """The `k` other items that are most like this one."""
        return self._ask(SIMILAR, {"item": item}, k, only, exclude, where, max_per)

    def _move_to(self, scorer: Scorer, update: Any) -> None:
        scorer.ranker = self._ranker.runner if self._ranker else None
        super()._move_to(scorer, update)

    def _ask(
        self,
        route: Route,
        asked: dict[str, Any],
        k: int,
        only: Ids,
        exclude: Ids,
        where: Any,
        caps: Any,
    ) -> dict[str, Any]:
        asked |= {"k": k, "only": _listed(only), "exclude": _listed(exclude)}
        if isinstance(where, Mapping):
            where = {name: _listed(values) for name, values in where.items()}
        asked |= {"where": where, "max_per": caps}
        return route.reply(route.answer(self.runner, *route.parse(asked, MAX_HISTORY)))


def _listed(ids: Any) -> Any:
    """A frame gives its rows. What is no collection of ids is left for the route to refuse."""
    if hasattr(ids, "columns"):  # Iterating over it would give its columns, or their names.
        names = ids.column_names if hasattr(ids, "column_names") else list(ids.columns)
        rows = zip(*(_listed(ids[name]) for name in names), strict=True)
        return [row[0] if len(row) == 1 else dict(zip(names, row, strict=True)) for row in rows]
    ids = ids.to_pylist() if hasattr(ids, "to_pylist") else ids  # Arrow's
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return list(ids) if isinstance(ids, Iterable) and not isinstance(ids, _WHOLE) else ids
