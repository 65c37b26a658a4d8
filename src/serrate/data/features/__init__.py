"""The kinds of feature, one to a file. `feature.py` says what a kind provides."""

from serrate.data.features.category import Category
from serrate.data.features.cross import Cross
from serrate.data.features.feature import Feature
from serrate.data.features.history import History
from serrate.data.features.lists import List
from serrate.data.features.number import Number
from serrate.data.features.text import Text
from serrate.data.features.timestamp import Timestamp
from serrate.data.features.vector import Vector

# The plainest first. A column is offered to them from the last, so a new kind goes at the end.
KINDS: list[type[Feature]] = [
    Category,
    List,
    Number,
    Timestamp,
    Cross,
    Vector,
    Text,
    History,
]
