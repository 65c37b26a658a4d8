"""Time to quality: from files to a test AUC, as whole commands, beside a plain PyTorch DeepFM."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from serrate.bench.report import OURS, Report
from serrate.errors import SerrateError
from serrate.workflow.run_folder import RunFolder

PEER = "plain DeepFM"


def race_to_quality(
    folder: Path, label: str, target: float, recipe: Path | None, against_plain: bool
) -> Report:
    """`folder` holds train, valid and test files. An untimed first run compiles our kernels."""
    files = [_part(folder, part) for part in ("train", "valid", "test")]
    report = Report("train-quality", f"From files to test AUC {target}", plotted="seconds")
    _serrate(files, label, recipe, "--epochs", "1")
    results = {OURS: _serrate(files, label, recipe)}
    if against_plain and find_spec("pandas"):
        seconds, printed = run_module(
            PEER, "serrate.bench.peers.deepfm", *files, label, str(target)
        )
        peer = json.loads(printed)
        results[PEER] = seconds, peer["auc"]
        report.note(
            f"The {PEER} ran {peer['epochs']} epochs. It stops once its validation AUC reaches the"
            " target, or has not risen for two."
        )
    elif against_plain:
        report.note(f"The {PEER} was left out: pandas is not installed. Install serrate[bench].")
    for name, (seconds, auc) in results.items():
        figures: dict[str, float | str] = {"seconds": seconds, "test AUC": f"{auc:.4f}"}
        figures["reached"] = "yes" if auc >= target else "no"
        if name != OURS and results[OURS][1] >= target:
            figures["speed-up"] = seconds / results[OURS][0]
        report.add(folder.resolve().name, name, None, figures)
    return report


def _serrate(
    files: Sequence[str], label: str, recipe: Path | None, *options: str
) -> tuple[float, float]:
    """Seconds and test AUC. The cache of encoded data starts empty, so that parsing counts."""
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        line = ["train", files[0], "--valid", files[1], "--test", files[2], f"--label={label}"]
        line += ["--out", str(run), *options, *([f"--recipe={recipe}"] if recipe else [])]
        seconds, _ = run_module(OURS, "serrate", *line, SERRATE_CACHE=str(Path(scratch, "cache")))
        metrics = RunFolder(run).results()["test"]
    if metrics.get("auc") is None:
        raise SerrateError(f"the label {label!r} has no AUC. Race on one with two classes.")
    return seconds, metrics["auc"]


def run_module(name: str, module: str, *arguments: str, **environment: str) -> tuple[float, str]:
    """The seconds that it takes in a new process, and what it prints."""
    print(f"running {name} ...", file=sys.stderr, flush=True)
    start = time.perf_counter()
    line = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    if done.returncode:
        raise SerrateError(f"{name} failed, for the reason given above.")
    return time.perf_counter() - start, done.stdout


def _part(folder: Path, part: str) -> str:
    found = [path for end in ("parquet", "csv", "csv.gz") for path in folder.glob(f"{part}.{end}")]
    if not found:
        raise SerrateError(
            f"{folder} has no {part}.parquet, {part}.csv or {part}.csv.gz. Give --data a folder"
            " with train, valid and test files."
        )
    return str(found[0].resolve())
