"""Race our tables against one peer after another, once they are seen to agree."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from serrate.bench.limits import least_seconds, serial_share
from serrate.bench.report import OURS, Report
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, peer_tables, serrate_tables
from serrate.bench.timing import Step, Timing, check_agreement, race
from serrate.testing import Workload

_CALLS, _WARMUP = 6, 2
_FEW, _MANY = 100, 400  # tables


@dataclass(frozen=True)
class Race:
    peers: Sequence[str]
    optimizer: str = "RowWiseAdagrad"
    rounds: int = 5

    @property
    def requests(self) -> int:
        """Enough that none is met twice, with its rows still in the cache."""
        return _WARMUP + (self.rounds + 1) * _CALLS

    def run(self, report: Report, traffic: Traffic, lookup_bits: int | None = None) -> None:
        """Time a training step, or a lookup alone in tables of `lookup_bits`."""
        case = f"{traffic.name}, {lookup_bits}-bit lookup" if lookup_bits else traffic.name
        ours, pairs, (moved, floor, serial) = self._meet(report, traffic, lookup_bits)

        def rates(timing: Timing) -> dict[str, float]:
            return {"GB/s": moved / timing.median / 1e9, "% of limit": 100 * floor / timing.median}

        threaded = traffic.device.type == "cpu" and torch.get_num_threads() > 1
        report.add(case, OURS, ours, rates(ours) | ({"serial %": 100 * serial} if threaded else {}))
        for peer, pair in pairs.items():
            lead = {"speed-up": pair[peer].median / pair[OURS].median}
            report.add(case, peer, pair[peer], rates(pair[peer]) | lead)

    def per_table(self, report: Report, device: torch.device) -> None:
        """Note what a table adds to a step in which it has one id, from two numbers of tables."""
        seconds = []
        for tables in _FEW, _MANY:
            traffic = Traffic.generate(Workload(tables, 100, 16, 1), self.requests, device)
            ours, pairs, _ = self._meet(report, traffic, None)
            seconds.append({OURS: ours} | {peer: pair[peer] for peer, pair in pairs.items()})
        for name, many in seconds[1].items():
            added = (many.median - seconds[0][name].median) / (_MANY - _FEW)
            report.add("One more table", name, figures={"µs a step": added * 1e6})

    def _meet(
        self, report: Report, traffic: Traffic, bits: int | None
    ) -> tuple[Timing, dict[str, dict[str, Timing]], tuple[float, float, float]]:
        """Our calls; each peer's, beside ours; and the bytes, least seconds and serial share."""
        pairs, optimizer = {}, None if bits else self.optimizer
        gradient, count = traffic.gradient(), len(traffic.requests)

        def work(contender: Contender) -> Step:
            if bits:
                return lambda call: contender.lookup(call % count)
            return lambda call: contender.step(call % count, gradient)

        def pair(peer: str | None) -> dict[str, Timing]:
            """Two at a time, so that large tables fit in memory."""
            gc.collect()
            contenders = {OURS: serrate_tables(traffic, optimizer, bits or 32)}
            weights = contenders[OURS].weights
            if peer:
                contenders[peer] = peer_tables(peer, traffic, weights, optimizer, bits or 32)
                check_tables(contenders, traffic, bits)
            steps = {name: work(contender) for name, contender in contenders.items()}
            timings = race(
                steps, rounds=self.rounds, calls=_CALLS, warmup=_WARMUP, device=traffic.device
            )
            if not costs:
                serial = serial_share(steps[OURS], range(self.requests - _CALLS, self.requests))
                costs.append((*_cost(traffic, weights, not bits), serial))
            return timings

        costs: list[tuple[float, float, float]] = []
        with torch.set_grad_enabled(not bits), torch.sparse.check_sparse_tensor_invariants(False):
            for peer in self.peers:
                with report.unless_unable(peer, " of some or all cases"):
                    pairs[peer] = pair(peer)
            turns = list(pairs.values()) or [pair(None)]
        return Timing([s for turn in turns for s in turn[OURS].seconds]), pairs, costs[0]


def check_tables(contenders: Mapping[str, Contender], traffic: Traffic, bits: int | None) -> None:
    """The same output; and, under the same rule, the same touched rows after each of two steps."""
    # FBGEMM rounds an 8-bit row's scale and bias to fp16, and ours stay in fp32.
    error = 2e-4 * int(traffic.requests[0].lengths().max()) if bits == 8 else 1e-4
    outputs = {name: {"output": each.lookup(0)} for name, each in contenders.items()}
    check_agreement(outputs, rtol=1e-4, atol=error)
    if bits or not all(each.same_rule for each in contenders.values()):
        return
    for request in (0, len(traffic.requests) - 1):
        touched = [ids.unique() for ids in traffic.ids(request)]
        rows = {}
        for name, contender in contenders.items():
            contender.step(request, traffic.gradient())
            tables = zip(traffic.configs, contender.weights, touched, strict=True)
            rows[name] = {f"{config.name}'s touched rows": w[ids] for config, w, ids in tables}
        check_agreement(rows, rtol=1e-4, atol=1e-5)


def _cost(traffic: Traffic, weights: Sequence[Tensor], trains: bool) -> tuple[float, float]:
    """The bytes that one call asks for, and the least seconds that this machine needs for it.

    The bytes count a row for every id, as FBGEMM's benchmarks do: once for a lookup, and three
    times for a step.
    """
    ids, request = traffic.ids(0), traffic.requests[0]
    outputs = (1 + trains) * 4 * request.stride() * sum(traffic.widths)
    streamed = request.values().nbytes + outputs
    rows = sum(len(own) * w.shape[1] * w.itemsize for own, w in zip(ids, weights, strict=True))
    floor = least_seconds(weights, [own.unique() for own in ids], streamed, trains)
    return streamed + rows * (3 if trains else 1), floor
