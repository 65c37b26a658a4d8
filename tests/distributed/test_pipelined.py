"""The pipeline over a sharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from serrate import Batch, DynamicIds, TrainPipeline, optim
from serrate.distributed import ranks
from serrate.distributed.plan.placement import KINDS
from serrate.embedding import RowCache
from serrate.errors import SerrateError

from .cases import (
    EXACT,
    UNUSUAL,
    Model,
    Pooled,
    assert_close,
    assert_identical,
    every_kind,
    mine,
    new_batches,
    new_model,
    new_optimizers,
    on_three,
    on_two,
    on_two_and_three,
    piped,
    plain_loop,
    sharded,
    stale_loop,
    trained,
)


@every_kind
@on_two_and_three
def test_exact_modes_equal_the_plain_loop_to_the_bit_and_one_process_to_rounding(world, kind):
    batches = new_batches(4)
    plain = sharded(new_model(), kind)
    expected = plain_loop(plain, new_optimizers(plain), mine(batches))
    assert_close(plain, trained(new_model(), batches))
    for ahead in EXACT:
        model = sharded(new_model(), kind)
        pipeline, losses = piped(model, mine(batches), ahead)
        assert losses == expected, ahead
        assert pipeline.early == ([] if ahead == "copy" else ["bags", "sequences"])
        assert_identical(model, plain)


@pytest.mark.parametrize("world", [4])
def test_every_kind_on_two_hosts_of_two_ranks_equals_one_process(world):
    batches = new_batches(3)
    expected = trained(new_model(), batches)
    for kind in KINDS:
        model = sharded(new_model(), kind)
        piped(model, mine(batches), "lookup")
        assert_close(model, expected)


@every_kind
@on_two
def test_stale_lookup_equals_a_loop_that_looks_up_before_the_last_step(world, kind):
    batches = new_batches(4)
    expected = stale_loop(new_model(Pooled), batches)
    model = sharded(new_model(Pooled), kind)
    piped(model, mine(batches), "stale_lookup")
    assert_close(model, expected)
    fresh = trained(new_model(Pooled), batches)
    assert not torch.allclose(fresh.head.weight, model.head.weight, atol=1e-4)


@on_two
def test_any_number_of_batches_comes_once_an_epoch_in_order(world):
    for ahead in [*EXACT, "stale_lookup"]:
        model = sharded(new_model(), "row_wise")
        pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead)
        for count in (0, 1, 2, 3, 5):
            batches = mine(new_batches(count))
            seen = [pipeline.batch.labels for _ in range(2) for _ in pipeline.run(batches)]
            assert [x.tolist() for x in seen] == [b.labels.tolist() for b in batches] * 2


@pytest.mark.parametrize("ahead", EXACT)
@on_two
def test_an_evaluation_cut_short_between_two_trainings_changes_nothing(world, ahead):
    batches, model = mine(new_batches(6)), sharded(new_model(), "row_wise")
    pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead)
    list(pipeline.run(batches[:3]))
    model.eval()
    for number, _ in enumerate(pipeline.run(mine(new_batches(5, seed=1)))):
        if number == 1:
            break
    model.train()
    list(pipeline.run(batches[3:]))
    assert_identical(model, trained(sharded(new_model(), "row_wise"), batches))


@pytest.mark.parametrize("kind", UNUSUAL)
@on_two
def test_an_unusual_forward_runs_as_unpipelined(world, kind):
    def batches():
        return kind.prepared(mine(new_batches(6)))

    expected = trained(sharded(new_model(kind), "row_wise"), batches())
    for ahead in ("ids", "lookup"):
        model = sharded(new_model(kind), "row_wise")
        piped(model, batches(), ahead)
        assert_identical(model, expected)


@on_two
def test_a_table_edited_between_steps_is_looked_up_again(world):
    def run(ahead):
        model = sharded(new_model(), "table_wise")
        for _ in TrainPipeline(model, new_optimizers(model), ahead=ahead).run(mine(new_batches(4))):
            weight = model.bags.embedding_bags["user"].weight
            if len(weight):
                weight.detach().mul_(0.5)
        return model

    assert_identical(run("lookup"), run("copy"))


@on_two
def test_tensordict_batches_and_one_torch_optimizer(world):
    tensordict = pytest.importorskip("tensordict")

    class Reads(Model):
        def forward(self, batch):
            logits = self.bags(batch["ids"]).values().sum(1) + self.head.bias
            return (logits - batch["labels"]).square().mean(), logits

    def converted(batches):
        rows = [{"ids": b.sparse_features.to_tensordict(), "labels": b.labels} for b in batches]
        return [tensordict.TensorDict(row, [len(row["labels"])]) for row in rows]

    batches, expected = new_batches(4), new_model(Reads)
    plain_loop(expected, [torch.optim.Adam(expected.parameters(), 0.01)], converted(batches))
    for ahead in ("ids", "lookup"):
        model = sharded(new_model(Reads), {"user": "row_wise", "item": "table_wise"})
        pipeline = TrainPipeline(model, torch.optim.Adam(model.parameters(), 0.01), ahead=ahead)
        list(pipeline.run(converted(mine(batches))))
        assert pipeline.early == ["bags"]
        assert_close(model, expected)
    own = converted(batches[: 2 * dist.get_rank()])
    assert [len(logits) for _, logits in pipeline.run(own)] == [12 * dist.get_rank()] * 2


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
@on_two
def test_dynamic_ids_are_admitted_and_evicted_as_in_one_process(world, kind):
    def growing():
        return new_model(dynamic=DynamicIds(admit_after=2))

    batches = new_batches(6, rows=24)
    for number, batch in enumerate(batches):
        batch.sparse_features["user"].values().add_(2**40 + 30 * (number // 2))
    expected = trained(growing(), batches)
    plain = trained(sharded(growing(), kind), mine(batches))
    assert_close(plain, expected)
    for ahead in EXACT[1:]:
        model = sharded(growing(), kind)
        piped(model, mine(batches), ahead)
        assert_identical(model, plain)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
@pytest.mark.filterwarnings("ignore:a batch needs more rows")
@on_two
def test_shards_behind_a_row_cache_train_as_in_memory(world, kind, tmp_path):
    batches = mine(new_batches(6, rows=4))
    expected = trained(sharded(new_model(), kind), batches)
    for ahead in ("rows", "lookup"):
        model = sharded(new_model(cache=RowCache(20, tmp_path)), kind)
        piped(model, batches, ahead)
        assert_identical(model, expected)
    model = sharded(new_model(cache=RowCache(20, tmp_path)), kind)
    piped(model, batches, "stale_lookup")  # Even on a rank that holds none of the cached table.
    assert_identical(model, expected)


@pytest.mark.parametrize("ahead", ["ids", "lookup"])
@on_two
def test_accumulation_and_clipping_act_on_the_global_gradient(world, ahead):
    batches, expected = new_batches(5), new_model()
    optimizer, norms = torch.optim.SGD(expected.parameters(), 0.1), []
    for group in (batches[:2], batches[2:4], batches[4:]):
        optimizer.zero_grad()
        (sum(expected(batch)[0] for batch in group) / len(group)).backward()
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), 0.3).item())
        optimizer.step()
    model = sharded(new_model(), {"user": "row_wise", "item": "column_wise"})
    optimizer = optim.SGD(model.parameters(), 0.1)
    pipeline = TrainPipeline(model, optimizer, ahead=ahead, accumulate=2, clip_norm=0.3)
    seen = [pipeline.grad_norm.item() for _ in pipeline.run(mine(batches)) if pipeline.stepped]
    assert seen == pytest.approx(norms, rel=1e-4) and min(norms) > 0.3
    assert_close(model, expected)


@on_two
def test_a_bad_id_is_raised_on_every_rank_at_its_own_batch(world):
    batches, model = mine(new_batches(4)), sharded(new_model(), "row_wise")
    expected = trained(copy.deepcopy(model), batches[:2])
    if dist.get_rank() == 1:
        batches[2].sparse_features.values()[0] = 50
    with pytest.raises(SerrateError, match=r"'user' holds id 50.*rows 0 to 49.*rank 1"):
        piped(model, batches, "lookup")
    assert_identical(model, expected)


@on_two
def test_a_forward_that_raises_on_one_rank_stops_the_other(world):
    class Fails(Model):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            result = super().forward(batch)
            if self.calls == 3 and dist.get_rank() == 1:
                raise ZeroDivisionError
            return result

    model = sharded(new_model(Fails), "row_wise")
    with pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else ranks.RankFailed):
        piped(model, mine(new_batches(5)))
    assert "forward" not in vars(model.bags)


@on_two
def test_an_optimizer_that_raises_on_one_rank_stops_the_other(world):
    model = sharded(new_model(), "row_wise")
    optimizers = new_optimizers(model)
    optimizers[1].register_step_pre_hook(lambda *_: 1 / (1 - dist.get_rank()) and None)
    with pytest.raises(ZeroDivisionError if dist.get_rank() == 1 else ranks.RankFailed):
        list(TrainPipeline(model, optimizers).run(mine(new_batches(1))))


@on_two
def test_a_rank_that_cannot_load_stops_the_other(world):
    def failing():
        yield from mine(new_batches(2))
        raise OSError("the disk is gone")

    model, second = sharded(new_model()), dist.get_rank() == 1
    with pytest.raises((OSError, SerrateError), match="gone" if second else "rank 1 could not"):
        piped(model, failing() if second else mine(new_batches(4)))


@pytest.mark.parametrize("ahead", ["copy", "ids", "lookup"])
@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
@on_three
def test_ranks_with_no_five_and_two_batches_train_every_row_once(world, kind, ahead):
    model, own = sharded(new_model(), kind), [[], new_batches(5, 4), new_batches(2, 3, seed=1)]
    steps = [Batch.collate([each[step] for each in own if step < len(each)]) for step in range(5)]
    pipeline = TrainPipeline(model, new_optimizers(model), ahead=ahead, by_rows=True)
    rows = [
        (len(scores), pipeline.global_rows)
        for _, scores in pipeline.run(iter(own[dist.get_rank()]))
    ]
    expected = [[0] * 5, [4] * 5, [3, 3, 0, 0, 0]][dist.get_rank()]
    assert rows == list(zip(expected, [7, 7, 4, 4, 4], strict=True))
    assert pipeline.early == ([] if ahead == "copy" else ["bags", "sequences"])
    assert_close(model, trained(new_model(), steps))


class Opaque:
    def __len__(self):
        return 2


@on_two
def test_a_rank_that_runs_short_of_batches_that_cannot_be_emptied_is_named(world):
    class Ignores(nn.Module):
        def forward(self, batch):
            return None, None

    with pytest.raises(SerrateError, match=r"rank 1 ran out .*Opaque has no select_rows"):
        list(TrainPipeline(sharded(Ignores())).run([Opaque()] * (2 - dist.get_rank())))


@every_kind
@on_three
def test_ranks_with_five_two_and_no_rows_train_as_one_batch_and_predict_seven(world, kind):
    batches, model = new_batches(3, rows=7), sharded(new_model(), kind)
    expected = trained(new_model(), batches)
    piped(model, mine(batches, [5, 2, 0]), by_rows=True)
    assert_close(model, expected)
    ((_, scores),) = TrainPipeline(model).run(mine(batches[:1], [5, 2, 0]))
    torch.testing.assert_close(torch.cat(ranks.gather_tensors(scores)), expected(batches[0])[1])
