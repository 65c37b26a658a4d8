"""The whole path on made-up logs: from events to a served list, and from clicks to a score."""

import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow.csv
import torch

from serrate.errors import SerrateError
from serrate.metrics import Metrics, Scored
from serrate.serving import Predictor, Recommender
from serrate.serving.exporting import export_model
from serrate.workflow.click_log import generate_clicks
from serrate.workflow.listing import recommend
from serrate.workflow.predicting import predict
from serrate.workflow.scoring import evaluate
from serrate.workflow.shop_log import generate_shop
from serrate.workflow.training import train

TRAIN_ROWS, TEST_ROWS = 200_000, 20_000
EPOCHS = 8  # of the recommender


def run_demo(folder: Path, only: str | None = None) -> None:
    """Fill a new or empty folder, printing each step as the command that would repeat it."""
    parts = {"scores": _score, "lists": _list}
    if only not in (None, *parts):
        raise SerrateError(f"--only is {only!r}. Choose from {', '.join(parts)}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SerrateError(f"{folder} is in use already. Give --out a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in [only] if only else parts:
        parts[name](folder)


def _list(folder: Path) -> None:
    names = "events.csv", "later.csv", "items.csv", "recommender", "top.csv", "model"
    events, later, items, run, top, export = (folder / name for name in names)
    log, table = generate_shop()
    cut = len(log) * 9 // 10
    for rows, file in ((log[:cut], events), (log[cut:], later), (table, items)):
        pyarrow.csv.write_csv(rows, file)
    print(f"\nMade up a shop: {len(table):,} items, {cut:,} events, {len(log) - cut:,} later ones.")

    _announce(
        f"train {events} --user user_id --item item_id --time time --items {items} --test {later}"
        f" --epochs {EPOCHS} --out {run}"
    )
    roles: dict[str, Any] = {"user": "user_id", "item": "item_id", "time": "time"}
    results = train(
        events, run, **roles, items=items, test=later, recipe={"training": {"epochs": EPOCHS}}
    )
    ours, near, popular = (
        results["test"][f"ndcg@10{way}"] for way in ("", "/neighbours", "/popularity")
    )
    print(f"test NDCG@10 {ours:.3f}; neighbours get {near:.3f}, and popularity {popular:.3f}")

    _announce(f"recommend {run} -k 3 --where in_stock=true --out {top}")
    recommend(run, top, k=3, where={"in_stock": True})
    print(*top.read_text(encoding="utf-8").splitlines()[:4], "...", sep="\n")

    _announce(f"export {run} --out {export}")
    export_model(run, export)
    request: dict[str, Any] = {"history": ["tea-1", "tea-2"], "k": 3, "where": {"in_stock": True}}
    if all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        _announce(f"serve {export} --port 0")
        _ask_server(export, request)
    else:
        print("The server needs an extra: pip install 'serrate[serve]'. From Python:")
        print(request, Recommender.load(export).recommend(**request), sep="\n")


def _ask_server(export: Path, request: dict[str, Any]) -> None:
    line = [sys.executable, "-m", "serrate", "serve", str(export), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (server.stdout and (announcement := server.stdout.readline())):
                raise SerrateError("the server did not start. Its own message says why.")
            port = int(announcement.rpartition(":")[2])
            with closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", "/recommend", body := json.dumps(request))
                reply = connection.getresponse().read().decode()
            print(f"{announcement}POST /recommend {body}\n{reply}")
        finally:
            server.terminate()


def _score(folder: Path) -> None:
    names = "train.csv", "test.csv", "run", "scores.csv", "export"
    train_file, test_file, run, scores, export = (folder / name for name in names)

    log, odds = generate_clicks(TRAIN_ROWS + TEST_ROWS)
    test = log[TRAIN_ROWS:]
    pyarrow.csv.write_csv(log[:TRAIN_ROWS], train_file)
    pyarrow.csv.write_csv(test, test_file)
    print(f"Made up {TRAIN_ROWS:,} rows to train on and {TEST_ROWS:,} to test on.")

    _announce(f"train {train_file} --label clicked --out {run}")
    train(train_file, run, label="clicked")

    _announce(f"predict {run} {test_file} --keep user_id,item_id --out {scores}")
    predict(run, test_file, scores, keep=["user_id", "item_id"])
    print(*scores.read_text("utf-8").splitlines()[:3], "...", sep="\n")

    _announce(f"evaluate {run} {test_file}")
    truth = Metrics(["auc"])
    truth.update(Scored(torch.tensor(odds[TRAIN_ROWS:]), torch.tensor(test["clicked"].to_numpy())))
    reached, best = evaluate(run, test_file)["auc"], truth.compute()["auc"]
    print(f"test AUC {reached:.4f}; the best possible, from the true odds, is {best:.4f}")

    _announce(f"export {run} --out {export}")
    export_model(run, export)
    (record,) = test[:1].drop_columns("clicked").to_pylist()
    (score,) = Predictor.load(export).predict([record])
    print(f"{record}\ngets the score {score:.4f} from the export")


def _announce(command: str) -> None:
    print(f"\n$ serrate {command}", flush=True)
