"""Where every table goes and why, and what that asks of each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from serrate.distributed.plan.cluster import USABLE
from serrate.distributed.plan.costs import Costs, Load
from serrate.distributed.plan.placement import Placement


@dataclass(frozen=True)
class Plan:
    """Print it for an account of the choices."""

    costs: Costs
    placements: tuple[Placement, ...]
    reasons: tuple[str, ...]  # one a table
    loads: tuple[Load, ...]  # one a rank

    @property
    def seconds(self) -> float:
        return max(load.seconds for load in self.loads)

    def __str__(self) -> str:
        from serrate.printing import format_table  # Rich is slow to import.

        costs, cluster = self.costs, self.costs.cluster
        tables = [["table", "rows", "width", "ids a row", "kind", "ranks", "why"]]
        for placement, reason in zip(self.placements, self.reasons, strict=True):
            table, cached = placement.table, placement.cache_rows
            sizes = [f"{table.rows:,}", str(table.width), f"{sum(table.bag_lengths):g}"]
            kind = placement.kind + (f", {cached:,} rows cached" if cached else "")
            tables.append([table.name, *sizes, kind, _runs(placement.ranks), reason])
        ranks = [["rank", "weights", "state", "average", "buffers", "dense", "full"]]
        ranks[0] += ["behind caches", "sent a step", "lookup ms", "exchange ms"]
        for cells, run in groupby(range(cluster.ranks), lambda rank: self._cells(rank)):
            ranks.append([_runs(list(run)), *cells])
        mean = sum(load.seconds for load in self.loads) / cluster.ranks
        fullest = max(load.memory for load in self.loads)
        return "\n".join([
            f"Plan for {cluster.ranks} rank(s) on {len(cluster.hosts)} host(s), with"
            f" {format_bytes(cluster.memory)} each ({USABLE:.0%} of it planned), batch"
            f" {costs.batch_size:,}, {costs.optimizer}.",
            "Times and traffic are an estimate from sizes and rates, not a measurement.",
            "",
            format_table(tables[0], tables[1:], right=range(1, 4)),
            "",
            format_table(ranks[0], ranks[1:], right=range(11)),
            "",
            f"The busiest rank spends an estimated {self.seconds * 1e3:.3g} ms a step on tables"
            f" (the mean is {mean * 1e3:.3g} ms). The fullest holds {format_bytes(fullest)}.",
        ])  # fmt: skip

    def _cells(self, rank: int) -> list[str]:
        load = self.loads[rank]
        return [
            *map(format_bytes, (load.weights, load.state, load.average, load.buffers, load.dense)),
            f"{load.memory / self.costs.cluster.memory:.0%}",
            *map(format_bytes, (load.backing, load.traffic)),
            f"{load.lookup_seconds * 1e3:.2f}",
            f"{load.exchange_seconds * 1e3:.2f}",
        ]


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} PB"


def _runs(ranks: Sequence[int]) -> str:
    """Ranks 0, 1, 2, 5 give `0-2,5`."""
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
