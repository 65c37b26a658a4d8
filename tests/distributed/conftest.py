"""A test with a `world` argument runs on every rank of a real process group of that size.

The same few processes serve all such tests, since starting one costs more than most tests do.
"""

import inspect
import multiprocessing
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

PATIENCE = 400  # seconds: a test may have kernels to compile


class Ranks:
    def __init__(self, folders):
        self.folders, self.workers, self.group = folders, [], None

    def run(self, world, test, arguments):
        context = multiprocessing.get_context("spawn")
        while len(self.workers) < world:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(len(self.workers), theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        if self.group is None or self.group[0] != world:
            self.group = world, str(self.folders.mktemp("group") / "store")
        pending = [pipe for _, pipe in self.workers[:world]]
        try:
            for pipe in pending:
                pipe.send((self.group, test, arguments))
            while pending:
                ready = multiprocessing.connection.wait(pending, PATIENCE)
                assert ready, "the ranks hang"
                pending.remove(ready[0])
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process, pipe in self.workers:
            process.kill()
            process.join()
            pipe.close()
        self.workers, self.group = [], None


def serve(rank, pipe):
    torch.set_num_threads(1)
    joined = None
    while True:
        group, test, arguments = pipe.recv()
        if group != joined:
            if joined:
                dist.destroy_process_group()
            world, path = joined = group
            limit = timedelta(seconds=PATIENCE)
            dist.init_process_group("gloo", f"file://{path}", limit, world, rank)
        try:
            torch.manual_seed(0)
            test(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")


@pytest.fixture(scope="session", autouse=True)
def shared_ranks(tmp_path_factory, pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pytestconfig.rootpath)  # New processes import the tests by name.
        ranks = Ranks(tmp_path_factory)
        yield ranks
        ranks.stop()


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "world" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    pyfuncitem.funcargs["shared_ranks"].run(arguments["world"], pyfuncitem.obj, arguments)
    return True
