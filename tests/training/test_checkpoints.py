import json
import math
import os
import random
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import serrate
from serrate import Hook, SerrateError, Trainer
from serrate.checkpoint.state import load_state
from serrate.training import checkpoints, hooks
from serrate.training.hooks import Checkpoint
from serrate.training.hooks.logs import read_log

ONE = torch.ones(1)


class Meddler(Hook):
    """Has state, draws from every generator, and changes the run at the start of each phase."""

    phases = 0

    def on_phase_start(self, task):
        self.phases += 1
        task.optimizers[0].param_groups[0]["initial_lr"] *= 1 - self.phases / 100

    def on_step(self, task):
        if task.training:
            task.model.head[2].bias.data += (random.random() - np.random.rand()) / 100

    def state_dict(self):
        return {"phases": self.phases}


def timeless(records):
    return [{key: value for key, value in r.items() if key != "seconds"} for r in records]


def saved_weight(path, line):
    load_state(path / checkpoints.STATE, line[0])
    return line[0].w.item()


@pytest.mark.parametrize("loader", ["global generator", "own generator"])
def test_resuming_from_any_moment_equals_the_unbroken_run(clicks, click_batches, tmp_path, loader):
    def run(folder, seed, **saving):
        random.seed(seed), np.random.seed(seed)
        model = clicks(seed)
        tables, dense = serrate.optim.split_parameters(model)
        optimizers = serrate.optim.RowWiseAdagrad(tables, lr=0.5), torch.optim.Adam(dense, lr=0.1)
        made = [
            Checkpoint(folder, resume=True, keep=99, **saving),
            Meddler(),
            hooks.Schedule("cosine", warmup=2),
            hooks.Plateau("auc", 0.5),
            hooks.MovingAverage(0.8),
            hooks.BestWeights("auc"),
            hooks.EarlyStopping("auc", patience=3),
            hooks.JsonLog(folder / "log.jsonl", every=2),
        ]
        rows = TensorDataset(*map(torch.cat, zip(*click_batches(5), strict=True)))
        generator = torch.Generator().manual_seed(seed) if loader == "own generator" else None
        train = DataLoader(rows, batch_size=8, shuffle=True, generator=generator)
        trainer = Trainer(model, optimizers, made, evaluate_every=2, accumulate=2)
        task = trainer.fit(train, click_batches(2, seed=1), epochs=2)
        records = timeless(task.history), timeless(read_log(folder / "log.jsonl"))
        return model.state_dict(), records, torch.rand(1).item()

    weights, *rest = run(tmp_path / "unbroken", 0, every_seconds=0)
    saved = list(checkpoints.numbered(tmp_path / "unbroken").values())
    assert len(saved) > 20
    for count in range(1, len(saved) + 1):
        folder = tmp_path / str(count)
        for path in saved[:count]:
            shutil.copytree(path, folder / path.name, copy_function=os.link)
        shutil.copy(tmp_path / "unbroken" / "log.jsonl", folder)
        resumed_weights, *resumed_rest = run(folder, seed=count)
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)
        assert resumed_rest == rest


def test_batches_that_can_seek_are_not_read_again(line, hook, tmp_path):
    class Seekable:
        def __init__(self):
            self.read = []

        def seek(self, epoch, batch):
            self.epoch, self.batch = epoch, batch

        def __iter__(self):
            for batch in range(self.batch, 3):
                self.read.append((self.epoch, batch))
                yield ONE

    def run(fail_at):
        made = [hook(on_step=lambda task: 1 / (task.step - fail_at))]
        made.append(Checkpoint(tmp_path, resume=True, every_steps=1))
        Trainer(*line, made).fit(batches := Seekable(), epochs=2)
        return batches.read

    with pytest.raises(ZeroDivisionError):
        run(fail_at=5)
    assert run(fail_at=-1) == [(1, 1), (1, 2)]
    assert run(fail_at=-1) == [] and line[0].w.item() == -6


def test_a_torch_scheduler_keeps_its_place(line, hook, tmp_path):
    def run(epochs):
        model = type(line[0])()
        optimizer = serrate.optim.SGD(model.parameters(), lr=1.0)
        scheduler = hooks.StepScheduler(torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]))
        Trainer(model, optimizer, [scheduler, Checkpoint(tmp_path, resume=True)]).fit(
            [ONE], None, epochs
        )
        return model.w.item()

    assert [run(1), run(3)] == pytest.approx([-1, -1.11])


def test_the_checkpoint_runs_last_wherever_it_is_listed(line, hook, tmp_path):
    seven = hook(on_phase_end=lambda task: task.model.w.data.fill_(7))
    Trainer(*line, [Checkpoint(tmp_path), seven]).fit([ONE])
    line[0].w.data.zero_()
    assert saved_weight(checkpoints.newest(tmp_path), line) == 7


