"""The whole path on a made-up log: train, score, export, and score from the export."""

from pathlib import Path

import pyarrow.csv
import torch

from serrate.errors import SerrateError
from serrate.metrics import Metrics, Scored
from serrate.serving import Predictor
from serrate.serving.exporting import export_model
from serrate.workflow.click_log import generate_clicks
from serrate.workflow.predicting import predict
from serrate.workflow.scoring import evaluate
from serrate.workflow.training import train

TRAIN_ROWS, TEST_ROWS = 200_000, 20_000


def run_demo(folder: Path) -> None:
    """Fill a new or empty folder, printing each step as the command that would repeat it."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SerrateError(f"{folder} is in use already. Give --out a new or empty folder.")
    names = "train.csv", "test.csv", "run", "scores.csv", "export"
    train_file, test_file, run, scores, export = (folder / name for name in names)

    log, odds = generate_clicks(TRAIN_ROWS + TEST_ROWS)
    test = log[TRAIN_ROWS:]
    folder.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(log[:TRAIN_ROWS], train_file)
    pyarrow.csv.write_csv(test, test_file)
    print(f"Made up {TRAIN_ROWS:,} rows to train on and {TEST_ROWS:,} to test on.")

    _announce(f"train {train_file} --label clicked --out {run}")
    train(train_file, run, label="clicked")

    _announce(f"predict {run} {test_file} --keep user_id,item_id --out {scores}")
    predict(run, test_file, scores, keep=["user_id", "item_id"])
    print(*scores.read_text().splitlines()[:3], "...", sep="\n")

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
