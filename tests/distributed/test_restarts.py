"""Two torchrun agents on loopback stand for two hosts, and so share no memory."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import tomli_w
import torch.distributed as dist

from serrate import Hook, Predictor
from serrate.distributed.comm.collectives import link
from serrate.distributed.rendezvous import choose_gloo_interface, fresh_part_of
from serrate.errors import SerrateError
from serrate.workflow import train
from serrate.workflow.click_log import generate_clicks

ROOT = Path(__file__).parents[2]
DEATHS = {5: 1, 11: 0}  # At each of these steps, that rank is killed once.
RECIPE = {
    "data": {"label": "clicked"},
    "model": {"dropout": 0.0},  # Each rank draws its own masks.
    "training": {"epochs": 2, "batch_size": 256},
    "tables": {"user_id": {"sharding": "row_wise"}, "item_id": {"sharding": "table_row_wise"}},
    "checkpoints": {"every_steps": 3},
    "hooks": [{"name": "tests.distributed.test_restarts:Kill"}],
}


class Kill(Hook):
    def on_step(self, task):
        if not (run := os.environ.get("DOOMED_RUN")):
            return
        assert link() is None
        note = Path(f"killed at {task.step}")
        if DEATHS.get(task.step) == dist.get_rank() and not note.exists():
            shutil.copytree(run, note)
            os.kill(os.getpid(), signal.SIGKILL)


def on_two_hosts(folder, rendezvous, out, **environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}

    def start(host):
        line = f"""-m torch.distributed.run --nnodes 2 --node-rank {host} --max-restarts 4
            --rdzv-backend {rendezvous} --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1
            --rdzv-conf is_host={int(host == 0)},read_timeout=600,keep_alive_max_attempt=60
            -m serrate train clicks.csv --recipe recipe.toml --out {out} --device cpu --resume"""
        own = os.environ | environment | {"SERRATE_CACHE": str(folder / f"cache {host}")}
        return subprocess.Popen([sys.executable, *line.split()], cwd=folder, env=own)

    agents = [start(0), start(1)]
    try:
        assert [agent.wait(1800) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named lo")
@pytest.mark.parametrize(("rendezvous", "later_ranks"), [("c10d", 3), ("static", 1)])
def test_killed_ranks_rejoin_and_resume_to_the_same_model(tmp_path, rendezvous, later_ranks):
    clicks = generate_clicks(2500)[0]
    pyarrow.csv.write_csv(clicks, tmp_path / "clicks.csv")
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(RECIPE), encoding="utf-8")
    on_two_hosts(tmp_path, rendezvous, "unbroken")
    on_two_hosts(tmp_path, rendezvous, "broken", DOOMED_RUN="broken")
    halfway = tmp_path / "killed at 11"
    assert (tmp_path / "killed at 5").exists() and any(halfway.glob("checkpoints/*-step-9"))
    options = {"recipe": RECIPE, "workers": later_ranks, "device": "cpu", "resume": True}
    train(tmp_path / "clicks.csv", halfway, **options)

    unbroken, broken, resharded = (
        Predictor.load(tmp_path / run).predict(clicks) for run in ("unbroken", "broken", halfway)
    )
    np.testing.assert_array_equal(broken, unbroken)
    np.testing.assert_allclose(resharded, unbroken, atol=1e-3)


def test_ranks_that_start_again_never_see_what_the_last_ones_stored():
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=300))

    def join(rank, attempt):
        part = fresh_part_of(store, rank, 3)
        assert not part.check([f"address {rank}"])
        part.set(f"address {rank}", attempt)
        return [part.get(f"address {other}").decode() for other in range(3)]

    for attempt in "abc":
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(join, range(3), attempt * 3)) == [[attempt] * 3] * 3


def test_a_host_that_is_only_loopback_and_finds_no_way_out_names_the_setting(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.1")
    store = dist.HashStore()
    store.multi_set(["serrate/host/1", "serrate/address/1"], ["127.0.0.1", ""])
    choose_gloo_interface(store, 0, 2)  # Both ranks are here.
    store.set("serrate/host/1", "another")
    with pytest.raises(SerrateError, match="Set GLOO_SOCKET_IFNAME"):
        choose_gloo_interface(store, 0, 2)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    store.set("serrate/address/1", "127.0.0.1")
    choose_gloo_interface(store, 0, 2)  # Containers with names of their own may share a loopback.
    assert "GLOO_SOCKET_IFNAME" not in os.environ


def slurm_line():
    stubs = 'scontrol() { echo a; echo b; }; srun() { shift 3; printf "%s\\n" "$@"; }; '
    job = {"JOB_NODELIST": "[a-b]", "JOB_NUM_NODES": "8", "JOB_ID": "7"}
    job |= {"GPUS_ON_NODE": "8", "CPUS_PER_TASK": "64"}
    environment = os.environ | {f"SLURM_{name}": value for name, value in job.items()}
    line = ["bash", "-c", f"{stubs} source examples/cluster/slurm.sh clicks --out run"]
    return subprocess.check_output(line, cwd=ROOT, env=environment, text=True).splitlines()


def kubernetes_line():
    text = (ROOT / "examples/cluster/kubernetes.yaml").read_text(encoding="utf-8")
    _, job = pytest.importorskip("yaml").safe_load_all(text)
    return job["spec"]["template"]["spec"]["containers"][0]["args"]


@pytest.mark.skipif(sys.platform != "linux", reason="these are for Linux hosts")
@pytest.mark.parametrize("line", [slurm_line, kubernetes_line])
def test_the_launch_files_give_torchrun_and_train_lines_that_they_accept(line):
    from torch.distributed.run import parse_args
    from typer.main import get_command

    from serrate.cli import build_app

    given = parse_args(line())
    assert (given.nnodes, given.nproc_per_node, given.training_script) == ("8", "8", "serrate")
    name, *arguments = given.training_script_args
    flags = get_command(build_app()).commands[name].make_context(name, arguments).params
    assert flags["resume"] and flags["device"] == "cuda"
