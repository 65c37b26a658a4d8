"""Each export format against the eager model in plain torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from pyarrow import csv

from serrate.bench.data.log import COUNTS, write_log
from serrate.bench.peers.torch import learner
from serrate.bench.report import Report
from serrate.bench.serve.one_row import PLAIN, Record
from serrate.bench.timing import check_agreement, race
from serrate.bench.train.dlrm import SHAPES, Shape
from serrate.data.preparation import prepare
from serrate.data.settings import DataSettings
from serrate.errors import SerrateError
from serrate.models.base import TableSpec
from serrate.models.ranking.spec import LabelSpec, RankerSpec, build_model
from serrate.serving import Predictor
from serrate.serving.exporting import export_model
from serrate.serving.folder import IN_RUN
from serrate.serving.stored import StoredModel, save_model

_LOG_ROWS, _VOCABULARY = 200_000, 200_000
_BATCHES = 16
_CALLS = {1: 200, 256: 64}  # in a round, by batch size


class Models:
    """DLRMs for a generated Criteo-shaped log, and their exports, each made once in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.log = folder, folder / "log.tsv"
        self.left_out: dict[str, str] = {}
        if not self.log.exists():
            write_log(self.log, _LOG_ROWS, _VOCABULARY)
        reading = csv.ReadOptions(column_names=[f"c{column}" for column in range(40)])
        with csv.open_csv(self.log, reading, csv.ParseOptions(delimiter="\t")) as reader:
            self.records: list[Record] = reader.read_next_batch().to_pylist()

    def exports(self, shape: Shape, formats: Sequence[str]) -> dict[str, Path]:
        """The folder of each format that can be made here; `left_out` says why not the others."""
        run, folders = self.folder / f"width-{shape.bottom[-1]}", {}
        if not (run / IN_RUN).exists():
            self._store(shape, run)
        for format in formats:
            folder = run / (IN_RUN if format == "safetensors" else format)
            try:
                if not folder.exists():
                    export_model(run, folder, format)
                folders[format] = folder
            except SerrateError as error:
                self.left_out[format] = f"{format} was left out: {error}"
        return folders

    def _store(self, shape: Shape, run: Path) -> None:
        """The weights stay as drawn: training would not change the time."""
        numeric = [f"c{1 + column}" for column in range(COUNTS)]
        settings = DataSettings(label=["c0"], numeric=numeric, buckets=0, min_count=1, holdout=0)
        encoder = prepare(self.log, data=settings, cache=self.folder / "cache").encoder
        width = shape.bottom[-1]
        # The tables after these only mark missing numbers, and the usual DLRM has none of them.
        used = encoder.tables[: shape.workload.tables]
        tables = [TableSpec(t.name, t.rows, width, t.features, "sum") for t in used]
        options = {"dense_layer_sizes": shape.bottom[:-1], "layer_sizes": shape.top[:-1]}
        spec = RankerSpec("dlrm", tables, COUNTS, [LabelSpec("c0")], options, init_std=0.1)
        torch.manual_seed(0)
        save_model(run, spec, encoder, build_model(spec).state_dict())


def race_formats(models: Models, formats: Sequence[str], rounds: int) -> Report:
    report = Report("serve", "Scoring encoded rows with a DLRM of 26 tables and 13 numbers")
    for shape in SHAPES:
        folders = models.exports(shape, formats).items()
        scorers = {name: Predictor.load(folder, trust_code=True) for name, folder in folders}
        stored = StoredModel.open(models.exports(shape, ["safetensors"])["safetensors"])
        for size in _CALLS:
            endless = cycle(models.records)
            batches = [list(islice(endless, size)) for _ in range(_BATCHES)]
            _race(report, shape, stored, scorers, batches, rounds)
    report.notes += models.left_out.values()
    report.note(f"{PLAIN} is eager, in inference mode, and is handed its ids split by table.")
    report.note("encoding is raw records to arrays, which comes before any format.")
    report.note("whole call is Predictor.predict on raw records, from the safetensors.")
    return report


def _race(
    report: Report,
    shape: Shape,
    stored: StoredModel,
    scorers: dict[str, Predictor],
    batches: list[list[Record]],
    rounds: int,
) -> None:
    encoder, own = stored.encoder, Predictor(stored)
    whole = [encoder.encode(records) for records in batches]
    rows = tuple(table.rows for table in stored.spec.tables)
    keys = [table.features[0] for table in stored.spec.tables]
    encoded = [replace(b, sparse_features=b.sparse_features.select_keys(keys)) for b in whole]
    weights = dict(stored.build().named_parameters())
    sized = replace(shape, workload=replace(shape.workload, rows=rows))
    with learner(sized, weights, encoded) as plain, torch.inference_mode():

        def scoring(predictor: Predictor) -> Callable[[int], Any]:
            return lambda call: predictor.scores(whole[call % _BATCHES])

        steps: dict[str, Callable[[int], Any]] = {
            PLAIN: lambda call: plain.logits(call % _BATCHES).sigmoid(),
            **{name: scoring(scorer) for name, scorer in scorers.items()},
        }
        steps["whole call"] = lambda call: own.predict(batches[call % _BATCHES])
        for call in range(_BATCHES):
            scores = {
                name: {"": torch.as_tensor(step(call)).ravel()} for name, step in steps.items()
            }
            check_agreement(scores, rtol=0, atol=1e-5)
        steps["encoding"] = lambda call: encoder.encode_arrays(batches[call % _BATCHES])
        timings = race(steps, rounds=rounds, calls=_CALLS[len(batches[0])], warmup=5)
    for name, timing in timings.items():
        lead = {f"x {PLAIN}": timings[PLAIN].median / timing.median} if name != "encoding" else {}
        report.add(f"width {shape.bottom[-1]}, batch {len(batches[0])}", name, timing, lead)
