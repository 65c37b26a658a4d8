"""The ways to cut a table, and which rank holds which part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from serrate.distributed.plan.cluster import Cluster
from serrate.distributed.tables.regions import Region
from serrate.errors import SerrateError


class Kind(NamedTuple):
    cut: Literal["rows", "columns"] | None  # None: each holder has the whole table
    among: Literal["rank", "host", "cluster"]


KINDS = {
    "table_wise": Kind(None, "rank"),
    "data_parallel": Kind(None, "cluster"),
    "table_row_wise": Kind("rows", "host"),
    "row_wise": Kind("rows", "cluster"),
    "table_column_wise": Kind("columns", "host"),
    "column_wise": Kind("columns", "cluster"),
}


@dataclass(frozen=True)
class TableShape:
    """All that a planner knows of a table."""

    name: str
    rows: int
    width: int
    bag_lengths: tuple[float, ...] = (1.0,)  # the mean number of ids a row, for each feature
    element_bytes: int = 4
    pooled: bool = True
    dynamic: bool = False
    trained: bool = True
    cache_rows: int = 0  # if the user has put it behind a row cache

    def __post_init__(self) -> None:
        if not (0 < self.rows < 2**63 and 0 < self.width < 2**31):
            raise SerrateError(
                f"table {self.name!r} has {self.rows} rows of width {self.width}. Rows must number"
                " 1 to 2^63, and the width be 1 to 2^31."
            )
        if not all(0 <= length < 2**31 for length in self.bag_lengths):
            raise SerrateError(
                f"table {self.name!r} has bag lengths {self.bag_lengths}. Give 0 to 2^31 ids a bag."
            )


@dataclass(frozen=True)
class Placement:
    """A table cut evenly among `ranks`, in their order. No rank holds two parts of one table."""

    table: TableShape
    kind: str
    ranks: tuple[int, ...]
    cache_rows: int = 0  # if not 0, each shard lies behind a row cache of this size

    @property
    def cut(self) -> str | None:
        return KINDS[self.kind].cut

    @property
    def replicated(self) -> bool:
        return self.kind == "data_parallel"

    @cached_property
    def first_rows(self) -> tuple[int, ...]:
        """Where each row shard starts. Under any other cut, there is one."""
        return tuple(dict.fromkeys(self.region(rank).start[0] for rank in self.ranks))

    def region(self, rank: int) -> Region:
        """A rank that has no part holds no rows. Earlier ranks get the larger parts."""
        start, size = [0, 0], [self.table.rows, self.table.width]
        if rank not in self.ranks:
            size[0] = 0
        elif self.cut:
            axis, index = int(self.cut == "columns"), self.ranks.index(rank)
            each, left = divmod(size[axis], len(self.ranks))
            start[axis], size[axis] = index * each + min(index, left), each + (index < left)
        return Region(tuple(start), tuple(size))


def placements_of(table: TableShape, choice: str, cluster: Cluster) -> list[Placement]:
    """Every placement that a choice such as `row_wise` or `column_wise:0,2` allows."""
    kind, _, listed = str(choice).partition(":")
    if kind not in KINDS:
        raise SerrateError(
            f"table {table.name!r} cannot be sharded as {choice!r}. Choose from"
            f" {', '.join(KINDS)}, and add ranks if you wish, as in 'row_wise:0,1'."
        )
    if kind == "data_parallel" and (table.dynamic or table.cache_rows):
        raise SerrateError(
            f"table {table.name!r} has dynamic ids or a row cache, so its copies on different ranks"
            " would not stay alike. Choose any kind but data_parallel."
        )
    cut, among = KINDS[kind]
    everyone: tuple[int, ...] = tuple(range(cluster.ranks))
    singles: list[tuple[int, ...]] = [(rank,) for rank in everyone]
    spans = {"rank": singles, "host": cluster.hosts, "cluster": [everyone]}[among]
    groups = [_listed_ranks(table, kind, listed, spans)] if listed else spans
    most = {"rows": table.rows, "columns": table.width, None: cluster.ranks}[cut]
    return [Placement(table, kind, group[:most]) for group in groups]


def _listed_ranks(
    table: TableShape, kind: str, listed: str, spans: Sequence[tuple[int, ...]]
) -> tuple[int, ...]:
    chosen = {int(word) if word.strip().isdecimal() else -1 for word in listed.split(",")}
    if kind == "data_parallel" or not any(chosen <= set(span) for span in spans):
        raise SerrateError(
            f"table {table.name!r} cannot be {kind} on ranks {listed}. The ranks are 0 to"
            f" {spans[-1][-1]}; table_wise takes one, the other table_ kinds those of one host,"
            " and data_parallel no list."
        )
    return tuple(sorted(chosen))