def test_the_last_few_and_the_best_are_kept(line, scripted, tmp_path):
    saving = Checkpoint(tmp_path, keep=2, best="auc")
    Trainer(*line, [scripted(0.5, 0.9, 0.6, 0.7, 0.8, 0.1), saving]).fit([ONE], [ONE], epochs=6)
    kept = checkpoints.numbered(tmp_path).values()
    assert [saved_weight(path, line) for path in kept] == [-2, -5, -6]


def test_damage_to_any_file_is_named_and_the_last_good_checkpoint_loads(line, tmp_path, capsys):
    Trainer(*line, [Checkpoint(tmp_path)]).fit([ONE], epochs=2)
    good, last = checkpoints.numbered(tmp_path).values()
    for path in (path for path in last.rglob("*") if path.is_file()):
        sound = path.read_bytes()
        at = max(sound.rfind(b"1"), len(sound) - 2 if path.suffix != ".json" else 0)
        flipped = sound[:at] + bytes([sound[at] ^ 2]) + sound[at + 1 :]
        for contents in flipped, sound[: len(sound) // 2], b"", None:
            path.unlink() if contents is None else path.write_bytes(contents)
            assert checkpoints.newest(tmp_path) == good, path
            assert str(last) in capsys.readouterr().err
        path.write_bytes(sound)
    (last / "rank-0.json").write_text("")
    task = Trainer(*line, [Checkpoint(tmp_path, resume=True)]).fit([ONE], epochs=3)
    assert (task.step, line[0].w.item()) == (3, -3)
    for path in tmp_path.glob("*/rank-0.json"):
        path.write_text("")
    with pytest.raises(SerrateError, match=r"no checkpoint in .* can be loaded: .*rank-0.json"):
        Trainer(*line, [Checkpoint(tmp_path, resume=True)]).fit([ONE], epochs=4)


def test_a_newer_format_is_refused_and_not_passed_over(line, tmp_path):
    Trainer(*line, [Checkpoint(tmp_path)]).fit([ONE], epochs=2)
    record = checkpoints.newest(tmp_path) / checkpoints.RECORD
    record.write_text(json.dumps({"format": "serrate.checkpoint", "version": 99}))
    with pytest.raises(SerrateError, match="checkpoint format version 99"):
        Trainer(*line, [Checkpoint(tmp_path, resume=True)]).fit([ONE], epochs=2)


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint(line, hook, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def run(fill_at):
        def fill(task):
            if task.step == fill_at:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

        try:
            made = [hook(on_step=fill), Checkpoint(tmp_path, resume=True, keep=1)]
            return Trainer(*line, made).fit([ONE], epochs=3)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(SerrateError, match=r"cannot save .*too large. 0001-step-1 is intact"):
        run(fill_at=2)
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {"0001-step-1"}
    assert run(fill_at=None).step == 3 and line[0].w.item() == -3


def test_weights_that_are_not_finite_never_reach_a_checkpoint(line, hook, tmp_path):
    spoil = hook(on_step=lambda task: task.step == 2 and task.model.w.data.fill_(math.nan))
    with pytest.raises(SerrateError, match="w is not finite after step 2"):
        Trainer(*line, [spoil, Checkpoint(tmp_path, every_steps=1)]).fit([ONE] * 3)
    assert saved_weight(checkpoints.newest(tmp_path), line) == -1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(line, hook, tmp_path, number):
    handler = signal.getsignal(number)
    send = hook(on_step=lambda task: task.step == 2 and signal.raise_signal(number))
    with pytest.raises(SystemExit) as exited:
        Trainer(*line, [send, Checkpoint(tmp_path)]).fit([ONE] * 5)
    assert exited.value.code == 128 + number and signal.getsignal(number) is handler
    assert saved_weight(checkpoints.newest(tmp_path), line) == -2


def test_other_settings_or_data_are_named(line, tmp_path):
    Trainer(*line, [Checkpoint(tmp_path, settings={"model": {"width": 8}})]).fit([ONE])
    saving = Checkpoint(tmp_path, resume=True, settings={"model": {"width": 4}})
    with pytest.raises(SerrateError, match=r"epoch was 1 and is now 2; model.width was 8 and is"):
        Trainer(*line, [saving]).fit([ONE] * 2)
    with pytest.raises(SerrateError, match="already holds checkpoints"):
        Trainer(*line, [Checkpoint(tmp_path)]).fit([ONE])


def test_two_runs_cannot_share_a_folder(line, hook, tmp_path):
    second = hook(on_step=lambda _: Trainer(*line, [Checkpoint(tmp_path)]).fit([ONE]))
    with pytest.raises(SerrateError, match="another process is using"):
        Trainer(*line, [second, Checkpoint(tmp_path)]).fit([ONE])
