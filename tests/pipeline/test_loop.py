"""The pipeline in one process. tests/distributed/test_pipelined.py has it over several."""

import itertools
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from serrate import DynamicIds, KeyedJaggedTensor, TrainPipeline, optim
from serrate.embedding import RowCache
from serrate.errors import SerrateError

from ..distributed.cases import (
    EXACT,
    UNUSUAL,
    Model,
    Pooled,
    assert_close,
    assert_identical,
    new_batches,
    new_model,
    new_optimizers,
    piped,
    plain_loop,
    stale_loop,
    trained,
)


@pytest.mark.parametrize("ahead", EXACT)
@pytest.mark.parametrize(
    "options",
    [{}, {"dynamic": DynamicIds()}, {"cache": RowCache(30)}],
    ids=["fixed", "ids", "cache"],
)
def test_exact_modes_equal_the_plain_loop_to_the_bit(ahead, options):
    batches, expected, model = new_batches(5, rows=4), new_model(**options), new_model(**options)
    losses = plain_loop(expected, new_optimizers(expected), batches)
    assert piped(model, batches, ahead)[1] == losses
    assert_identical(model, expected)


def test_it_reports_the_collections_that_ran_early():
    def early(ahead, **options):
        return piped(new_model(**options), new_batches(3, rows=4), ahead)[0].early

    assert early("ids") == early("rows") == early("lookup", dynamic=DynamicIds()) == []
    assert early("lookup") == early("rows", cache=RowCache(30)) == ["bags", "sequences"]


def test_rows_are_in_the_cache_before_their_lookup():
    def fetched_by_the_last_forward(ahead):
        model, counts = new_model(cache=RowCache(30)), []
        cache = model.bags.embedding_bags["user"].cache
        model.register_forward_pre_hook(lambda *_: counts.append(cache.fetched))
        model.register_forward_hook(lambda *_: counts.append(cache.fetched))
        piped(model, new_batches(4, rows=4), ahead)
        return counts[-1] - counts[-2]

    assert fetched_by_the_last_forward("rows") == 0 < fetched_by_the_last_forward("ids")


def test_stale_lookup_equals_a_loop_that_looks_up_before_the_last_step():
    batches, model = new_batches(4), new_model(Pooled)
    piped(model, batches, "stale_lookup")
    assert_identical(model, stale_loop(new_model(Pooled), batches))


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_forward_runs_as_unpipelined(kind):
    model = new_model(kind)
    piped(model, kind.prepared(new_batches(6)), "lookup")
    assert_identical(model, trained(new_model(kind), kind.prepared(new_batches(6))))


@pytest.mark.parametrize("ahead", [*EXACT, "stale_lookup"])
def test_any_number_of_batches_comes_once_an_epoch_in_order(ahead):
    model = new_model()
    pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead)
    for batches in map(new_batches, (0, 1, 2, 3, 5)):
        seen = [pipeline.batch.labels.tolist() for _ in range(2) for _ in pipeline.run(batches)]
        assert seen == [batch.labels.tolist() for batch in batches] * 2


@pytest.mark.parametrize("read", [iter, itertools.chain], ids=["in line", "on a thread"])
@pytest.mark.parametrize("ahead", EXACT)
def test_a_break_loses_no_batch_of_an_iterator(ahead, read):
    batches, model = new_batches(6), new_model()
    pipeline, source = TrainPipeline(model, new_optimizers(model), ahead=ahead), read(batches)
    assert len(list(itertools.islice(pipeline.run(source), 2))) == 2
    model.eval()
    next(pipeline.run(iter(new_batches(5, seed=1))))
    model.train()
    assert len(list(pipeline.run(source))) == 4
    assert_identical(model, trained(new_model(), batches))


@pytest.mark.parametrize("ahead", EXACT)
def test_an_evaluation_in_the_middle_of_a_run_changes_nothing(ahead):
    batches, model, expected = new_batches(6), new_model(), new_model()
    pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead, accumulate=2)
    for _ in pipeline.run(batches):
        model.eval()
        for _, logits in itertools.islice(pipeline.run(new_batches(5, seed=1)), 2):
            assert not logits.requires_grad
        model.train()
    piped(expected, batches, "copy", accumulate=2)
    assert_identical(model, expected)


