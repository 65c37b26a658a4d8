import json
import sys

import pytest
import torch

from serrate import SerrateError
from serrate.bench import limits
from serrate.bench.tables import cases, step
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import peer_tables, serrate_tables
from serrate.bench.tables.step import check_tables
from serrate.cli import build_app
from serrate.testing import Workload

SHAPE = "--rows 50,3 --width 16 --batch 32 --bag 3 --poisson --weighted"


def bench(flags, out):
    line = ["bench", "tables", "--device", "cpu", "--rounds", "1", "--out", str(out), *flags]
    build_app()(line, standalone_mode=False)
    return json.loads(next(out.glob("*.json")).read_text())


@pytest.mark.parametrize(
    ("flags", "peers"),
    [
        ("", ["fbgemm", "torchrec", "torch"]),
        ("--optimizer SGD", ["fbgemm", "torchrec", "torch"]),
        ("--lookup 8", ["fbgemm", "torch"]),
        ("--lookup 4", ["fbgemm", "torch"]),
    ],
)
def test_every_peer_agrees_with_us_and_is_reported(flags, peers, tmp_path):
    pytest.importorskip("torchrec")
    report = bench(f"{SHAPE} {flags}".split(), tmp_path)
    assert [row["contender"] for row in report["rows"]] == ["serrate", *peers]
    assert list(report["speed_ups"]) == peers
    assert {"median ms", "spread %", "GB/s", "% of limit"} <= set(report["rows"][0]["figures"])
    assert (tmp_path / "tables-own.png").read_bytes().startswith(b"\x89PNG")


def test_the_many_suite_says_what_a_table_adds(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "MANY", [Workload(3, 50, 16, 4)])
    monkeypatch.setattr(step, "_MANY", 101)
    report = bench(["--suite", "many", "--against", ""], tmp_path)
    assert list(report["rows"][-1]["figures"]) == ["µs a step"]


def test_measuring_the_limit_changes_no_row():
    tables = [torch.randn(90, 5), torch.randn(7, 33).half()]
    before, rows = [table.clone() for table in tables], [torch.tensor([89, 0]), torch.arange(7)]
    assert limits.least_seconds(tables, rows, 100, rewrites=True) > 0
    assert all(map(torch.equal, tables, before))


def test_a_peer_that_is_not_installed_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    monkeypatch.delitem(sys.modules, "serrate.bench.peers.fbgemm", raising=False)
    report = bench(f"{SHAPE} --against fbgemm".split(), tmp_path)
    assert [row["contender"] for row in report["rows"]] == ["serrate"]
    assert "fbgemm_gpu is not installed" in capsys.readouterr().out


def test_a_peer_that_steps_otherwise_is_not_timed():
    traffic = Traffic.generate(Workload(2, 50, 4, 8, 2), 2, torch.device("cpu"))
    ours = serrate_tables(traffic, "SGD")
    other = peer_tables("torch", traffic, ours.weights, "Adagrad")
    with (
        pytest.raises(SerrateError, match="t0's touched rows"),
        torch.sparse.check_sparse_tensor_invariants(False),
    ):
        check_tables({"serrate": ours, "torch": other}, traffic, None)


def test_ids_are_replayed_from_a_file(tmp_path):
    log = tmp_path / "log.csv"
    rows = [f"u{row % 7},i{row % 11},{row % 2}\n" for row in range(100)]
    log.write_text("user,item,click\n" + "".join(rows))
    flags = ["--ids", str(log), "--label", "click", "--width", "4", "--batch", "16"]
    report = bench([*flags, "--against", "torch"], tmp_path)
    assert report["rows"][1]["case"].startswith("log.csv T=2 E<=13 D=4 B=16")


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_each_contender_holds_at_least_its_weights(tmp_path):
    flags = "--suite memory --rows 200000,100 --width 64 --batch 8 --optimizer SGD --against torch"
    ours, peer = (row["figures"] for row in bench(flags.split(), tmp_path)["rows"])
    assert min(ours["peak MB, saving and loading"], peer["peak MB, training"]) > 45  # of 51


def test_a_wrong_choice_lists_the_right_ones(tmp_path):
    with pytest.raises(SerrateError, match=r"--against has no 'fbgem'\. Choose from fbgemm"):
        bench(["--against", "fbgem"], tmp_path)
