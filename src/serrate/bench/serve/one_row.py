"""One row through `Predictor`, for every built-in ranker, against the same model in eager torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from serrate.bench.peers.rankers import eager
from serrate.bench.report import Report
from serrate.bench.timing import check_agreement, race
from serrate.data.encoder import Encoder
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.models.base import TableSpec
from serrate.models.ranking.spec import MODELS, LabelSpec, RankerSpec
from serrate.serving import Predictor
from serrate.serving.stored import save_model

Record = dict[str, Any]

PLAIN = "plain torch"
_SHAPES = {"narrow": (6, 2, 32), "wide": (26, 13, 16)}  # categories, numbers, and tables' width
_ROWS, _HISTORY, _RECORDS = 20_000, 20, 64


def race_one_row(folder: Path, rounds: int) -> Report:
    report = Report("serve-row", "Scoring one row from a run, with each ranker at its default size")
    for shape, (categories, numbers, width) in _SHAPES.items():
        log = _log(categories, numbers)
        data = DataSettings(label=["y"], categorical=log.column_names[:categories], holdout=0)
        features = {"history": FeatureSettings(table="c0")}
        encoder = prepare(log, data=data, features=features, cache=folder / "cache").encoder
        for name in MODELS:
            _store(run := folder / f"{shape}-{name}", name, encoder, width)
            steps = _steps(Predictor.load(run), log[:_RECORDS].drop_columns("y").to_pylist())
            with torch.inference_mode():
                for call in range(_RECORDS):
                    scores = {n: {"": torch.as_tensor(s(call)).ravel()} for n, s in steps.items()}
                    check_agreement(scores, rtol=0, atol=1e-5)
                timings = race(steps, rounds=rounds, calls=100, warmup=5)
            for contender, timing in timings.items():
                lead = {f"x {PLAIN}": timings[PLAIN].median / timing.median}
                report.add(f"{name}, {shape}", contender, timing, lead)
    report.note(f"{PLAIN} is eager, in inference mode, and is handed its ids split by table.")
    report.note("scores takes an encoded row too. predict takes a raw record, and encodes it.")
    return report


def _log(categories: int, numbers: int) -> pa.Table:
    random = np.random.default_rng(0)

    def ids(*shape: int) -> Any:
        return np.char.add("id", (random.zipf(1.2, shape) % 5000).astype(str)).tolist()

    columns = {f"c{n}": ids(_ROWS) for n in range(categories)}
    columns |= {f"n{n}": random.lognormal(size=_ROWS) for n in range(numbers)}
    return pa.table(columns | {"history": ids(_ROWS, _HISTORY), "y": random.random(_ROWS) < 0.3})


def _store(run: Path, name: str, encoder: Encoder, width: int) -> None:
    """The weights stay as drawn: training would not change the time."""
    tables = [TableSpec(table.name, table.rows, width, table.features) for table in encoder.tables]
    options: dict[str, Any] = {"layer_sizes": [128, 64]}
    options |= {"target": "c0", "history": "history"} if name == "din" else {}
    dense, labels = len(encoder.dense_names), [LabelSpec("y")]
    spec = RankerSpec(name, tables, dense, labels, options, numeric_bins=32, init_std=0.1)
    torch.manual_seed(0)
    save_model(run, spec, encoder, spec.build().state_dict())


def _steps(predictor: Predictor, records: list[Record]) -> dict[str, Callable[[int], Any]]:
    plain = eager(predictor.runner.module)
    batches = [predictor.encoder.encode([record]) for record in records]
    split = [(batch.dense_features, batch.sparse_features.to_dict()) for batch in batches]
    return {
        PLAIN: lambda call: plain(*split[call % _RECORDS]).sigmoid(),
        "Predictor.scores": lambda call: predictor.scores(batches[call % _RECORDS]),
        "Predictor.predict": lambda call: predictor.predict([records[call % _RECORDS]]),
    }