def test_accumulated_batches_count_by_their_rows_if_asked():
    (batch,), model = new_batches(1), new_model()
    parts = [batch.select_rows(rows) for rows in (slice(2), slice(2, 2), slice(2, None))]
    piped(model, parts, accumulate=4, by_rows=True)
    assert_close(model, trained(new_model(), [batch]))


def test_errors_come_at_their_own_batch_and_leave_the_model_plain():
    def source():
        yield from new_batches(2)
        raise OSError("the disk is gone")

    bad = new_batches(4)
    bad[2].sparse_features.values()[0] = 50
    for batches, message in ((source(), "gone"), (bad, "'user' holds id 50")):
        model = new_model()
        with pytest.raises((OSError, SerrateError), match=message):
            piped(model, batches, "lookup")
        assert "forward" not in vars(model.bags)
        assert_identical(model, trained(new_model(), new_batches(2)))


def test_the_next_batch_loads_while_this_one_trains():
    second_is_loaded, model = threading.Event(), new_model()

    def source():
        for number, batch in enumerate(new_batches(2)):
            if number:
                second_is_loaded.set()
            yield batch

    model.register_forward_hook(lambda *_: None if second_is_loaded.wait(300) else pytest.fail())
    assert len(piped(model, source())[1]) == 2


class Echo(nn.Module):
    def forward(self, batch):
        return None, batch


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_a_source_may_refill_one_buffer(wrap):
    def source():
        buffer = np.zeros(2, dtype=np.int64)
        for number in range(6):
            buffer[:] = number
            yield KeyedJaggedTensor(["a"], torch.from_numpy(buffer), lengths=two), wrap(buffer)

    two, outputs = torch.tensor([2]), TrainPipeline(Echo()).run(source())
    seen = [(ids.values().tolist(), values.tolist()) for _, (ids, values) in outputs]
    assert seen == [([number] * 2,) * 2 for number in range(6)]


def test_a_buffer_that_is_already_on_the_device_is_copied_too():
    buffer = torch.empty(2, device="meta")
    ((_, batch),) = TrainPipeline(Echo(), device="meta").run(itertools.repeat(buffer, 1))
    assert batch.is_meta and batch is not buffer


def test_a_batch_of_a_users_own_class_is_moved_and_counted():
    @dataclass(slots=True)
    class Own:
        values: torch.Tensor

        def to(self, device):
            return Own(self.values.to(device))

    pipeline = TrainPipeline(Echo(), device="meta")
    ((_, batch),) = pipeline.run([Own(torch.ones(3))])
    assert batch.values.is_meta and pipeline.rows == 3


@dataclass
class Example:
    ids: KeyedJaggedTensor
    note: str


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda ids: Example(ids, "text"), lambda batch: batch.ids),
        (lambda ids: (1, {"ids": [ids]}), lambda batch: batch[1]["ids"][0]),
        (lambda ids: ids.to_tensordict(), lambda batch: batch),
    ],
    ids=["dataclass", "pytree", "TensorDict"],
)
def test_features_are_found_in_any_kind_of_batch(pack, unpack):
    class Reads(Model):
        def forward(self, batch):
            return self.bags(unpack(batch)).values().square().mean(), None

    batches, model = [pack(batch.sparse_features) for batch in new_batches(3)], new_model(Reads)
    assert piped(model, batches, "lookup")[0].early == ["bags"]
    assert_identical(model, trained(new_model(Reads), batches))


def test_the_profiler_sees_the_stages():
    with torch.profiler.profile() as profile:
        piped(new_model(), new_batches(2), "lookup")
    names = {event.name.removeprefix("serrate::") for event in profile.events()}
    assert {"wait_for_batch", "forward", "backward", "step", "look_up_early"} <= names


def test_misuse_is_named():
    model = nn.Linear(2, 1)
    with pytest.raises(SerrateError, match="Choose from copy, ids, rows, lookup, stale_lookup"):
        TrainPipeline(model, ahead="everything")
    with pytest.raises(SerrateError, match="accumulate is 0"):
        TrainPipeline(model, accumulate=0)
    with pytest.raises(SerrateError, match="autocast is 'bf16'"):
        TrainPipeline(model, autocast="bf16")
    with pytest.raises(SerrateError, match="a Parameter is not an optimizer"):
        TrainPipeline(model, model.parameters())
    with pytest.raises(SerrateError, match=r"return \(loss, output\)"):
        list(TrainPipeline(model, optim.SGD(model.parameters())).run([torch.ones(3, 2)]))
