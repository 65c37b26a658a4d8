"""`serrate train` under torchrun, with two network namespaces as its two hosts.

In neither does the host's name resolve to an address that the other could reach.
"""

import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.csv
import pytest
import tomli_w

from serrate import Predictor
from serrate.workflow import train
from serrate.workflow.click_log import generate_clicks

# Each namespace has nothing but its end of the cable, so any private addresses will do.
ADDRESSES = "10.77.0.1", "10.77.0.2"


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def hosts(request):
    names = [f"serrate-{os.getpid()}-{number}" for number in range(2)]
    for name in names:
        if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
            pytest.skip("network namespaces need Linux, iproute2 and root")
        request.addfinalizer(lambda name=name: ip(f"netns delete {name}"))
    ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for name, address in zip(names, ADDRESSES, strict=True):
        ip(f"-n {name} address add {address}/24 dev cable")
        ip(f"-n {name} link set cable up")
        ip(f"-n {name} link set lo up")
    return names


def test_two_hosts_train_the_model_that_one_process_does(hosts, tmp_path):
    clicks = generate_clicks(3000)[0]
    pyarrow.csv.write_csv(clicks, tmp_path / "clicks.csv")
    recipe = {
        "data": {"label": "clicked"},
        "model": {"dropout": 0.0},  # Each rank draws its own masks.
        "training": {"epochs": 2, "batch_size": 256},
        "tables": {"user_id": {"sharding": "row_wise"}, "item_id": {"sharding": "table_row_wise"}},
    }
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe))
    train(tmp_path / "clicks.csv", tmp_path / "one", recipe=recipe, device="cpu")

    def start(number):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {number} --nproc-per-node 1"
        serrate = "-m serrate train clicks.csv --recipe recipe.toml --out two --device cpu"
        line = f"{torchrun} --master-addr {ADDRESSES[0]} {serrate}".split()
        own = {"SERRATE_CACHE": str(tmp_path / hosts[number])}
        inside = ["ip", "netns", "exec", hosts[number], sys.executable]
        return subprocess.Popen([*inside, *line], cwd=tmp_path, env=os.environ | own)

    launchers = [start(0), start(1)]
    try:
        assert [launcher.wait(900) for launcher in launchers] == [0, 0]
    finally:
        for launcher in launchers:
            launcher.terminate()
            launcher.wait()
    one, two = (Predictor.load(tmp_path / run).predict(clicks) for run in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-3)
