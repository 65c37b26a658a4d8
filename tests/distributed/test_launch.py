"""Workers in real processes, which end together."""

import multiprocessing
import os
import signal
import threading

import pytest
import torch.distributed as dist

from serrate import TrainPipeline
from serrate.distributed import ranks
from serrate.distributed.launch import process_group, run_workers
from serrate.errors import SerrateError

from .cases import Model, mine, new_batches, new_model, sharded


def fail_in_the_third_batch(how):
    class Fails(Model):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            if self.calls == 3 and dist.get_rank() == 1:
                if how == "dies":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise ValueError("a bug in the model")
            return super().forward(batch)

    list(TrainPipeline(sharded(new_model(Fails), "row_wise")).run(mine(new_batches(5))))


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [("dies", SerrateError, "rank 1 was killed"), ("raises", RuntimeError, "a bug in the model")],
)
def test_a_worker_that_fails_ends_all_and_its_cause_is_raised(how, kind, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(kind, match=message):
        run_workers(fail_in_the_third_batch, 2, how, device="cpu")
    assert set(multiprocessing.active_children()) == before


def save_when_signalled(folder):
    signalled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGTERM)
    if signalled.wait(60):
        (folder / str(dist.get_rank())).touch()
    return dist.get_rank()


def test_a_signal_reaches_every_worker_and_they_finish_their_work(tmp_path):
    assert run_workers(save_when_signalled, 2, tmp_path, device="cpu") == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1"]


def test_workers_and_devices_that_are_not_there_are_refused():
    with pytest.raises(SerrateError, match="cannot start 0 workers"):
        run_workers(print, 0)
    with pytest.raises(SerrateError, match="GPU"):
        run_workers(print, 100, device="cuda")
    with pytest.raises(SerrateError, match="not a device"), process_group("meta"):
        pass


def stay_stuck():
    signal.signal(signal.SIGTERM, lambda *_: None)
    pids = ranks.gather(os.getpid())
    if dist.get_rank() == 0:
        os.kill(pids[1], signal.SIGSTOP)
        signalled = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: signalled.set())
        os.kill(os.getppid(), signal.SIGTERM)
        signalled.wait(60)
        os.kill(os.getppid(), signal.SIGINT)
    threading.Event().wait(60)


def test_a_second_signal_ends_stuck_workers_and_names_the_rank():
    before = set(multiprocessing.active_children())
    with pytest.raises(SerrateError, match=r"second signal .*: rank 1 was suspended\.$"):
        run_workers(stay_stuck, 2, device="cpu")
    assert set(multiprocessing.active_children()) == before
