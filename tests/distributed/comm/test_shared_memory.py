"""Exchanges through shared memory, and through gloo wherever that cannot be had."""

import errno
import mmap
import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from serrate.distributed import ranks
from serrate.distributed.comm import collectives, shared_memory
from serrate.distributed.comm.shared_memory import link_ranks

from ..cases import (
    assert_close,
    assert_identical,
    every_kind,
    mine,
    new_batches,
    new_model,
    on_two,
    on_two_and_three,
    piped,
    sharded,
)

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def swap(link, parts, channel=0, seconds=300):
    link.finish(channel, received := link.start(channel, parts), seconds)
    return received


def memory_files():
    files = [file for file in Path("/proc/self/fd").iterdir() if file.exists()]
    return {file.stat().st_ino: file.stat().st_blocks * 512 for file in files if is_ours(file)}


def is_ours(file):
    return str(file.readlink()).startswith("/memfd:serrate-")


@every_kind
@on_two_and_three
def test_gloo_trains_what_shared_memory_does(world, kind):
    batches, models = mine(new_batches(3)), [sharded(new_model(), kind) for _ in range(2)]
    with patch.object(dist, "all_to_all_single", None):
        piped(models[0], batches, "lookup")
    with patch.object(collectives, "link", lambda: None):
        piped(models[1], batches, "lookup")
    # Only a sum of three gradients has an order.
    (assert_identical if world == 2 else assert_close)(*models)


@on_two_and_three
def test_messages_that_are_held_stay_intact_and_the_others_memory_is_used_again(world):
    before, link, me = memory_files(), link_ranks(), dist.get_rank()

    def message(number, sender, addressee):
        return torch.full([number % 5 * 3000], 100 * number + 10 * sender + addressee)

    held = {}
    for number in range(1000):
        parts = swap(link, [message(number, me, rank) for rank in range(world)], number % 2)
        if number % 101 == 0:
            held[number] = parts
    for number, parts in held.items():
        for rank, part in enumerate(parts):
            assert torch.equal(part, message(number, rank, me))
    assert max(size for file, size in memory_files().items() if file not in before) < 4e6


@on_two
def test_messages_that_pile_up_cost_few_descriptors_under_a_timeout_of_a_year(world):
    link, before = link_ranks(), len(os.listdir("/proc/self/fd"))
    held = [swap(link, [torch.ones(1)] * 2, seconds=365 * 86400) for _ in range(200)]
    assert len(os.listdir("/proc/self/fd")) - before < len(held) / 10


@on_two
def test_losses_that_are_kept_with_their_graphs_keep_no_shared_memory(world):
    model, link = sharded(new_model(), "table_wise"), link_ranks()
    (batch,), before, losses = mine(new_batches(1)), memory_files(), []
    with patch.object(collectives, "link", lambda: link):
        for _ in range(50):
            losses.append(model(batch)[0])
            losses[-1].backward()
    grown = [size - before[file] for file, size in memory_files().items()]
    assert 0 < max(grown) < len(losses) * mmap.PAGESIZE


def refuse(*_):
    raise OSError(errno.EPERM, "not permitted")


@on_two
def test_one_rank_that_is_out_of_reach_leaves_all_with_gloo_and_no_file(world):
    before = memory_files().keys()
    for owner, name, stand_in in [
        (shared_memory, "host_name", lambda: "another host"),
        (os, "getpid", os.getppid),  # as in a container, whose numbers mean others outside it
        (os, "memfd_create", refuse),
        (os, "open", refuse),
    ]:
        with patch.object(owner, name, stand_in if dist.get_rank() else getattr(owner, name)):
            assert link_ranks() is None, name
    assert memory_files().keys() <= before


@on_two
def test_a_silent_rank_is_awaited_asleep_and_for_a_bounded_time(world):
    link = link_ranks()
    if dist.get_rank() == 0:
        start = time.thread_time()
        with pytest.raises(ranks.RankFailed, match=r"rank 1, which sent nothing for 0\.3 seconds"):
            swap(link, [torch.ones(1)] * 2, seconds=0.3)
        assert time.thread_time() - start < 0.15
    ranks.gather(None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@on_two
def test_a_rank_that_ends_is_missed_at_once_though_its_forked_child_lives(world):
    link = link_ranks()
    if dist.get_rank() == 0:
        with pytest.raises(ranks.RankFailed, match="rank 1, which has ended"):
            swap(link, [torch.ones(1)] * 2, seconds=60)
        ranks.gather(None)
        return
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.close(writer)
        os._exit(len(os.read(reader, 1)))
    del link
    ranks.gather(None)
    os.close(writer)
    os.close(reader)
    os.waitpid(child, 0)
