"""State saved under one plan and loaded under another."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from safetensors.torch import load_file

from serrate import DynamicIds, optim
from serrate.checkpoint.state import merge_weights
from serrate.distributed import load_state, save_state
from serrate.distributed.tables.regions import Region, TensorShard
from serrate.errors import SerrateError

from .cases import (
    assert_close,
    assert_identical,
    mine,
    new_batches,
    new_model,
    on_two,
    plain_loop,
    sharded,
    whole,
)

MIXED = {"user": "row_wise", "item": "column_wise", "flag": "data_parallel"}
OTHER = {"user": "column_wise", "item": "table_wise", "flag": "row_wise", "history": "row_wise"}
SETUPS = {
    "Adam": (optim.Adam, None),
    "torch's Adam": (torch.optim.Adam, None),
    "row-wise state and dynamic ids": (optim.RowWiseAdagrad, DynamicIds()),
}


def start(setup, kinds=None):
    rule, dynamic = SETUPS[setup]
    model = new_model(dynamic=dynamic)
    model = sharded(model, kinds) if kinds else model
    return model, rule(model.parameters(), lr=0.01, eps=1e-3)


def train_three_and_save(folder):
    for setup in SETUPS:
        model, optimizer = start(setup, MIXED)
        plain_loop(model, [optimizer], mine(new_batches(6)[:3]))
        save_state(folder / setup, model, optimizer)


@pytest.fixture(scope="module")
def saved(shared_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    shared_ranks.run(2, train_three_and_save, {"folder": folder})
    return folder


def assert_three_more_steps_make_six(saved, setup, kinds):
    batches, (expected, optimizer) = new_batches(6), start(setup)
    plain_loop(expected, [optimizer], batches)
    model, optimizer = start(setup, kinds)
    load_state(saved / setup, model, optimizer)
    plain_loop(model, [optimizer], mine(batches[3:]) if kinds else batches[3:])
    assert_close(model, expected)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("world", [3])
def test_three_ranks_continue_what_two_saved(world, saved, setup):
    assert_three_more_steps_make_six(saved, setup, OTHER)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_plain_model_continues_what_two_ranks_saved(saved, setup):
    assert_three_more_steps_make_six(saved, setup, None)


def test_each_rank_wrote_its_own_shards_as_safetensors(saved, tmp_path):
    key = "bags.embedding_bags.user.weight"
    parts = [load_file(saved / "Adam" / f"tensors-{rank}.safetensors") for rank in range(2)]
    assert [len(part[f"optimizer.0/{key}/exp_avg"]) for part in parts] == [25, 25]
    merge_weights(saved / "Adam", tmp_path / "whole.safetensors")
    merged = load_file(tmp_path / "whole.safetensors")
    assert torch.equal(merged[key], torch.cat([part[f"model/{key}"] for part in parts]))
    new_model().load_state_dict(merged)


def test_damaged_or_unsuitable_state_is_refused_and_changes_nothing(tmp_path):
    save_state(tmp_path, new_model())
    with pytest.raises(SerrateError, match="already holds saved state"):
        save_state(tmp_path, new_model())
    with pytest.raises(SerrateError, match="does not fit this model"):
        load_state(tmp_path, new_model().bags)
    with pytest.raises(SerrateError, match="holds no saved state"):
        load_state(tmp_path / "elsewhere", new_model())
    file, model = tmp_path / "tensors-0.safetensors", new_model()
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    model.bags.embedding_bags["user"].weight.detach().zero_()
    with pytest.raises(SerrateError, match="is damaged"):
        load_state(tmp_path, model)
    assert not model.bags.embedding_bags["user"].weight.any()


@pytest.mark.parametrize("dynamic", [None, DynamicIds()])
@on_two
def test_torch_distributed_checkpoint_reshards_the_state_dict(world, dynamic, tmp_path):
    model = sharded(new_model(dynamic=dynamic), MIXED)
    plain_loop(model, [optim.SGD(model.parameters(), 0.1)], mine(new_batches(1)))
    shapes = [
        {k: v.shape for k, v in m.state_dict().items()} for m in (model, new_model(dynamic=dynamic))
    ]
    assert shapes[0] == shapes[1]
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    for other in (sharded(new_model(dynamic=dynamic), OTHER), new_model(dynamic=dynamic)):
        checkpoint.load(state := other.state_dict(), checkpoint_id=tmp_path)
        other.load_state_dict(state)
        assert_identical(other, model)


@on_two
def test_torchs_own_state_dict_helpers_take_a_sharded_model(world, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    model, other = sharded(new_model(), MIXED), sharded(new_model(device="meta"), OTHER)
    checkpoint.async_save(get_model_state_dict(model), checkpoint_id=tmp_path).result()
    checkpoint.load(state := get_model_state_dict(other), checkpoint_id=tmp_path)
    set_model_state_dict(other, state)
    assert_identical(other, model)


@on_two
def test_a_sharded_model_loads_whole_tables_and_refuses_arithmetic_on_a_part(world):
    model = sharded(new_model(device="meta"), MIXED)
    model.load_state_dict(whole(new_model()))
    assert_identical(model, new_model())
    value = model.state_dict()["bags.embedding_bags.user.weight"]
    assert value.region.start == (25 * dist.get_rank(), 0)
    with pytest.raises(SerrateError, match="full_tensor"):
        value.sum()


@pytest.mark.parametrize("setup", SETUPS)
@on_two
def test_torch_distributed_checkpoint_reshards_optimizer_state(world, setup, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state_of(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    batches, (expected, optimizer) = mine(new_batches(6)), start(setup, MIXED)
    plain_loop(expected, [optimizer], batches[:3])
    checkpoint.save(state_of(expected, optimizer), checkpoint_id=tmp_path)
    plain_loop(expected, [optimizer], batches[3:])
    model, optimizer = start(setup, OTHER)
    checkpoint.load(state := state_of(model, optimizer), checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    plain_loop(model, [optimizer], batches[3:])
    assert_close(model, expected)


@pytest.mark.parametrize("setup", SETUPS)
@on_two
def test_each_rank_can_save_its_own_state_dicts(world, setup, tmp_path):
    batches, (expected, optimizer) = mine(new_batches(4)), start(setup, MIXED)
    plain_loop(expected, [optimizer], batches[:2])
    path = tmp_path / f"rank-{dist.get_rank()}.pt"
    torch.save([expected.state_dict(), optimizer.state_dict()], path)
    plain_loop(expected, [optimizer], batches[2:])
    model, optimizer = start(setup, MIXED)
    for target, state in zip((model, optimizer), torch.load(path), strict=True):
        target.load_state_dict(state)
    plain_loop(model, [optimizer], batches[2:])
    assert_identical(model, expected)


def test_a_shard_saved_under_the_released_class_names_loads_safely(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for kind in Region, TensorShard:
            patch.setattr(kind, "__module__", "serrate.distributed.regions")
        torch.save(TensorShard(torch.ones(2), Region((2,), (2,)), (4,)), tmp_path / "shard.pt")
    shard = torch.load(tmp_path / "shard.pt", weights_only=True)
    assert (shard.shape, shard.region.start, shard.local.tolist()) == ((4,), (2,), [1, 1])
