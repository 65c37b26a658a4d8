"""Lists of items for users and for items, from a run or an export."""

from collections.abc import Iterable, Mapping
from typing import Any

from serrate.errors import SerrateError
from serrate.objectives.retrieval.routes import MAX_HISTORY, RECOMMEND, SIMILAR
from serrate.objectives.retrieval.spec import RetrieverSpec
from serrate.objectives.routes import Route
from serrate.serving.served import ServedModel
from serrate.serving.stored import StoredModel

Ids = Iterable[Any] | None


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
    ) -> dict[str, Any]:
        """The best `k` items at `time`, or the popular ones for a user with no history.

        `history` replaces the stored one: oldest first, ids or pairs of id and time. `where` keeps
        the items that have a value, or any of a list, in each column. `max_per` caps how many may
        share a value of a column.
        """
        asked = {
            "user": user,
            "history": _listed(history),
            "time": time,
            "include_seen": include_seen,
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

    def _ask(
        self, route: Route, asked: dict[str, Any], k: int, only: Ids, exclude: Ids, *columns: Any
    ) -> dict[str, Any]:
        asked |= {"k": k, "only": _listed(only), "exclude": _listed(exclude)}
        asked |= zip(("where", "max_per"), columns, strict=True)
        return route.reply(route.answer(self.runner, *route.parse(asked, MAX_HISTORY)))


def _listed(ids: Any) -> Any:
    """What is no collection of ids is left for the route to refuse."""
    return list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str | Mapping) else ids
