"""A rank on each card that there is, under NCCL, beside one process on the CPU."""

import warnings
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.distributed as dist

from serrate import EmbeddingBagCollection, Trainer, optim, shard
from serrate.checkpoint import load_state, save_state
from serrate.distributed import ranks
from serrate.distributed.comm.collectives import AllToAll
from serrate.distributed.launch import TIMEOUT, run_workers
from serrate.distributed.plan.placement import KINDS
from serrate.models import DLRM, WithLoss
from serrate.testing import Workload, assert_same_weights
from serrate.training import hooks
from tests.gpu import card
from tests.gpu.card import waiting_is
from tests.kernels.cuda.test_through_modules import clicks

WORLD = 2 if card.NAME == "cpu" else torch.cuda.device_count()
# Bags are long in one table and single in another, so that every route is taken.
WORKLOAD = Workload(2, (40, 9), 8, 4 * max(WORLD, 1), (5, 1), weighted=True)


def new_model():
    torch.manual_seed(0)
    return WithLoss(DLRM(EmbeddingBagCollection(WORKLOAD.configs(), True), 1, [8], [8, 1]))


def fit(model, batches):
    optimizers = [
        optim.RowWiseAdagrad(part, lr=0.05, eps=1e-3) for part in optim.split_parameters(model)
    ]
    made = [hooks.MovingAverage(0.5)]
    return Trainer(model, optimizers, made, clip_norm=0.5).fit(batches, batches[:1])


def train_as_one_process_does(kinds, folder, wanted):
    rank, world = ranks.rank(), ranks.world_size()
    mine = [batch.select_rows(torch.arange(4) + 4 * rank) for batch in clicks(WORKLOAD, 2)]
    for kind in kinds:
        task = fit(shard(new_model(), kind, device=card.NAME), mine)
        assert task.metrics == pytest.approx(wanted, abs=1e-4, nan_ok=True), kind
        save_state(f"{folder}/{kind}", task.model)
    if card.KIND == "fake":
        assert card.fake_card.settings.contexts == {rank}, "a context on another rank's card"
        sent = torch.ones(world, device="cuda")
        AllToAll(sent, [1] * world, [1] * world, "ids").wait()
        assert hasattr(sent.untyped_storage(), "recorded"), "it could be reused while NCCL reads it"
    return world, dist.get_backend()


def check_kinds(kinds):
    plain = fit(new_model(), clicks(WORKLOAD, 2))
    with TemporaryDirectory() as folder:
        arguments = kinds, folder, plain.metrics
        ran = run_workers(train_as_one_process_does, WORLD, *arguments, device=card.NAME)
        assert ran == (WORLD, "nccl" if card.KIND == "cuda" else "gloo")
        for kind in kinds:
            load_state(f"{folder}/{kind}", loaded := new_model())
            assert_same_weights(loaded, plain.model, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_every_kind_of_shard_trains_and_saves_as_one_process_does(device):
    check_kinds([*KINDS])


def waits_in_a_step(out_of_range):
    workload = Workload(4, 500, 8, 8, 6, poisson=True)
    tables = EmbeddingBagCollection(workload.configs(), out_of_range=out_of_range)
    tables = shard(tables, "row_wise", device=card.NAME)
    optimizer = optim.RowWiseAdagrad(tables.parameters())
    for features in workload.requests(2, seed=ranks.rank()):
        features = features.to(tables.device)
        with warnings.catch_warnings(record=True, action="always") as caught, waiting_is("warn"):
            tables(features).values().sum().backward()
            optimizer.step()
    return card.waits_among(caught)


@pytest.mark.slow
@pytest.mark.skipif(card.NAME == "cpu", reason="the CPU has no waits")
@pytest.mark.parametrize("out_of_range", ["raise", "skip"])
def test_routing_four_row_wise_lists_takes_one_read_by_the_host(device, out_of_range):
    waits = run_workers(waits_in_a_step, WORLD, out_of_range, device=card.NAME)
    assert len(waits) == 1, waits


def device_of_shards(backends):
    config = backends if ":" in str(backends) else "cuda:nccl"
    with pytest.MonkeyPatch.context() as patch:
        if card.KIND == "fake":  # It has no NCCL, so torch is made to answer as with one.
            patch.setattr(dist, "get_backend_config", lambda *_: config)
            patch.setattr("serrate.distributed.comm.collectives.timeout_of", lambda _: TIMEOUT)
        dist.init_process_group(backends, store=dist.HashStore(), rank=0, world_size=1)
        try:
            return shard(new_model()).model.sparse_arch.embedding_bag_collection.device
        finally:
            dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(card.NAME == "cpu", reason="NCCL needs a card")
@pytest.mark.parametrize("backends", [None, "nccl", "cpu:gloo,cuda:nccl"])
def test_every_way_to_ask_for_nccl_puts_the_tables_on_the_card(device, backends):
    assert device_of_shards(backends) == device
