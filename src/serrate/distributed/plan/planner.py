"""Placing tables on ranks, so that all fit and the busiest rank is as quick as may be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil, inf

from serrate.distributed.plan.cluster import USABLE, Cluster
from serrate.distributed.plan.costs import Costs, Load
from serrate.distributed.plan.placement import KINDS, Placement, TableShape, placements_of
from serrate.distributed.plan.sharding_plan import Plan, format_bytes
from serrate.errors import SerrateError

_NARROWEST = 32  # Unasked, columns are cut no finer: every shard is sent all of the table's ids.
_CACHED_BATCHES = 4  # The least that a row cache holds: this batch, the next, and room to reuse.

Option = tuple[Placement, list[Load]]  # with the load on each of its ranks


def plan_tables(
    tables: Sequence[TableShape],
    cluster: Cluster,
    sharding: Mapping[str, str] | str | None = None,
    *,
    batch_size: int,
    optimizer: str = "RowWiseAdagrad",
    exchange_bytes: int = 4,
    average: bool = False,
    dense_parameters: float = 0,
) -> Plan:
    """`sharding` fixes the kind of some tables, or with one string of all of them."""
    names = [table.name for table in tables]
    choices = dict.fromkeys(names, sharding) if isinstance(sharding, str) else dict(sharding or {})
    if unknown := [name for name in choices if name not in names]:
        raise SerrateError(
            f"the sharding names {unknown[0]!r}, which is not a table. The tables are {names}."
        )
    costs = Costs(cluster, batch_size, optimizer, exchange_bytes, average, dense_parameters)
    planner = _Planner(tables, choices, costs)
    while True:
        by_size = planner.order(lambda load: load.memory)
        by_time = planner.order(lambda load: load.seconds)
        plans = [planner.place(order, thrifty=False) for order in (by_time, by_size)]
        if fitting := [plan for plan in plans if isinstance(plan, Plan)]:
            return min(fitting, key=lambda plan: plan.seconds)
        if isinstance(last := planner.place(by_size, thrifty=True), Plan):
            return last
        if not (cluster.backing and planner.cache_more()):
            raise SerrateError(last)


class _Planner:
    """Greedy: the dearest table first, each where it least delays the step."""

    def __init__(self, tables: Sequence[TableShape], choices: Mapping[str, str], costs: Costs):
        self.tables, self.choices, self.costs = tables, choices, costs
        self.cluster, self.room = costs.cluster, costs.cluster.memory * USABLE
        self.cached: list[int] = []  # the tables that the planner put behind a cache
        self.cache_room = self.room / 2
        self.options = [self._options(index) for index in range(len(tables))]

    def order(self, measure: Callable[[Load], float]) -> list[int]:
        """The dearest first; but before all, those whose ranks the user chose."""
        return sorted(
            range(len(self.tables)),
            key=lambda i: (":" not in self._choice(i), -self._least(i, measure)),
        )

    def place(self, order: Sequence[int], thrifty: bool) -> Plan | str:
        """A plan, or why there is none. With `thrifty`, memory comes before time."""
        loads = [self.costs.base_load(self.tables)] * self.cluster.ranks
        fair = sum(self._least(index, lambda load: load.seconds) for index in order) / len(loads)
        placed: dict[int, tuple[Placement, str]] = {}
        for index in order:
            peak = max(fair, *(load.seconds for load in loads))
            scored = [(self._score(o, loads, peak, thrifty), o) for o in self.options[index]]
            scored.sort(key=lambda pair: pair[0])
            score, (placement, parts) = scored[0]
            if score[0] == inf:
                return self._refusal(index, loads)
            placed[index] = placement, self._reason(index, scored, thrifty)
            for rank, part in zip(placement.ranks, parts, strict=True):
                loads[rank] = loads[rank].plus(part)
        placements = tuple(placed[index][0] for index in sorted(placed))
        reasons = tuple(placed[index][1] for index in sorted(placed))
        return Plan(self.costs, placements, reasons, tuple(loads))

    def cache_more(self) -> bool:
        """Put the largest table left behind a row cache; or, with none left, shrink the caches."""
        left = [
            index
            for index, table in enumerate(self.tables)
            if index not in self.cached
            and not (table.cache_rows or table.dynamic)
            and not self._choice(index).startswith("data_parallel")
            and table.rows > 2 * self._least_cache(table)
        ]
        if left:
            self.cached.append(max(left, key=lambda i: self._least(i, lambda load: load.memory)))
        else:
            self.cache_room /= 4
        for index in self.cached:
            self.options[index] = self._options(index)
        return bool(self.cached) and self.cache_room > self.room / 1000

    def _choice(self, index: int) -> str:
        return str(self.choices.get(self.tables[index].name, ""))

    def _options(self, index: int) -> list[Option]:
        table, cached = self.tables[index], index in self.cached
        if table.name in self.choices:
            placements = placements_of(table, self._choice(index), self.cluster)
        else:
            placements = [p for kind in KINDS for p in self._unasked(table, kind, cached)]
        options: list[Option] = []
        shapes: dict[tuple[str, int], list[Load]] = {}  # Loads do not depend on which ranks.
        for placement in placements:
            if cached or table.cache_rows:
                placement = replace(placement, cache_rows=self._cache_rows(placement))
            if (shape := (placement.kind, len(placement.ranks))) not in shapes:
                shapes[shape] = [self.costs.load(placement, rank) for rank in placement.ranks]
            options.append((placement, shapes[shape]))
        return options

    def _unasked(self, table: TableShape, kind: str, cached: bool) -> list[Placement]:
        cut, among = KINDS[kind]
        if kind == "data_parallel" and (table.dynamic or table.cache_rows or cached):
            return []
        if kind != "table_wise" and self.cluster.ranks == 1:
            return []
        if among == "host" and len(self.cluster.hosts) in (1, self.cluster.ranks):
            return []
        whole = placements_of(table, kind, self.cluster)
        if cut != "columns":
            return whole
        return [
            replace(placement, ranks=placement.ranks[first : first + count])
            for placement in whole
            for count in (2**power for power in range(1, len(placement.ranks).bit_length()))
            if table.width >= count * _NARROWEST
            for first in range(0, len(placement.ranks) - count + 1, count)
        ]

    def _least_cache(self, table: TableShape) -> int:
        return ceil(_CACHED_BATCHES * self.costs.batch_size * max(1, sum(table.bag_lengths)))

    def _cache_rows(self, placement: Placement) -> int:
        rows, width = placement.region(placement.ranks[0]).size
        fair = int(self.cache_room / max(1, len(self.cached)))
        fair //= sum(self.costs.row_bytes(placement, width))
        return min(
            rows, placement.table.cache_rows or max(fair, self._least_cache(placement.table))
        )

    def _least(self, index: int, measure: Callable[[Load], float]) -> float:
        return min(sum(map(measure, parts)) for _, parts in self.options[index])

    def _score(
        self, option: Option, loads: Sequence[Load], peak: float, thrifty: bool
    ) -> tuple[float, ...]:
        """Less is better: the busiest rank's time plus the mean added, then the own ranks' load."""
        placement, parts = option
        pairs = list(zip([loads[rank] for rank in placement.ranks], parts, strict=True))
        memory = max(load.memory + part.memory for load, part in pairs)
        backing = max(load.backing + part.backing for load, part in pairs)
        # The user answers for the room behind a cache that the user asked for.
        spills = placement.cache_rows and not placement.table.cache_rows
        if memory > self.room or (spills and backing > self.cluster.backing):
            return (inf,)
        seconds = max(load.seconds + part.seconds for load, part in pairs)
        added = sum(part.seconds for part in parts) / len(loads)
        if thrifty:
            return memory + sum(part.memory for part in parts) / len(loads), seconds
        return max(peak, seconds) + added, seconds, memory

    def _reason(
        self, index: int, scored: Sequence[tuple[tuple[float, ...], Option]], thrifty: bool
    ) -> str:
        placement = scored[0][1][0]
        whole = [score for score, (other, _) in scored if other.kind == "table_wise"]
        if index in self.cached:
            return "the tables do not all fit in memory"
        if self._choice(index):
            return "as asked"
        if whole[0][0] == inf:
            return "no one rank has room for it"
        if thrifty:
            return "memory is tight"
        if placement.replicated:
            return "its gradient is cheaper to send than its lookups"
        if placement.cut:
            return "too much work for one rank"
        return "whole, on the least busy rank"

    def _refusal(self, index: int, loads: Sequence[Load]) -> str:
        table = self.tables[index]
        placement, parts = min(self.options[index], key=lambda option: option[1][0].memory)
        held = [loads[rank] for rank in placement.ranks]
        needed, there, what = parts[0].memory, self.room - min(h.memory for h in held), "memory"
        if needed <= there and parts[0].backing:
            needed, what = parts[0].backing, "room behind the row cache"
            there = self.cluster.backing - max(load.backing for load in held)
        elif needed <= there:
            there = self.room - max(load.memory for load in held)
        there = max(there, 0)
        total = sum(part.backing or part.memory for part in parts)
        averaged = self.costs.average and table.trained
        kept = f"{self.costs.optimizer}'s state" + " and the weights' average" * averaged
        cheaper = "set average = 0 under [training] (--no-average in a plan), " * averaged
        return (
            f"table {table.name!r} ({table.rows:,} x {table.width}) does not fit. With"
            f" {kept} it needs {format_bytes(total)}; as {placement.kind}"
            f" on {len(parts)} rank(s) that is {needed:,.0f} bytes ({format_bytes(needed)}) of"
            f" {what} a rank, and {there:,.0f} bytes ({format_bytes(there)}) are there. Add ranks"
            f" or memory, {cheaper}narrow the table, store it in 16 bits, or give it room behind a"
            " row cache."
        )
