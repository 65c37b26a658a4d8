import math
import runpy
from collections import deque
from pathlib import Path

import pytest
import torch

import serrate
from serrate import Hook, SerrateError, Trainer
from serrate.metrics import Means, Scored

ONE = torch.ones(1)


@pytest.fixture
def events(hook):
    seen = []

    def note(name):
        return lambda task: seen.append(
            f"{name} {'train' if task.training else 'valid'} {task.epoch} {task.step}"
        )

    names = "start", "phase_start", "step", "phase_end", "end", "error"
    return seen, hook(**{f"on_{name}": note(name) for name in names})


def test_events_come_in_order_and_evaluation_splits_an_epoch(line, events):
    seen, recorder = events
    Trainer(*line, [recorder], evaluate_every=2).fit([ONE] * 3, [ONE])
    assert seen == [
        "start train 0 0",
        *("phase_start train 0 0", "step train 0 1", "step train 0 2", "phase_end train 0 2"),
        *("phase_start valid 0 2", "step valid 0 2", "phase_end valid 0 2"),
        *("phase_start train 0 2", "step train 0 3", "phase_end train 0 3"),
        *("phase_start valid 0 3", "step valid 0 3", "phase_end valid 0 3"),
        "end valid 1 3",
    ]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("every", [None, 1, 2])
@pytest.mark.parametrize("kind", [list, deque])
def test_each_batch_trains_once_an_epoch_in_order(line, hook, count, every, kind):
    seen = []
    watch = hook(on_step=lambda task: task.training and seen.append(task.last_batch.output.item()))
    batches = kind(ONE * number for number in range(count))
    task = Trainer(*line, [watch], evaluate_every=every).fit(batches, [ONE], epochs=2)
    assert seen == [*range(count)] * 2
    steps = [record["step"] for record in task.history if record["phase"] == "valid"]
    assert count == 0 or len(steps) == len(set(steps))


def test_training_equals_a_plain_loop_to_the_bit(clicks, click_batches):
    batches = click_batches(4)
    plain = clicks()
    optimizer = serrate.optim.Adam(plain.parameters(), lr=0.1)
    for batch in batches * 2:
        optimizer.zero_grad()
        plain(batch)[0].backward()
        optimizer.step()
    model = clicks()
    trainer = Trainer(model, serrate.optim.Adam(model.parameters(), lr=0.1), evaluate_every=3)
    task = trainer.fit(batches, click_batches(2, seed=1), epochs=2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert trainer.evaluate(click_batches(2, seed=1)) == task.metrics
    assert list(task.metrics) == ["loss", "auc", "log_loss"] and model.training


def test_accumulated_batches_weigh_by_rows_and_are_clipped_as_one(line, hook):
    weights = []
    watch = hook(on_step=lambda task: weights.append(task.model.w.item()))
    batches = [torch.ones(3), 5 * ONE, 100 * ONE]
    task = Trainer(*line, [watch], accumulate=2, clip_norm=10).fit(batches)
    assert weights == pytest.approx([-2, -12]) and task.step == task.total_steps == 2


def test_a_hook_that_leaves_the_model_in_the_other_mode_changes_nothing(line, hook):
    model, optimizer = line
    flip = hook(on_step=lambda task: model.train(not task.training))
    task = Trainer(model, iter([optimizer]), [flip]).fit([ONE] * 3, [ONE] * 3)
    assert (task.step, model.w.item()) == (3, -3)


def test_bf16_reaches_the_forward():
    class Model(torch.nn.Linear):
        def forward(self, batch):
            output = super().forward(batch)
            return output.mean(), output.dtype

    model = Model(2, 1)
    optimizer = serrate.optim.SGD(model.parameters(), lr=1)
    task = Trainer(model, optimizer, [], autocast=torch.bfloat16).fit([torch.ones(2, 2)])
    assert task.last_batch.output == torch.bfloat16


def test_metrics_are_reset_for_a_phase_and_cover_its_rows(line, hook):
    seen = []
    watch = hook(on_phase_start=lambda task: seen.append(dict(task.metrics)))
    means = {"metrics": Means(mean=lambda x: x), "train_metrics": Means(twice=lambda x: 2 * x)}
    task = Trainer(*line, [watch], **means).fit([ONE], [torch.ones(3), 5 * ONE], epochs=2)
    assert seen == [{}] * 4
    assert task.metrics == {"loss": -4, "mean": 2} and task.history[2]["twice"] == 2


def test_real_valued_labels_get_rmse_by_default():
    class Model(torch.nn.Module):
        def forward(self, labels):
            return labels.mean(), Scored(labels + 2, labels)

    assert Trainer(Model(), None).evaluate([torch.tensor([3.0, 5])]) == {"loss": 4, "rmse": 2}


def test_stopping_takes_no_more_steps_and_still_evaluates(line, hook):
    stop = hook(on_step=lambda task: task.step == 2 and task.stop("enough"))
    task = Trainer(*line, [stop]).fit([ONE] * 5, [ONE] * 2, epochs=3)
    assert (line[0].w.item(), task.stop_reason) == (-2, "enough")
    assert [(r["phase"], r["rows"]) for r in task.history] == [("train", 2), ("valid", 2)]


def test_a_loss_that_is_not_finite_names_its_step_and_changes_nothing(line, events):
    seen, recorder = events
    with pytest.raises(SerrateError, match=r"step 3 \(batch 3 of epoch 1\) is not finite"):
        Trainer(*line, [recorder]).fit([ONE, ONE, ONE * math.nan, ONE])
    assert line[0].w.item() == -2 and seen[-2:] == ["step train 0 2", "error train 0 2"]
    with pytest.raises(SerrateError, match=r"validation loss after step 1 \(batch 1\) is not"):
        Trainer(*line).fit([ONE], [ONE * math.inf])


def test_without_check_finite_training_goes_on_past_a_nan(line):
    task = Trainer(*line, [], check_finite=False).fit([ONE, ONE * math.nan, ONE])
    assert task.step == 3 and line[0].w.isnan()


def test_every_hook_hears_of_an_error_even_if_one_fails_at_it(line, hook):
    heard = []
    failing = hook(on_step=lambda task: 1 / 0, on_error=lambda task: [][0])
    with pytest.raises(IndexError):
        Trainer(*line, [failing, hook(on_error=lambda task: heard.append(task.error))]).fit([ONE])
    assert isinstance(heard[0], ZeroDivisionError)


@pytest.mark.parametrize(
    ("options", "fitting", "message"),
    [
        ({}, {"train": iter([ONE]), "epochs": 2}, "read only once"),
        ({"evaluate_every": 1}, {"valid": iter([ONE])}, "read only once"),
        ({}, {"epochs": 1.5}, "whole number"),
        ({}, {"valid": 3}, "validation batches are 3"),
        ({"evaluate_every": 0}, {}, "evaluate_every is 0"),
        ({"hooks": [Hook]}, {}, "not a hook"),
        ({"metrics": ["auc"]}, {}, "must be a Meter"),
    ],
)
def test_mistakes_are_refused_before_any_step(line, options, fitting, message):
    with pytest.raises(SerrateError, match=message):
        Trainer(*line, **options).fit(**{"train": [ONE], **fitting})
    assert line[0].w.item() == 0


def test_the_image_classifier_example_learns():
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "image_classifier.py")
    assert example["main"]()["accuracy"] > 0.9
