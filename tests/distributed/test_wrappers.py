"""Sharded tables among torch's own wrappers and layers: one process's result, or an error."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.nn.utils.parametrize import register_parametrization

from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    RowCache,
    SerrateError,
    optim,
    shard,
)
from serrate.testing import assert_same_weights

from .cases import (
    assert_close,
    bags_of,
    mine,
    new_batches,
    new_model,
    on_two,
    plain_loop,
    sharded,
    trained,
    whole,
)


@on_two
@pytest.mark.parametrize("kind", ["row_wise", "table_wise:1", "column_wise", "data_parallel"])
@pytest.mark.parametrize("scope", ["the model", "a parent", "the tables"])
def test_distributed_data_parallel_around_any_parent_trains_as_one_process(world, kind, scope):
    options = {"dynamic": DynamicIds()} if kind == "table_wise:1" else {}
    batches, model = new_batches(3), new_model(**options)
    for part in [model.bags, model.sequences] if scope == "the tables" else [model]:
        sharded(part, kind)
    wrapped = DistributedDataParallel(nn.Sequential(model) if scope == "a parent" else model)
    trained(wrapped, mine(batches))
    assert_close(model, trained(new_model(**options), batches))


@on_two
def test_shard_refuses_what_already_has_a_hold_on_the_parameters(world):
    model = new_model()
    wrapped = DistributedDataParallel(model)
    for part in (wrapped, model, model.bags):
        with pytest.raises(SerrateError, match="already wraps these tables"):
            shard(part)
    del wrapped
    shard(model)
    model = fully_shard(new_model())
    for part in (model, model.bags):
        with pytest.raises(SerrateError, match="Call shard first"):
            shard(part)
    model = new_model()
    register_parametrization(model.bags.embedding_bags["user"], "weight", nn.Tanh())
    with pytest.raises(SerrateError, match="'user' has a parametrization"):
        shard(model)


@on_two
@pytest.mark.parametrize("scope", ["the model", "the tables"])
def test_fully_shard_must_leave_the_tables_alone_and_then_trains_as_one_process(world, scope):
    with pytest.raises(SerrateError, match="ignored_params"):
        fully_shard(sharded(new_model(), "row_wise"))
    batches, model, plain = new_batches(3), new_model(), new_model()
    for part in [model.bags, model.sequences] if scope == "the tables" else [model]:
        sharded(part, "row_wise")
    fully_shard(model, ignored_params=set(optim.split_parameters(model)[0]))
    for each, own in ((model, mine(batches)), (plain, batches)):
        tables, dense = optim.split_parameters(each)
        plain_loop(each, [optim.SGD(tables, lr=0.1), torch.optim.SGD(dense, lr=0.1)], own)
    found = {key: getattr(v, "full_tensor", v.clone)() for key, v in whole(model).items()}
    assert_same_weights(found, plain, atol=1e-5)


@on_two
@pytest.mark.parametrize("applied", ["before, on meta", "before", "after"])
def test_an_optimizer_in_backward_is_refused_rather_than_dropped_or_unaveraged(world, applied):
    model = new_model(device="meta" if "meta" in applied else None)
    if applied == "after":
        shard(model)
    part = model.bags if "meta" in applied else model.head
    apply_optimizer_in_backward(torch.optim.SGD, part.parameters(), {"lr": 0.1})
    with pytest.raises(SerrateError, match="apply_optimizer_in_backward"):
        (model if applied == "after" else shard(model))(*mine(new_batches(1)))[0].backward()


def test_without_a_process_group_no_optimizer_is_left_holding_a_meta_table():
    model = new_model(device="meta")
    too_early = torch.optim.SGD(model.parameters())
    shard(model)
    with pytest.raises(SerrateError, match="after shard"):
        too_early.step()
    model = new_model(device="meta")
    apply_optimizer_in_backward(torch.optim.SGD, model.bags.parameters(), {"lr": 0.1})
    with pytest.raises(SerrateError, match="apply_optimizer_in_backward"):
        shard(model)


def items(kind=None, **options):
    torch.manual_seed(0)
    tables = EmbeddingBagCollection([EmbeddingBagConfig(4, 2, "a", **options)])
    return tables if kind is None else sharded(tables, kind)


@on_two
def test_a_hook_or_pruning_that_shards_would_lose_is_refused(world):
    for register in ("register_hook", "register_post_accumulate_grad_hook"):
        tables = items()
        handle = getattr(tables.embedding_bags["a"].weight, register)(print)
        with pytest.raises(SerrateError, match="table 'a' has a gradient hook"):
            shard(tables)
        handle.remove()
        shard(tables)
    prune.l1_unstructured((tables := items()).embedding_bags["a"], "weight", 0.5)
    with pytest.raises(SerrateError, match="pruning"):
        shard(tables)


def test_without_a_process_group_a_hook_is_kept_or_else_refused():
    tables, seen = items(), []
    tables.embedding_bags["a"].weight.register_hook(seen.append)
    shard(tables)({"a": torch.tensor([1])}).values().sum().backward()
    assert seen[0].tolist() == [[0, 0], [1, 1], [0, 0], [0, 0]]
    model = nn.Sequential(items(), nn.Linear(2, 1, device="meta"))
    model[1].bias.register_hook(print)
    with pytest.raises(SerrateError, match=r"1\.bias has a gradient hook"):
        shard(model)


def tied(x, weight):
    head = nn.Linear(2, 4, bias=False)
    head.weight = weight
    return head(x)


PRODUCTS = [
    lambda x, weight: x @ weight.T,
    lambda x, weight: weight @ x.T,
    lambda x, weight: torch.einsum("bd,nd->bn", x, weight),
    F.linear,
    tied,
    torch.cdist,
    lambda x, weight: F.embedding(torch.tensor([0]), weight),
]
DERIVED = [
    lambda x, weight: x @ F.normalize(weight).T,
    lambda x, weight: x @ weight[1:].T,
    lambda x, weight: weight[torch.tensor([0])],
    torch.autocast("cpu")(F.linear),
    lambda x, weight: (x[:, None] * weight).sum(-1),
    lambda x, weight: (x[:, None] - weight[None]).norm(dim=-1),
    lambda x, weight: F.cosine_similarity(x[:, None], weight[None], dim=-1),
]
# On a rank that holds nothing this returns at once, and the error is the other rank's.
ATTENTION = [lambda x, weight: F.scaled_dot_product_attention(x, weight, weight)]
PENALTIES = [lambda x, weight: weight.square().sum(), lambda x, weight: weight.norm()]


@on_two
@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "table_wise", "cached"])
def test_a_shard_does_not_pass_for_the_whole_table(world, kind, tmp_path):
    tables = items("row_wise", cache=RowCache(2, tmp_path)) if kind == "cached" else items(kind)
    reloaded = copy.deepcopy(tables)
    reloaded.load_state_dict(items().state_dict(), assign=True)
    for each in (tables, copy.deepcopy(tables), reloaded):
        weight = each.embedding_bags["a"].weight
        assert [weight] == list(each.parameters())
        x = torch.ones(3, weight.shape[1])
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            uses = PRODUCTS + DERIVED + ATTENTION * (len(weight) > 0)
            for use in uses + PENALTIES * (mode is torch.enable_grad):
                with mode(), pytest.raises(SerrateError, match="'data_parallel'"):
                    use(x, weight)
    with pytest.raises(SerrateError, match="neither tied"):
        tables.embedding_bags["a"].weight = nn.Linear(2, 5).weight


@on_two
@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "table_wise"])
def test_a_functional_call_takes_a_shards_values_and_refuses_the_whole_tables(world, kind):
    tables, plain, features = items(kind), items(), bags_of(a=[0, 3])

    def doubled(source):
        weights = {name: 2 * weight for name, weight in source.named_parameters()}
        return torch.func.functional_call(tables, weights, (features,))["a"]

    torch.testing.assert_close(doubled(tables), 2 * plain(features)["a"])
    with pytest.raises(SerrateError, match="from this rank's shard"):
        doubled(plain)


@on_two
def test_a_data_parallel_table_serves_as_an_output_layer(world):
    def step(tables, ids):
        optimizer, weight = optim.SGD(tables.parameters(), lr=0.5), tables.tables()[0].weight
        scores = tables(bags_of(a=ids))["a"] @ weight.T
        (F.cross_entropy(scores, 3 - torch.tensor(ids)) + weight.square().sum() / 9).backward()
        optimizer.step()
        return tables

    assert_close(step(items("data_parallel"), [dist.get_rank()]), step(items(), [0, 1]))


@on_two
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_work_value_by_value_goes_on_as_on_the_whole_table(world, options):
    def work(tables, ids):
        (weight,) = tables.parameters()
        weight.register_hook(lambda gradient: 2 * gradient)
        optimizer = torch.optim.Adam([weight], lr=0.1, eps=1.0, weight_decay=0.1, **options)
        before = weight.clone()
        tables(bags_of(a=ids))["a"].square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            weight.lerp_(before, 0.25).clamp_(-0.4, 0.4)
        with torch.inference_mode():
            assert weight.abs().max() <= 0.4 and str(weight) and weight.tolist()
        torch.save(weight, file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), weight)
        return tables.half().float()

    assert_close(work(items("row_wise"), [3 * dist.get_rank()]), work(items(), [0, 3]))
