import io
import json
import math
import re

import pytest
import torch

from serrate import SerrateError, Trainer
from serrate.training import hooks
from serrate.training.hooks.logs import read_log
from serrate.training.hooks.named import make_hook

ONE = torch.ones(1)


def rates_used(line, hook, schedules, steps, epochs=1):
    """With a gradient of 1, each step moves the weight by its rate."""
    weights = [0.0]
    watch = hook(on_step=lambda task: task.training and weights.append(task.model.w.item()))
    Trainer(*line, [*schedules, watch]).fit([ONE] * steps, [ONE], epochs)
    return (-torch.tensor(weights).diff()).tolist()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (hooks.Schedule("constant", warmup=4), [0.25, 0.5, 0.75, 1, 1]),
        (hooks.Schedule("linear"), [1, 0.75, 0.5, 0.25]),
        (hooks.Schedule("linear", hold=0.5, final=0.5), [1, 1, 1, 0.75]),
        (hooks.Schedule("linear", total_steps=2), [1, 0.5, 0, 0]),
        (hooks.Schedule("cosine", warmup=2), [0.5, 1, 1, 0.75, 0.25]),
        (hooks.Schedule("steps", milestones=[1, 0.75]), [1, 0.1, 0.1, 0.01]),
    ],
)
def test_schedules_give_the_rates_worked_out_on_paper(line, hook, schedule, rates):
    assert rates_used(line, hook, [schedule], len(rates)) == pytest.approx(rates, abs=1e-6)


def test_a_plateau_lowers_the_rate_that_a_schedule_starts_from(line, hook, scripted):
    made = [
        scripted(0.5, 0.5, 0.5, 0.6, 0.6, 0.6),
        hooks.Schedule("constant", warmup=2),
        hooks.Plateau("auc", factor=0.5, patience=2),
    ]
    assert rates_used(line, hook, made, 1, epochs=6) == [0.5, 1, 1, 0.5, 0.5, 0.5]


def test_early_stopping_counts_only_real_gains_and_ignores_nan(line, scripted):
    values = scripted(0.5, 0.6, 0.605, math.nan, 0.59, 0.9)
    stopping = hooks.EarlyStopping("auc", patience=2, min_delta=0.01)
    task = Trainer(*line, [values, stopping]).fit([ONE], [ONE], epochs=6)
    assert (task.step, task.stop_reason) == (5, "auc has not improved since step 2")


def test_early_stopping_watches_training_when_there_is_no_validation(line):
    task = Trainer(*line, [hooks.EarlyStopping(patience=1)]).fit([0 * ONE], epochs=9)
    assert task.step == 2


@pytest.mark.parametrize("saving", [False, True])
def test_the_best_weights_come_back_from_memory_or_disk(line, scripted, tmp_path, saving):
    best = hooks.BestWeights("auc")
    made = [scripted(0.5, 0.9, 0.6, 0.7, 0.8), best, *[hooks.Checkpoint(tmp_path, keep=1)] * saving]
    Trainer(*line, made).fit([ONE], [ONE], epochs=5)
    assert (line[0].w.item(), best.best.step, best.best.value) == (-2, 2, 0.9)


def test_a_time_limit_stops_at_the_first_step_past_it(line, hook):
    slow = hook(on_step=lambda task: task.seconds.update(pretended=1000.0 * task.step))
    task = Trainer(*line, [slow, hooks.TimeLimit(2500)]).fit([ONE] * 9)
    assert task.step == 3 and "time limit" in task.stop_reason


def test_progress_prints_plain_lines_with_speed_and_time_left(line, capsys):
    Trainer(*line, [hooks.Progress(every_seconds=0)]).fit([ONE] * 2, [ONE])
    printed = capsys.readouterr()
    assert printed.out == "" and not set(printed.err) & set("\r\x1b")
    first, *_, last = printed.err.splitlines()
    assert re.fullmatch(r"epoch 1/1  step 1  train  loss 0.0000 .* rows/s +50%, .* left", first)
    assert last.startswith("epoch 1/1  step 2  valid  loss -2.0000")


def test_progress_redraws_one_line_on_a_terminal(line, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr("serrate.training.hooks.progress._REDRAW_SECONDS", 0)
    monkeypatch.setenv("COLUMNS", "120")
    Trainer(*line).fit([ONE] * 2)
    assert terminal.getvalue().count("\n") == 1 and "[##########..........]" in terminal.getvalue()


def test_the_json_log_is_strict_json_with_a_version(line, scripted, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("an older log\n")
    Trainer(*line, [scripted(math.nan), hooks.JsonLog(path, every=2)]).fit([ONE] * 4, [ONE])
    assert "NaN" not in path.read_text()
    first, second, _, valid, end = read_log(path)
    assert first == {"phase": "step", "epoch": 0, "step": 2, "loss": -0.5, "lr": [1.0]}
    assert (second["loss"], valid["loss"], valid["auc"]) == (-2.5, -4, None)
    assert end["seconds"]["training"] > 0
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(SerrateError, match="version 2"):
        read_log(path)


def test_the_profiler_records_just_the_steps_asked_for(line, tmp_path):
    Trainer(*line, [hooks.Profiler(tmp_path, skip=1, steps=2)]).fit([ONE] * 5)
    trace = json.loads((tmp_path / "trace-0.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "serrate::backward" for event in trace) == 2
    assert "serrate::forward" in (tmp_path / "operators-0.txt").read_text()


def test_the_summary_counts_every_parameter(clicks, line, capsys):
    Trainer(clicks(), line[1], [hooks.Summary()]).fit([], epochs=0)
    printed = capsys.readouterr().err
    assert re.search(r"item +Table +30x4 +120", printed) and re.search(r"total +133", printed)


def test_a_recipe_names_built_in_hooks_and_a_users_own(line, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import serrate\n"
        "class Halt(serrate.Hook):\n"
        "    def __init__(self, at): self.at = at\n"
        "    def on_step(self, task): task.step == self.at and task.stop()\n"
    )
    made = [
        make_hook("mine.py:Halt", {"at": 2}, tmp_path),
        make_hook("time_limit", {"seconds": 9e9}),
    ]
    assert Trainer(*line, made).fit([ONE] * 5).step == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pager", {}, "no hook 'pager'"),
        ("TimeLimit", {"minutes": 3}, r"options are \['seconds'\]"),
        ("TimeLimit", {"seconds": "1h"}, "'1h'. Use a number"),
        ("EarlyStopping", {"metric": "f1"}, "should rise or fall"),
        ("EarlyStopping", {"metric": "auc"}, r"measured only \['loss'\]"),
        ("BestWeights", {}, "needs validation"),
        ("MovingAverage", {"decay": 99}, "from 0 to 1"),
        ("Schedule", {"kind": "steps"}, "milestones"),
        ("Schedule", {"kind": "cosine"}, "no `len`"),
    ],
)
def test_a_mistake_in_a_hook_is_explained(line, name, options, message):
    with pytest.raises(SerrateError, match=message):
        Trainer(*line, [make_hook(name, options)]).fit(iter([ONE]))
