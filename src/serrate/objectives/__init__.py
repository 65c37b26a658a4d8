"""What can be learnt. A new objective is a subclass of `Objective`, and a line in `OBJECTIVES`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from serrate.errors import SerrateError
from serrate.models.base import Spec
from serrate.objectives.base import Objective
from serrate.objectives.ranking import Ranking
from serrate.objectives.retrieval import Retrieval

if TYPE_CHECKING:
    from serrate.recipe import Recipe

__all__ = ["OBJECTIVES", "Objective", "objective_for", "objective_of", "read_spec"]

OBJECTIVES: list[Objective] = [
    Ranking(),
    Retrieval(),
]


def objective_for(recipe: "Recipe") -> Objective:
    """The first objective whose targets the recipe names."""
    for objective in OBJECTIVES:
        if objective.suits(recipe):
            return objective
    raise SerrateError(" ".join(objective.advice for objective in OBJECTIVES))


def objective_of(spec: Spec) -> Objective:
    return _named(spec.objective)


def read_spec(fields: Mapping[str, Any]) -> Spec:
    """Read what `Spec.to_json` gave. One that names no objective is a ranker's."""
    try:
        own = {**fields}
        return _named(own.pop("objective", Ranking.spec.objective)).spec.from_json(own)
    except (KeyError, TypeError) as error:
        raise SerrateError(
            f"the model's description is damaged ({error}). Restore it from a copy."
        ) from error


def _named(name: str) -> Objective:
    for objective in OBJECTIVES:
        if objective.spec.objective == name:
            return objective
    raise SerrateError(
        f"this model was trained for {name!r}, which this Serrate does not know. Upgrade Serrate."
    )
