import ctypes
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from serrate import EmbeddingBagCollection
from serrate.kernels.cpu import team
from serrate.testing import PlainBags, Workload, assert_same_output

LOAD = Workload(3, 1000, 16, 512, 5)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP interface")


@pytest.fixture
def look_up(monkeypatch):
    """A lookup on two threads, checked against torch's."""
    tables, plain = EmbeddingBagCollection(LOAD.configs()), PlainBags(LOAD.configs())
    plain.load_state_dict(tables.state_dict())
    (request,) = LOAD.requests(1)
    monkeypatch.setattr(team.TEAM, "size", lambda: 2)
    monkeypatch.setattr(team.TEAM, "_parked", None)
    return lambda: assert_same_output(tables(request), plain(request))


def test_without_openmp_plain_threads_give_the_same_results(look_up, monkeypatch):
    monkeypatch.setattr(team, "_openmp", lambda: None)
    for _ in range(20):
        look_up()
    assert any(thread.name.startswith("serrate-kernels") for thread in threading.enumerate())


@linux_only
def test_kernels_run_on_the_threads_that_torch_has_started():
    threads, ids = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    member = team._MEMBER(lambda _: ids.add(threading.get_native_id()))
    try:
        torch.ones(1 << 20).exp()
        before = set(map(int, os.listdir("/proc/self/task")))
        team.Team().run(ctypes.cast(member, ctypes.c_void_p).value, 0, 2)
    finally:
        torch.set_num_threads(threads)
    assert len(ids) == 2
    assert ids <= before


@linux_only
def test_a_thread_that_works_alone_starts_no_team_and_leaves_others_theirs():
    def count_threads():
        team.work_alone()
        before = set(os.listdir("/proc/self/task"))
        torch.ones(1 << 20).exp()
        return len(set(os.listdir("/proc/self/task")) - before)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(count_threads).result() == 0
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


@linux_only
@pytest.mark.parametrize(("share", "makes_way"), [(0.95, False), (0.5, True)])
def test_threads_make_way_while_launches_are_kept_waiting(look_up, monkeypatch, share, makes_way):
    wall, running = itertools.count(step=1.0), itertools.count(step=share)
    monkeypatch.setattr(team, "perf_counter", wall.__next__)
    monkeypatch.setattr(team, "thread_time", running.__next__)
    over = threading.Event()
    monkeypatch.setattr(team, "sleep", lambda _: over.wait(600))
    look_up()
    assert team.TEAM.makes_way() == makes_way
    look_up()
    over.set()
