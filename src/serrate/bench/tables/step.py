"""Race our tables against one peer after another, once they are seen to agree."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from serrate.bench.limits import copy_bandwidth, random_row_rates
from serrate.bench.report import OURS, Report
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import Contender, peer_tables, serrate_tables
from serrate.bench.timing import Step, Timing, check_agreement, race
from serrate.kernels.request import row_bytes

_CALLS, _WARMUP = 6, 2


@dataclass(frozen=True)
class Race:
    peers: Sequence[str]
    optimizer: str = "RowWiseAdagrad"
    rounds: int = 5

    @property
    def requests(self) -> int:
        """Enough that none is met twice, with its rows still in the cache."""
        return _WARMUP + self.rounds * _CALLS

    def run(self, report: Report, traffic: Traffic, lookup_bits: int | None = None) -> None:
        """Time a training step, or a lookup alone in tables of `lookup_bits`."""
        case = f"{traffic.name}, {lookup_bits}-bit lookup" if lookup_bits else traffic.name
        pairs = {}
        for peer in self.peers:
            with report.unless_unable(peer, " of some or all cases"):
                pairs[peer] = self._pair(traffic, peer, lookup_bits)
        turns = list(pairs.values()) or [self._pair(traffic, None, lookup_bits)]
        ours = Timing([seconds for pair in turns for seconds in pair[OURS].seconds])
        moved, floor = _cost(traffic, lookup_bits, report)

        def rates(timing: Timing) -> dict[str, float]:
            return {"GB/s": moved / timing.median / 1e9, "% of limit": 100 * floor / timing.median}

        report.add(case, OURS, ours, rates(ours))
        for peer, pair in pairs.items():
            lead = {"speed-up": pair[peer].median / pair[OURS].median}
            report.add(case, peer, pair[peer], rates(pair[peer]) | lead)

    def _pair(self, traffic: Traffic, peer: str | None, bits: int | None) -> dict[str, Timing]:
        """Two at a time, so that large tables fit in memory."""
        gc.collect()
        optimizer = None if bits else self.optimizer
        ours = serrate_tables(traffic, optimizer, bits or 32)
        contenders = {OURS: ours}
        if peer:
            contenders[peer] = peer_tables(peer, traffic, ours.weights, optimizer, bits or 32)
        gradient = traffic.gradient()

        def work(contender: Contender) -> Step:
            if bits:
                return lambda call: contender.lookup(call % len(traffic.requests))
            return lambda call: contender.step(call % len(traffic.requests), gradient)

        with torch.set_grad_enabled(not bits), torch.sparse.check_sparse_tensor_invariants(False):
            if peer:
                check_tables(contenders, traffic, bits)
            steps = {name: work(contender) for name, contender in contenders.items()}
            return race(
                steps, rounds=self.rounds, calls=_CALLS, warmup=_WARMUP, device=traffic.device
            )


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


def _cost(traffic: Traffic, bits: int | None, report: Report) -> tuple[float, float]:
    """The bytes that one call asks for, and the seconds that the machine's limits allow it.

    The bytes count a row for every id, as FBGEMM's benchmarks do: once for a lookup, and three
    times for a step. The limit counts a row once however often it recurs, since caches serve the
    repeats, and adds the ids, the output and its gradient at the speed of a copy.
    """
    bandwidth, passes = copy_bandwidth(str(traffic.device)), 1 if bits else 2
    report.note(f"A long copy moves {bandwidth / 1e9:.1f} GB/s here.")
    moved = floor = 0.0
    for width, ids in zip(traffic.widths, traffic.ids(0), strict=True):
        size = row_bytes(width, bits) if bits and bits < 16 else width * (bits or 32) // 8
        streamed = passes * (ids.nbytes + traffic.requests[0].stride() * width * 4)
        moved += streamed + len(ids) * size * (1 if bits else 3)
        read, rewrite = size / bandwidth, 2 * size / bandwidth
        if traffic.device.type == "cpu":
            rates = random_row_rates(size)
            read, rewrite = 1 / rates.read, 1 / rates.rewrite
            report.note(
                f"Random rows of {size} bytes are read at {size / read / 1e9:.1f} GB/s here,"
                f" and rewritten at {size / rewrite / 1e9:.1f} GB/s."
            )
        floor += streamed / bandwidth + len(ids.unique()) * (read if bits else read + rewrite)
    return moved, floor
