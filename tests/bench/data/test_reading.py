import numpy as np
import pandas
import pytest

from serrate.bench.data import reading as data
from serrate.bench.data.events import join_with_pandas, join_with_serrate
from serrate.bench.data.log import COUNTS
from serrate.bench.train.dlrm import Shape
from serrate.data import DataSettings, prepare
from serrate.testing import Workload


@pytest.fixture
def logs(tmp_path):
    return data.Logs(tmp_path, 500, tmp_path / "cache")


def test_both_contenders_find_the_same_ids_in_the_log(logs):
    path = logs.path(5000)
    frame = pandas.read_csv(path, sep="\t", header=None, dtype=str)
    settings = DataSettings(label=["c0"], min_count=1, holdout=0)
    encoder = prepare(path, data=settings, cache=logs.cache).encoder
    assert len(encoder.dense_names) == COUNTS
    found = [set(texts.cells().to_arrow().to_pylist()) for texts in encoder.vocabularies.values()]
    assert found == [set(frame[column].dropna()) for column in frame.columns[1 + COUNTS :]]


def test_the_reports_hold_every_contender(logs):
    report = data.race_readers(logs, 3000, rounds=1, scale=1)
    assert [row.contender for row in report.rows] == ["serrate", "pandas", "serrate"]
    assert all(row.figures["peak MB"] > 10 for row in report.rows[:2])
    shapes = [Shape(Workload(2, 50, 8, 64), (8,), (8, 1))]
    assert list(data.race_loader(logs, 3000, 1, shapes).speed_ups()) == ["DLRM step, width 8"]


def test_both_contenders_build_the_same_histories(tmp_path):
    logs = data.Logs(tmp_path, 30, tmp_path / "cache", "events")
    frame, histories = join_with_pandas(logs.path(3000), logs.cache)[1]
    prepared = join_with_serrate(logs.path(3000), logs.cache)[1]
    batch = next(iter(prepared.train.loader(len(prepared.train))))
    items = prepared.encoder.vocabularies["item"].cells().to_arrow().to_pylist()
    bags = batch.sparse_features["history"].to_dense()
    ours = [[int(items[row - 2]) for row in bag.tolist()] for bag in bags]
    theirs = histories[np.argsort(frame.index)[: len(ours)]]
    assert ours == [row[row >= 0].tolist() for row in theirs]
    assert list(data.race_event_loader(logs, 3000, 1).speed_ups()) == ["deepfm step"]
