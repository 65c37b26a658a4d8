"""Which features and targets the columns give, with all that was fitted but the vocabularies.

`encoder.json` holds a list for each section of features, and then the other fields as they are.
"""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, TypeVar

from serrate.data.features import KINDS
from serrate.data.features.feature import Feature, Record, Tensors
from serrate.data.features.number import Number
from serrate.data.features.vector import Vector
from serrate.data.features.vocabulary import Vocabulary
from serrate.data.targets import Label

F = TypeVar("F", bound=Feature)

# These are stored even if empty. Others are not, so a new kind changes no model's fingerprint.
_FIRST_SECTIONS = ("categories", "numbers", "crosses", "lists")
# Nor are these fields while they have these values.
_LATER_FIELDS: dict[str, Any] = {"truths": {}, "rules": 1, "optional": []}


@dataclass
class Schema:
    features: list[Feature] = field(default_factory=list)  # Section after section.
    vocabularies: list[Vocabulary] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    headerless_width: int | None = None  # How many columns the training files had, if no names.
    unknown_rates: dict[str, float] = field(default_factory=dict)  # As seen in training.
    respelled: bool = False  # Whether categories go through `cells.respell`.
    rules: int = 1  # The `Reading.rules` that it was planned by.
    truths: dict[str, str] = field(default_factory=dict)  # Categories of "true", or of "1".
    optional: list[str] = field(default_factory=list)  # Inputs that scoring may do without.

    def add(self, features: Iterable[Feature]) -> None:
        order = _sections()
        self.features = sorted([*self.features, *features], key=lambda f: order.index(f.section))
        for feature in self.features:
            feature.rules = self.rules

    def of(self, kind: Callable[..., F]) -> list[F]:
        """The features of one kind, or of one shape."""
        return [f for f in self.features if isinstance(f, kind)]  # type: ignore[arg-type, misc]

    @property
    def numbers(self) -> list[Number]:
        return self.of(Number)

    @property
    def version(self) -> int:
        """Of its stored form. A reader of version 1 would pass over a section that it lacks,
        and knows neither comparisons nor losses."""
        later = [feature.section not in _FIRST_SECTIONS for feature in self.features]
        return 2 if any(later) or any(y.compared or y.loss for y in self.labels) else 1

    def inputs(self) -> dict[str, str]:
        """The role of each column that scoring needs."""
        return {name: role for feature in self.features for name, role in feature.inputs().items()}

    def targets(self) -> list[str]:
        """The further columns that training and evaluation need."""
        return [label.name for label in self.labels] + [n for n in (self.weight, self.group) if n]

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The JSON, and the features' own tensors."""
        sections: dict[str, Any] = {section: [] for section in _FIRST_SECTIONS}
        tensors: dict[str, Any] = {}
        for feature in self.features:
            record, own = feature.state()
            sections.setdefault(feature.section, []).append(record)
            tensors |= own
        others = asdict(replace(self, features=[])) | {"labels": [y.state() for y in self.labels]}
        for name, unset in {"features": [], **_LATER_FIELDS}.items():
            if others[name] == unset:
                del others[name]
        return sections | others, tensors

    @classmethod
    def from_json(cls, record: Record, tensors: Tensors | None = None) -> "Schema":
        record = {"respelled": False, **_LATER_FIELDS, **record}
        schema = cls(**{each.name: record[each.name] for each in fields(cls)[1:]})
        schema.vocabularies = [Vocabulary(**item) for item in record["vocabularies"]]
        schema.labels = [Label(**item) for item in record["labels"]]
        features = []
        for section in _sections():
            kinds = [kind for kind in reversed(KINDS) if kind.section == section]
            for item in record[section] if section in _FIRST_SECTIONS else record.get(section, ()):
                found = (kind.from_state(dict(item), tensors or {}) for kind in kinds)
                features.append(next(filter(None, found)))
        schema.add(features)
        return schema


def _sections() -> list[str]:
    """Vectors come last, so that a model can tell their dense values from the numbers'."""
    kinds = sorted(KINDS, key=lambda kind: issubclass(kind, Vector))
    return list(dict.fromkeys([*_FIRST_SECTIONS, *(kind.section for kind in kinds)]))
