"""The `growth` suite: dynamic ids beside a fixed table and TorchRec's managed collisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import torch

from serrate.bench.report import OURS, Report
from serrate.bench.tables.cache import race_file
from serrate.bench.tables.cases import STANDARD, Traffic
from serrate.bench.tables.contender import Contender, Unable, needs, serrate_tables
from serrate.bench.tables.turns import OPTIMIZER, STEPS, race_turns, request_count
from serrate.embedding import DynamicIds
from serrate.embedding.dynamic.id_map import IdMap
from serrate.sparse import KeyedJaggedTensor
from serrate.testing import Workload

WORKLOADS = (*STANDARD[:2], replace(STANDARD[2], rows=250_000))
_ENDLESS = 2**40  # ids to draw from, where new ones keep coming
_FIXED = "fixed table"


def run_growth(peers: Sequence[str], rounds: int) -> Iterator[Report]:
    title = f"Lookup, backward and {OPTIMIZER} step with dynamic ids"
    report = Report("tables-dynamic", title, plotted="ms a step")
    for workload in WORKLOADS:
        for endless in (False, True):
            race_dynamic(report, workload, endless, "torchrec" in peers, rounds)
    yield report
    yield race_file(rounds)


def race_dynamic(
    report: Report, workload: Workload, endless: bool, with_peer: bool, rounds: int
) -> None:
    """Raw ids come from `endless` values, so that full tables evict, or from as many as fit."""
    capacity = workload.configs()[0].num_embeddings
    source = replace(workload, rows=_ENDLESS) if endless else workload
    drawn, cpu = source.requests(request_count(rounds)), torch.device("cpu")
    hashed = [request.with_values(request.values() % capacity) for request in drawn]
    fixed = Traffic.of("", workload.configs(), hashed, cpu)
    configs = workload.configs(dynamic=DynamicIds())
    raw = Traffic.of("", configs, [_as_raw(request) for request in drawn], cpu)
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
        try:
            contenders["torchrec"] = _managed_collisions(raw, _for_every_table(workload, held))
        except Unable as reason:
            report.note(f"torchrec was left out: {reason}.")
        else:
            report.note(
                f"torchrec admits and evicts every {STEPS} steps, and gives new ids one shared row"
                " until then. Serrate does both at every step."
            )

    timings = race_turns(contenders, raw.gradient(), rounds)
    case = f"{workload}, {'evicting' if endless else 'all ids fit'}"
    for name, timing in timings.items():
        figures = {"ms a step": timing.median * 1e3, "spread %": timing.spread * 100}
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


def _as_raw(request: KeyedJaggedTensor) -> KeyedJaggedTensor:
    return request.with_values(_scatter(request.values()))


def _scatter(ids: torch.Tensor) -> torch.Tensor:
    """Spread ids over 63 bits, keeping them distinct."""
    return ids * 0x2545F4914F6CDD1D & 2**63 - 1


def _managed_collisions(traffic: Traffic, past: KeyedJaggedTensor) -> Contender:
    """TorchRec's LRU maps, holding the ids of `past`, before its fastest tables."""
    with needs("torchrec"):
        import torchrec
        from torchrec.modules import mc_modules
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    def theirs(r: KeyedJaggedTensor) -> object:
        return torchrec.KeyedJaggedTensor(r.keys(), r.values(), None, r.lengths()).sync()

    configs = [
        torchrec.EmbeddingBagConfig(
            c.num_embeddings, c.embedding_dim, c.name, feature_names=list(c.feature_names)
        )
        for c in traffic.configs
    ]
    maps = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, traffic.device, mc_modules.LRU_EvictionPolicy(), STEPS
        )
        for config in configs
    }
    managed = mc_modules.ManagedCollisionCollection(maps, configs)
    tables = FusedEmbeddingBagCollection(
        configs, torchrec.optim.RowWiseAdagrad, {"lr": 0.01, "eps": 1e-8}, device=traffic.device
    )
    inputs = [theirs(request) for request in traffic.requests]
    managed(theirs(past))

    def lookup(request: int) -> torch.Tensor:
        output: torch.Tensor = tables(managed(inputs[request])).values()
        managed.evict()
        return output

    return Contender(lookup, [])
