"""A sharded DLRM step against TorchRec's, on local ranks."""

import copy
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch

from serrate.bench.peers import load_peer
from serrate.bench.report import OURS, Report
from serrate.bench.timing import Step, check_agreement, race
from serrate.bench.train.dlrm import DENSE_FEATURES, RATES, SHAPES, Shape, plain_loop
from serrate.bench.train.latency import hide_latency
from serrate.distributed import ranks, shard
from serrate.distributed.comm import collectives
from serrate.distributed.launch import run_workers
from serrate.errors import SerrateError
from serrate.models import WithLoss
from serrate.optim import RowWiseAdagrad
from serrate.pipeline import TrainPipeline
from serrate.sparse import Batch

_CALLS, _WARMUP = 6, 2
_LIMIT = "no exchange"


def race_sharded(workers: int, peers: Sequence[str], rounds: int) -> Report:
    if workers < 2:
        raise SerrateError("a sharded step needs --workers 2 or more.")
    return run_workers(race_on_ranks, workers, SHAPES, "torchrec" in peers, rounds, device="cpu")


def race_on_ranks(shapes: Sequence[Shape], against_torchrec: bool, rounds: int) -> Report:
    """Every rank calls this. They meet in each step, so any one's clock will do."""
    report = Report("train-sharded", f"A pipelined DLRM step on {ranks.world_size()} ranks")
    report.note(
        f"B is the global batch, and each rank has {torch.get_num_threads()} thread(s). TorchRec"
        " runs TrainPipelineSparseDist through gloo, and Serrate `ids` through"
        f" {'shared memory' if collectives.link() else 'gloo'}. With `{_LIMIT}`, each rank trains"
        " an unsharded model of its own on its rows, which no sharding can beat."
    )
    for shape in shapes:
        torch.manual_seed(0)
        dlrm, batches, runs = shape.model(), own_batches(shape, _WARMUP + rounds * _CALLS), {}
        if against_torchrec:
            with report.unless_unable("torchrec"):
                peer = load_peer("torchrec")
                runs["torchrec"] = peer.pipelined_losses(shape, dlrm.state_dict(), batches)
        alone = WithLoss(copy.deepcopy(dlrm))
        unsharded = plain_loop(alone, [RowWiseAdagrad(alone.parameters(), **RATES)], cycle(batches))
        model = shard(WithLoss(dlrm), batch_size=shape.workload.batch)
        optimizer = RowWiseAdagrad(model.parameters(), **RATES)
        ours = TrainPipeline(model, optimizer, ahead="ids").run(batches * 2)
        runs = {OURS: (loss for loss, _ in ours), **runs}
        first = {name: {"losses": torch.stack(list(islice(run, 4)))} for name, run in runs.items()}
        check_agreement(first, rtol=1e-3, atol=0)
        steps = {name: _step_of(run) for name, run in (runs | {_LIMIT: unsharded}).items()}
        timings = race(steps, rounds=rounds, calls=_CALLS, warmup=_WARMUP)
        report.add_race(str(shape), {name: timings[name] for name in runs})
        report.add(str(shape), _LIMIT, timings[_LIMIT])
        ours.close()
        if shape is shapes[-1]:
            hide_latency(report, model, optimizer, batches, rounds)
    return report


def own_batches(shape: Shape, count: int) -> list[Batch]:
    rows = shape.workload.batch
    mine = torch.arange(rows).tensor_split(ranks.world_size())[ranks.rank()]
    # A label that follows from the features, so that a step's effect shows in the next loss.
    return [
        Batch(numbers, ids, (numbers[:, : shape.top[-1]] > 0).float()).select_rows(mine)
        for ids in shape.workload.requests(count)
        for numbers in [torch.randn(rows, DENSE_FEATURES)]
    ]


def _step_of(run: Iterator[object]) -> Step:
    return lambda _: next(run)
