import pytest

from serrate import SerrateError
from serrate.bench.train import trainer
from serrate.bench.train.dlrm import Shape
from serrate.testing import Workload

TINY = [(Shape(Workload(2, 50, 4, 8), (4,), (4, 1)), 3)]


def test_each_trainer_gets_an_overhead_and_the_checkpoint_a_time():
    rows = {row.contender: row.figures for row in trainer.race_trainer(1, TINY, steps=3).rows}
    assert [name for name in rows if "overhead %" in rows[name]] == list(rows)[1:-1]
    assert rows["one checkpoint"]["mean ms"] > 0


def test_a_loop_that_does_less_work_is_not_timed(monkeypatch):
    monkeypatch.setattr(trainer, "_fit", lambda *_: None)
    with pytest.raises(SerrateError, match="Trainer differs from bare loop"):
        trainer.race_trainer(1, TINY, steps=3)
