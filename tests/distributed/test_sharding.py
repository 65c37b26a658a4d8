"""Sharded collections in a plain loop, against one process and against values worked on paper."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor

from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    TrainPipeline,
    optim,
    quantize,
    shard,
)
from serrate.distributed import Cluster, plan_of, ranks
from serrate.distributed.comm import collectives
from serrate.distributed.comm.control import ControlChannel
from serrate.errors import SerrateError
from serrate.testing import PlainBags, Workload, assert_same_output, ramp_

from .cases import (
    Model,
    Pooled,
    assert_close,
    assert_identical,
    bags_of,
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
    trained,
    whole,
)


def ramp(rows, kind, weighted=False, out_of_range="raise", **options):
    config = EmbeddingBagConfig(rows, 8, "a", **options)
    return sharded(
        ramp_(EmbeddingBagCollection([config], weighted, out_of_range=out_of_range)), kind
    )


@on_two
def test_row_wise_mean_divides_by_the_whole_bag(world):
    pooled = ramp(8, "row_wise", pooling="mean")(bags_of(a=[[0, 1, 7], []]))["a"]
    assert pooled.tolist() == [[tensor(8 / 3).item()] * 8, [0] * 8]


@every_kind
@on_three
def test_weights_skipped_ids_and_an_empty_batch(world, kind):
    tables = ramp(10, kind, weighted=True, out_of_range="skip")
    ids, weights = tensor([1, 2, 10, 9, -1]), tensor([10.0, 100, 1, 1, 1])
    pooled = tables(KeyedJaggedTensor(["a"], ids, weights, tensor([2, 0, 2, 1])))["a"]
    assert pooled[:, 0].tolist() == [210, 0, 9, 0]
    pooled = tables(KeyedJaggedTensor(["a"], ids, weights, torch.ones_like(ids)))["a"]
    assert pooled[:, 0].tolist() == [10, 200, 0, 9, 0]
    assert tables.skipped_ids == 4
    assert tables(KeyedJaggedTensor(["a"], ids[:0], weights[:0], ids[:0]))["a"].shape == (0, 8)


@every_kind
@on_two
def test_mixed_widths_and_reordered_keys_come_out_in_declared_order(world, kind):
    workload = Workload(4, (30, 3, 20, 9), (8, 16, 8, 16), 6, (3, 1, 0, 2), poisson=True)
    tables, expected = EmbeddingBagCollection(workload.configs()), PlainBags(workload.configs())
    expected.load_state_dict(tables.state_dict())
    features = workload.requests(1, seed=dist.get_rank())[0]
    order = [2, 0, 3, 1] if dist.get_rank() else [0, 1, 2, 3]
    assert_same_output(sharded(tables, kind)(features.permute(order)), expected(features))


@pytest.mark.parametrize("frozen", [(), ("t0", "t1", "t3"), ("t2",)])
@on_two_and_three
def test_rows_of_any_width_reach_their_columns_and_their_gradients_come_back(world, frozen):
    workload = Workload(4, (90, 30, 20, 9), (3, 48, 17, 70), 70 * world)
    kinds = {"t0": "table_wise", "t1": "column_wise", "t2": "data_parallel", "t3": "table_wise:1"}
    tables, expected = EmbeddingBagCollection(workload.configs()), PlainBags(workload.configs())
    expected.load_state_dict(tables.state_dict())
    (features,), wanted = workload.requests(1), torch.randn(70 * world, 138)
    own = torch.arange(70) + 70 * dist.get_rank()
    for model, rows in ((shard(tables, kinds), own), (expected, slice(None))):
        for name in frozen:
            model.embedding_bags[name].requires_grad_(False)
        (model(features.select_rows(rows)).values() - wanted[rows]).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=100).step()
    assert_close(tables, expected)


@on_two
def test_a_gradient_of_zeros_that_has_no_memory_changes_no_row(world):
    tables = ramp(8, "table_wise")
    optimizer = optim.SGD(tables.parameters(), lr=1)
    tables(bags_of(a=[[1, 6], [2]])).values().sgn().sum().backward()
    optimizer.step()
    assert whole(tables)["embedding_bags.a.weight"][:, 0].tolist() == list(range(8))


@every_kind
@on_two
def test_one_user_row_serves_three_items(world, kind):
    inverse = (["a"], tensor([[0, 0, 0]]))
    features = KeyedJaggedTensor(
        ["a"], tensor([1, 6]), None, tensor([2]), stride_per_key_per_rank=[[1]],
        inverse_indices=inverse,
    )  # fmt: skip
    tables = ramp(8, kind)
    optimizer, pooled = optim.SGD(tables.parameters(), lr=1), tables(features)["a"]
    pooled.sum().backward()
    optimizer.step()
    assert pooled[:, 0].tolist() == [7, 7, 7]
    assert whole(tables)["embedding_bags.a.weight"][:, 0].tolist() == [0, -2, 2, 3, 4, 5, 3, 7]


@on_three
def test_ranks_seeded_differently_take_the_weights_of_rank_0(world):
    torch.manual_seed(1 + dist.get_rank())
    model, batches = sharded(Model(), "row_wise"), new_batches(2)
    held = model.bags.embedding_bags["flag"].weight
    assert held.shape == [(1, 8), (1, 8), (0, 8)][dist.get_rank()]
    assert_close(trained(model, mine(batches)), trained(new_model(), batches))


@pytest.mark.parametrize("name", ["Adam", "PartialRowWiseLAMB", "LarsSGD"])
@on_three
def test_every_rule_sees_whole_rows_and_leaves_untouched_ones(world, name):
    kinds = {"user": "column_wise", "item": "data_parallel", "history": "table_column_wise"}
    model, batches = sharded(new_model(), kinds), new_batches(3)
    assert_close(trained(model, mine(batches), name), trained(new_model(), batches, name), 1e-4)


@pytest.mark.parametrize("dynamic", [None, DynamicIds()])
@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
@on_two
def test_weights_of_ids_get_their_gradient(world, kind, dynamic):
    def gradient(tables, batch):
        scale = torch.ones((), requires_grad=True)
        ids = batch.sparse_features
        ids = KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights() * scale, ids.lengths())
        tables(ids).values().square().sum().backward()
        return scale.grad

    batches = new_batches(1)
    ours = gradient(sharded(new_model(dynamic=dynamic).bags, kind), mine(batches)[0])
    expected = gradient(new_model(dynamic=dynamic).bags, batches[0])
    torch.testing.assert_close(ranks.add_up(ours), expected)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_meta_tables_are_built_as_shards_and_start_alike_under_every_plan(world):
    models = [sharded(new_model(device="meta"), kind) for kind in ("row_wise", "column_wise", None)]
    rows = ranks.gather(len(models[0].bags.embedding_bags["user"].weight))
    assert rows == {1: [50], 2: [25, 25], 3: [17, 17, 16]}[world]
    weight = whole(models[0])["bags.embedding_bags.user.weight"]
    assert 0.9 < weight.abs().max() * 50**0.5 <= 1 and len(weight.unique()) == 400
    for model in models[1:]:
        assert_identical(model, models[0])
    piped(models[0], mine(batches := new_batches(3)))
    assert_close(models[0], trained(models[1], mine(batches)))


def sent_by(tables, features):
    """The bytes of rows that this rank receives in one lookup."""
    received, start = [], collectives.AllToAll.__init__

    def counting(self, flat, sending, receiving, channel):
        received.append(sum(receiving) * flat.element_size() * (channel == "rows"))
        start(self, flat, sending, receiving, channel)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives.AllToAll, "__init__", counting)
        return tables(features).values(), sum(received)


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
@on_two
def test_repeated_ids_are_sent_once_where_rows_are_wide(world, kind):
    tables = sharded(ramp_(EmbeddingBagCollection([EmbeddingBagConfig(100, 256, "a")])), kind)
    pooled, size = sent_by(tables, bags_of(a=[3, 70] * 20))
    assert pooled[:, 0].tolist() == [3, 70] * 20
    assert size == 2 * 256 * 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_two
def test_16_bit_exchanges_halve_the_bytes_and_train_nearly_alike(world, dtype):
    batches = mine(new_batches(3))
    models = [sharded(new_model(), "table_wise", exchange_dtype=d) for d in (dtype, torch.float32)]
    half, full = (sent_by(model.bags, batches[0].sparse_features)[1] for model in models)
    assert half * 2 == full
    assert_close(*(trained(model, batches, "SGD") for model in models), atol=1e-3)


@on_two
def test_the_splits_of_all_collections_travel_in_one_exchange(world):
    topics, send = [], ControlChannel.send_each
    model = sharded(new_model(), "row_wise")
    with pytest.MonkeyPatch.context() as patch:
        noting = lambda self, topic, numbers: topics.append(topic) or send(self, topic, numbers)  # noqa: E731
        patch.setattr(ControlChannel, "send_each", noting)
        list(TrainPipeline(model).run(mine(new_batches(5))))
    assert topics.count("the next batch") == 6
    assert topics.count("a lookup in collection 1") == 1  # The first batch shows the way.


@pytest.mark.parametrize("rule", [optim.SGD, torch.optim.SGD])
@on_two
def test_torch_clips_by_the_norm_over_all_shards(world, rule):
    def clipped(model, batches):
        optimizer = rule(model.parameters(), lr=1)
        for batch in batches:
            model(batch)[0].backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 1
        optimizer.step()
        return model

    batches, model = (
        new_batches(2),
        sharded(new_model(), {"user": "table_wise", "item": "row_wise"}),
    )
    assert_close(clipped(model, mine(batches)), clipped(new_model(), batches))


@on_two
def test_a_compiled_model_trains_alike(world):
    batches, model = new_batches(3), sharded(new_model(Pooled), "row_wise")
    piped(torch.compile(model, backend="aot_eager"), mine(batches))
    assert_close(model, trained(new_model(Pooled), batches))


@on_two
def test_frozen_tables_and_copies_of_a_sharded_model(world):
    def frozen():
        model = new_model()
        model.bags.requires_grad_(False)
        return model

    batches, model = new_batches(2), sharded(frozen(), "row_wise")
    assert_close(trained(copy.deepcopy(model), mine(batches)), trained(frozen(), batches))
    assert_identical(model, frozen())


@on_two
def test_a_subclass_stays_what_it_is_and_its_super_is_sharded(world):
    class Doubled(EmbeddingBagCollection):
        def forward(self, features):
            return super().forward(features).values() * 2

    tables = sharded(ramp_(Doubled([EmbeddingBagConfig(8, 8, "a")])), "row_wise")
    assert type(tables) is Doubled and tables.embedding_bag_configs()[0].num_embeddings == 8
    assert tables(bags_of(a=[[1, 6], [7]]))[:, 0].tolist() == [14, 14]


@on_two
def test_a_backward_pass_that_raised_does_not_stop_the_next_ones_averaging(world):
    batches, model = new_batches(2), sharded(new_model(), "data_parallel")
    with model.head.bias.register_post_accumulate_grad_hook(lambda _: 1 / 0):
        loss = model(mine(batches)[0])[0]
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    assert_close(trained(model, mine(batches)), trained(new_model(), batches))


@on_two
def test_a_table_that_does_not_fit_goes_behind_a_row_cache(world, tmp_path):
    def tables():
        torch.manual_seed(0)
        return EmbeddingBagCollection([EmbeddingBagConfig(20_000, 8, "a")])

    def train(model):
        optimizer = optim.RowWiseAdagrad(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(bags_of(a=[[step, 19_999 - dist.get_rank()]]))["a"].square().sum().backward()
            optimizer.step()
        return model

    small = {"cluster": Cluster(2, memory=150e3, backing=1e9), "batch_size": 2}
    cached = shard(tables(), **small, cache_folder=tmp_path)
    assert "rows cached" in str(plan_of(cached))
    assert ranks.gather(cached.embedding_bags["a"].cache is not None)[0]
    assert_identical(train(cached), train(shard(tables(), "row_wise")))


@on_two
def test_ranks_that_go_different_ways_raise(world):
    model, (batch,) = sharded(new_model(), "row_wise"), mine(new_batches(1))
    with pytest.raises(SerrateError, match="same collections in the same order"):
        (model.bags if dist.get_rank() else model.sequences)(batch.sparse_features)
    pooled = model.bags(batch.sparse_features).values()
    rows = model.sequences(batch.sparse_features)["seen"].values()
    with pytest.raises(SerrateError, match="use their outputs in its loss"):
        (pooled if dist.get_rank() else rows).sum().backward()
    plain_loop(model, new_optimizers(model), [batch])


@on_two
def test_misuse_is_named_on_every_rank(world):
    with pytest.raises(SerrateError, match="'usr', which is not a table"):
        shard(new_model(), {"usr": "row_wise"})
    with pytest.raises(SerrateError, match="same model and arguments"):
        shard(new_model(), "row_wise" if dist.get_rank() else "column_wise")
    model = new_model()
    optimizers = new_optimizers(model)
    with pytest.raises(SerrateError, match="Make it after shard"):
        shard(model)
    del optimizers
    model = new_model()
    too_early = torch.optim.SGD(model.parameters())
    shard(model)
    with pytest.raises(SerrateError, match="'user' that shard replaced"):
        too_early.step()
    model = shard(new_model())
    with pytest.raises(SerrateError, match="already sharded"):
        shard(model)
    with pytest.raises(SerrateError, match="cannot be quantized"):
        quantize(model, bits=8)


def test_without_a_process_group_the_tables_are_whole():
    model = shard(new_model(device="meta"))
    assert model.bags.embedding_bags["user"].weight.shape == (50, 8)
    assert all(loss > 0 for loss in plain_loop(model, new_optimizers(model), new_batches(2)))
