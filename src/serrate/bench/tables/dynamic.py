"""Dynamic ids beside a fixed table and TorchRec's managed collisions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import torch

from serrate.bench.peers import load_peer
from serrate.bench.report import OURS, Report
from serrate.bench.tables.cases import STANDARD, Traffic
from serrate.bench.tables.contender import Contender, serrate_tables
from serrate.bench.timing import Timing, race
from serrate.embedding import DynamicIds
from serrate.embedding.dynamic.id_map import IdMap
from serrate.sparse import KeyedJaggedTensor
from serrate.testing import Workload

WORKLOADS = (*STANDARD[:2], replace(STANDARD[2], rows=250_000))
OPTIMIZER = "RowWiseAdagrad"
STEPS = 20  # in a turn
_ENDLESS = 2**40  # ids to draw from, where new ones keep coming
_FIXED = "fixed table"


def request_count(rounds: int) -> int:
    """Enough that none is met twice, with its ids no longer new."""
    return (1 + rounds) * STEPS


def race_turns(
    contenders: Mapping[str, Contender], gradient: torch.Tensor, rounds: int, first: int = 0
) -> dict[str, Timing]:
    """The mean seconds of a step in each turn but the first. Requests count from `first`.

    A map's cost comes in bursts, which a median of single steps would leave out.
    """

    def turn(contender: Contender, number: int) -> None:
        for step in range(STEPS):
            contender.step(first + number * STEPS + step, gradient)

    turns = {name: partial(turn, contender) for name, contender in contenders.items()}
    timings = race(turns, rounds=rounds, calls=1, warmup=1)
    return {name: timing.per(STEPS) for name, timing in timings.items()}


def race_dynamic(with_peer: bool, rounds: int, workloads: Sequence[Workload] = WORKLOADS) -> Report:
    title = f"Lookup, backward and {OPTIMIZER} step with dynamic ids"
    report = Report("tables-dynamic", title, plotted="ms a step")
    for workload in workloads:
        for endless in (False, True):
            _race(report, workload, endless, with_peer, rounds)
    return report


def _race(report: Report, workload: Workload, endless: bool, with_peer: bool, rounds: int) -> None:
    """Raw ids come from `endless` values, so that full tables evict, or from as many as fit."""
    capacity = workload.configs()[0].num_embeddings
    source = replace(workload, rows=_ENDLESS) if endless else workload
    drawn = source.requests(request_count(rounds))
    hashed = [request.with_values(request.values() % capacity) for request in drawn]
    fixed = Traffic.of("", workload.configs(), hashed)
    configs = workload.configs(dynamic=DynamicIds())
    raw = Traffic.of("", configs, [each.with_values(_scatter(each.values())) for each in drawn])
    raw = replace(raw, configs=configs)  # An init_fn would also fill every reused row.

    contenders = {OURS: serrate_tables(raw, OPTIMIZER), _FIXED: serrate_tables(fixed, OPTIMIZER)}
    tables = contenders[OURS].module
    assert tables
    id_map = next(module for module in tables.modules() if isinstance(module, IdMap))
    with torch.no_grad():
        for past in _past(source, capacity):
            tables(_for_every_table(workload, past))
            if id_map.entries[:, 1].all():
                break
    held, first = id_map.ids_and_rows()[0], raw.ids(0)[0]
    new = {"new ids %": 100 * float((id_map.find(first) < 0).float().mean())}
    if with_peer:
        with report.unless_unable("torchrec"):
            known = _for_every_table(workload, held)
            contenders["torchrec"] = load_peer("torchrec").managed_collisions(raw, known, STEPS)
            report.note(
                f"torchrec admits and evicts every {STEPS} steps, and gives new ids one shared row"
                " until then. Serrate does both at every step."
            )

    timings = race_turns(contenders, raw.gradient(), rounds)
    case = f"{workload}, {'evicting' if endless else 'all ids fit'}"
    for name, timing in timings.items():
        figures = timing.figures("ms a step")
        if name == OURS:
            figures |= new | {"times the fixed table's": timing.median / timings[_FIXED].median}
        elif name != _FIXED:
            figures["speed-up"] = timing.median / timings[OURS].median
        report.add(case, name, None, figures)


def _past(source: Workload, capacity: int) -> Iterator[torch.Tensor]:
    """Raw ids that fill a table as training would have."""
    if source.rows == capacity:
        yield _scatter(torch.randperm(capacity, generator=torch.Generator().manual_seed(0)))
    for seed in count(1):
        (request,) = replace(source, tables=1, batch=1, bag=capacity // 2).requests(1, seed=seed)
        yield _scatter(request.values())


def _for_every_table(workload: Workload, ids: torch.Tensor) -> KeyedJaggedTensor:
    lengths = torch.full([workload.tables], len(ids))
    return KeyedJaggedTensor(workload.keys, ids.repeat(workload.tables), lengths=lengths)


def _scatter(ids: torch.Tensor) -> torch.Tensor:
    """Spread ids over 63 bits, keeping them distinct."""
    return ids * 0x2545F4914F6CDD1D & 2**63 - 1
