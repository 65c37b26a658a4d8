"""What a shard costs its rank: an estimate from sizes and rates, with ids spread evenly."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import expm1
from typing import NamedTuple

from serrate.distributed.plan.cluster import Cluster
from serrate.distributed.plan.placement import Placement, TableShape
from serrate.errors import SerrateError
from serrate.kernels.rules import RULES, Rule

_CACHE_LINE = 64  # A narrower row costs as much to read.
_SORT_BYTES = 64  # What it takes to sort an id to its row shard.
_BUCKET_SECONDS = 2e-6  # The host's work for one feature of one rank, however few its ids.
_STEP_BYTES = 56  # What an update holds for each id, to sort it by row.
_CLOCK_BYTES = 8  # A row's share of a moving average's clocks.
# A dense weight, its gradient, two moments, and the joined copies that an all-reduce or step makes.
_DENSE_COPIES = 8
_MAP_BYTES = 32  # A row's share of a dynamic table's id map.
_CACHE_BYTES = 4  # A row's share of a row cache's index.


class Load(NamedTuple):
    """Bytes held, bytes sent a step, and seconds a step."""

    weights: float = 0
    state: float = 0
    buffers: float = 0
    backing: float = 0
    traffic: float = 0
    lookup_seconds: float = 0
    exchange_seconds: float = 0
    average: float = 0
    dense: float = 0

    @property
    def memory(self) -> float:
        return self.weights + self.state + self.average + self.buffers + self.dense

    @property
    def seconds(self) -> float:
        return self.lookup_seconds + self.exchange_seconds

    def plus(self, other: "Load") -> "Load":
        return Load(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Costs:
    cluster: Cluster
    batch_size: int  # over all ranks
    optimizer: str
    exchange_bytes: int = 4
    average: bool = False  # whether a moving average of the weights is kept
    dense_parameters: float = 0

    def __post_init__(self) -> None:
        if not 0 < self.batch_size < 2**40:
            raise SerrateError(f"the batch size is {self.batch_size}, but must be 1 to 2^40.")
        if not 0 <= self.dense_parameters < 2**63:
            raise SerrateError(f"cannot plan for {self.dense_parameters} dense parameters.")
        _rule(self.optimizer)

    def base_load(self, tables: Sequence[TableShape]) -> Load:
        """What every rank holds, wherever the tables go: its rows' lookups, and the dense model."""
        vectors = sum(
            table.width * (len(table.bag_lengths) if table.pooled else sum(table.bag_lengths))
            for table in tables
        )
        # They arrive and are put in order, and their gradients go the same way back.
        buffers = 4 * 4 * vectors * self.batch_size / self.cluster.ranks
        dense = 4 * self.dense_parameters * (_DENSE_COPIES + self.average)
        return Load(buffers=buffers, dense=dense)

    def row_bytes(self, placement: Placement, width: int) -> tuple[int, int]:
        """The bytes of one row's weights, and of its optimizer state."""
        rule = _rule(self.optimizer)
        moments = rule.first * width + {"element": width, "row": 1, None: 0}[rule.second]
        return width * placement.table.element_bytes, 4 * moments * placement.table.trained

    def load(self, placement: Placement, rank: int) -> Load:
        table, cluster, world = placement.table, self.cluster, self.cluster.ranks
        rows, width = placement.region(rank).size
        weight, state = self.row_bytes(placement, width)
        share = 1 / world if placement.replicated else rows / table.rows
        ids = [self.batch_size * length * share for length in table.bag_lengths]
        touched = _distinct(rows, sum(ids))
        moved = sum(ids) * max(weight, _CACHE_LINE)
        moved += table.trained * (sum(ids) * 4 * width + 2 * touched * (weight + state))
        passes = 1 + table.trained

        if placement.replicated:
            buffers = table.trained * rows * (width + 1) * 4.0
            traffic, moved = 2 * buffers * (world - 1) / world, moved + 6 * buffers
            buffers *= 4  # Its gradient is made whole, joined to the others, averaged and copied.
            link = cluster.host_bandwidth if len(cluster.hosts) == 1 else cluster.network_bandwidth
            exchange_seconds = traffic / link
        else:
            replies = sum(self._replies(placement, rows, count) for count in ids)
            sent = 8 * sum(ids) / share if table.dynamic else 4 * sum(ids)
            spread = sent + passes * replies * width * self.exchange_bytes
            buffers = 6 * sent + passes * replies * width * 4  # The pipeline holds three batches.
            traffic, moved = spread * (world - 1) / world, moved + 2 * spread
            moved += (placement.cut == "rows") * sum(ids) * _SORT_BYTES
            exchange_seconds = cluster.seconds_to_spread(spread)
            if placement.kind == "table_row_wise" and table.pooled and len(cluster.hosts) > 1:
                exchange_seconds = self._host_reduced(placement, spread, width, passes)
            rule = _rule(self.optimizer)
            if placement.cut == "columns" and table.trained:
                sums = (rule.second == "row") + 2 * rule.norms
                exchange_seconds += sums * cluster.latency * (len(placement.ranks) > 1)

        buckets = len(ids) * (1 if placement.replicated else world)
        lookup_seconds, backing = moved / cluster.memory_bandwidth + buckets * _BUCKET_SECONDS, 0
        buffers += table.dynamic * table.rows * _MAP_BYTES + table.trained * sum(ids) * _STEP_BYTES
        average = self.average * table.trained * rows * (4 * width + _CLOCK_BYTES)
        if placement.cache_rows:
            backing, buffers = rows * (weight + state), buffers + rows * _CACHE_BYTES
            misses = touched * max(0, 1 - placement.cache_rows / rows)
            lookup_seconds += passes * misses * (weight + state) / cluster.backing_bandwidth
            rows = min(rows, placement.cache_rows)
            if not cluster.on_cpus:  # No cache holds the average, which is whole in host memory.
                backing, average = backing + average, 0
        held = rows * weight, rows * state, buffers, backing
        return Load(*held, traffic, lookup_seconds, exchange_seconds, average)

    def _replies(self, placement: Placement, rows: int, ids: float) -> float:
        """How many vectors go back for a feature: its bags, or its distinct rows if fewer."""
        world, table = self.cluster.ranks, placement.table
        if table.dynamic:
            return self.batch_size if table.pooled else ids * table.rows / rows
        distinct = world * _distinct(rows, ids / world)
        return min(self.batch_size, distinct) if table.pooled else distinct

    def _host_reduced(self, placement: Placement, spread: float, width: int, passes: int) -> float:
        """A host adds up its parts of a long bag first, so that one vector crosses the network."""
        bags = self.batch_size * len(placement.table.bag_lengths) / len(placement.ranks)
        summed = passes * bags * width * self.exchange_bytes
        if spread <= summed:
            return self.cluster.seconds_to_spread(spread)
        within = spread / self.cluster.host_bandwidth + passes * self.cluster.latency
        return within + self.cluster.seconds_to_spread(summed)


def _distinct(rows: int, ids: float) -> float:
    return -rows * expm1(-ids / rows)


def _rule(optimizer: str) -> Rule:
    rules = {name.replace("_", ""): rule for name, rule in RULES.items()} | {"adamw": RULES["adam"]}
    rule = rules.get(optimizer.replace("_", "").lower())
    if rule is None:
        raise SerrateError(
            f"cannot size the state of optimizer {optimizer!r}. Name one in serrate.optim, such as"
            " RowWiseAdagrad or Adam."
        )
    return rule
