"""Whatever is done to a deferred gradient, the result is that of torch's own tables."""

import copy
import ctypes
import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from serrate import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, SerrateError
from serrate.embedding.gradient import RowGradient
from serrate.optim import SGD, Adam, RowWiseAdagrad
from serrate.testing import PlainBags, Workload, assert_same_weights

LOAD = Workload(2, 50, 4, 8, 2, poisson=True)
REQUESTS = LOAD.requests(3)


def loss_of(model, request=REQUESTS[0]):
    return (model(request).values() - 1).square().sum()


def first(model):
    return next(model.parameters())


def clip_norm(model, optimizer, order=2):
    loss_of(model).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.5, order)


def clip_largest(model, optimizer):
    return clip_norm(model, optimizer, torch.inf)


def clip_values(model, optimizer):
    loss_of(model).backward()
    nn.utils.clip_grad_value_(model.parameters(), 1.5)


def zero_between(model, optimizer):
    for set_to_none, request in zip((True, False, None), REQUESTS, strict=True):
        loss_of(model, request).backward()
        if set_to_none is not None:
            model.zero_grad(set_to_none)


def accumulate_long(model, optimizer):
    for step in range(70):
        (loss_of(model, REQUESTS[step % 3]) / 70).backward()


def scale_the_loss(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    return torch.tensor(scaler.get_scale())


def penalize_the_weight(model, optimizer):
    (first(model).square().sum() + loss_of(model)).backward()
    loss_of(model, REQUESTS[1]).backward()


def edit_through_views(model, optimizer):
    loss_of(model).backward()
    first(model).grad.data.mul_(3)
    first(model).grad[:25] = 1
    first(model).grad.view(-1).add_(0.5)


def replace_the_gradient(model, optimizer):
    loss_of(model).backward()
    first(model).grad = first(model).grad * 2
    loss_of(model).backward()


def reach_for_the_memory(model, optimizer):
    loss_of(model).backward()
    model.share_memory()
    one, other = (parameter.grad for parameter in model.parameters())
    one.data = one.data * 2
    other.numpy()[:25] *= 3
    return torch.from_dlpack(other).clone()


def edit_cell_by_cell(model, optimizer):
    loss_of(model).backward()
    one, other = (parameter.grad for parameter in model.parameters())
    assert one.apply_(lambda value: value + 1) is one
    one.data.map_(other, max)
    other.map2_(one, torch.ones(50, 4), lambda *values: sum(values))
    torch.empty(0).set_(one.untyped_storage())[:7] = 5
    return torch.tensor(ctypes.c_float.from_address(other.data_ptr()).value)


def hook_the_gradient(model, optimizer):
    first(model).register_hook(lambda gradient: gradient * 2)
    loss_of(model).backward()


def ask_autograd(model, optimizer):
    return torch.autograd.grad(loss_of(model), first(model))[0]


def leave_one_table_out(model, optimizer):
    loss_of(model).backward(inputs=[first(model)])


def move_midway(model, optimizer):
    loss_of(model).backward()
    model.to("cpu").float()


def lend_the_data(model, optimizer):
    loss_of(model).backward()
    (one, other), outside = model.parameters(), torch.empty(0)
    dense = nn.Parameter(torch.zeros(50, 4))
    dense.grad = torch.zeros(50, 4)
    dense.grad.data, outside.data = one.grad.data, other.grad
    outside.mul_(2)
    loss_of(model).backward()
    return dense.grad.clone(), outside.tolist()


def keep_a_view_across_steps(model, optimizer):
    loss_of(model).backward()
    flat = first(model).grad.view(-1)
    optimizer.zero_grad(set_to_none=False)
    loss_of(model, REQUESTS[1]).backward()
    return flat.clone()


def read(model, optimizer):
    loss_of(model).backward()
    gradient = first(model).grad
    return [gradient.to_dense(), gradient.to_sparse().to_dense(), gradient.sum(1), gradient.norm()]


@pytest.mark.parametrize(
    "action",
    [
        clip_norm, clip_largest, clip_values, zero_between, accumulate_long, scale_the_loss,
        penalize_the_weight, edit_through_views, replace_the_gradient, hook_the_gradient,
        ask_autograd, leave_one_table_out, move_midway, read, reach_for_the_memory,
        edit_cell_by_cell, lend_the_data, keep_a_view_across_steps,
    ],
)  # fmt: skip
def test_acts_as_an_ordinary_gradient(action):
    tables, plain = EmbeddingBagCollection(LOAD.configs()), PlainBags(LOAD.configs(), sparse=False)
    plain.load_state_dict(tables.state_dict())
    results = []
    for model, kind in ((tables, SGD), (plain, torch.optim.SGD)):
        optimizer = kind(model.parameters(), lr=0.1)
        results.append(action(model, optimizer))
        optimizer.step()
    torch.testing.assert_close(*results)
    assert_same_weights(tables, plain)


@pytest.mark.parametrize(
    "reach", [lambda gradient: torch.Tensor.apply_(gradient, abs), torch.utils.dlpack.to_dlpack]
)
def test_code_that_goes_round_its_methods_gets_an_error_and_no_null_pointer(reach):
    tables = EmbeddingBagCollection(LOAD.configs())
    optimizer = SGD(tables.parameters())
    loss_of(tables).backward()
    with pytest.raises(RuntimeError, match="data pointer"):
        reach(first(tables).grad)
    optimizer.step()


def test_clipping_builds_nothing_of_the_tables_size():
    tables = EmbeddingBagCollection(LOAD.configs())
    clip_norm(tables, SGD(tables.parameters()))
    rows, values = first(tables).grad.rows_and_values()
    assert first(tables).grad.contents.dense is None
    assert rows.tolist() == REQUESTS[0]["f0"].values().unique().tolist()
    assert values.shape == (len(rows), 4)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("apart", [False, True])
def test_sparse_gradients_and_rows_add_to_a_lookups_at_the_cost_of_their_rows(order, apart):
    class Rows(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return torch.zeros(())

        @staticmethod
        def backward(ctx, _):
            return RowGradient.from_rows(weight, torch.tensor([9, -1, 9]), torch.ones(3, 4))

    tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 4, "t")])
    optimizer, weight = SGD(tables.parameters()), first(tables)
    features = KeyedJaggedTensor(["t"], torch.tensor([1, 9]), lengths=torch.tensor([2]))
    uses = [
        lambda: nn.functional.embedding(torch.tensor([3, 1]), weight, sparse=True).sum(),
        lambda: tables(features).values().sum(),
        lambda: Rows.apply(weight),
        lambda: tables(features).values().sum(),
    ]
    losses = [use() for use in uses[::order]]
    for loss in losses if apart else [sum(losses)]:
        loss.backward()
    rows, values = weight.grad.rows_and_values()
    assert (rows.tolist(), values[:, 0].tolist()) == ([1, 3, 9], [3, 1, 4])
    optimizer.step()
    assert weight.grad.contents.dense is None


def test_second_derivatives_and_meta_gradients():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(1, 1, "t", init_fn=nn.init.ones_)])
    optimizer, ((name, weight),) = SGD(tables.parameters(), lr=1), tables.named_parameters()
    features = KeyedJaggedTensor(["t"], torch.tensor([0]), lengths=torch.tensor([1]))

    def square(weight):
        return torch.func.functional_call(tables, {name: weight}, features).values().square().sum()

    assert torch.autograd.functional.hessian(square, weight).item() == 2
    (inner,) = torch.autograd.grad(square(weight), weight, create_graph=True)
    square(weight - 0.1 * inner).backward()
    optimizer.step()
    assert weight.item() == pytest.approx(1 - 1.28)


@pytest.mark.parametrize("edit", [torch.Tensor.t_, lambda g: g.resize_(2, 2), torch.Tensor.set_])
def test_its_shape_and_memory_cannot_be_changed(edit):
    tables = EmbeddingBagCollection(LOAD.configs())
    clip_norm(tables, SGD(tables.parameters()))
    with pytest.raises(SerrateError, match="to_dense"):
        edit(first(tables).grad)


def test_ownership_ends_with_the_optimizer_and_is_not_copied():
    def deferred(model):
        model.zero_grad()
        loss_of(model).backward()
        return type(first(model).grad) is not torch.Tensor

    tables = EmbeddingBagCollection(LOAD.configs())
    optimizers = [SGD(tables.parameters()), SGD(tables.parameters())]
    assert deferred(tables)
    assert not deferred(copy.deepcopy(tables))
    optimizers.pop()
    assert deferred(tables)
    optimizers.pop()
    gc.collect()
    assert not deferred(tables)


def test_an_overwritten_output_gradient_is_refused():
    tables = EmbeddingBagCollection(LOAD.configs())
    optimizer, gradient = SGD(tables.parameters()), torch.ones(8, 8)
    tables(REQUESTS[0]).values().backward(gradient)
    gradient.zero_()
    with pytest.raises(SerrateError, match="overwritten before step"):
        optimizer.step()


def _step_under_ddp(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    tables, plain = EmbeddingBagCollection(LOAD.configs()), PlainBags(LOAD.configs(), sparse=False)
    wrapped = nn.parallel.DistributedDataParallel(tables)
    plain.load_state_dict(tables.state_dict())
    ours, theirs = SGD(tables.parameters(), lr=0.1), SGD(plain.parameters(), lr=0.1)
    for by_hand in (True, False, False):
        if not by_hand:
            loss_of(wrapped, REQUESTS[rank]).backward()
        else:
            with wrapped.no_sync():
                (loss_of(wrapped, REQUESTS[rank]) / 2).backward()
            for parameter in tables.parameters():
                dist.all_reduce(parameter.grad)
        ((loss_of(plain, REQUESTS[0]) + loss_of(plain, REQUESTS[1])) / 2).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(tables, plain)
    _step_under_fully_shard(rank)
    dist.destroy_process_group()


def _step_under_fully_shard(rank):
    from torch.distributed.fsdp import fully_shard

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.top = EmbeddingBagCollection(LOAD.configs()), nn.Linear(8, 3)

        def forward(self, features):
            return self.top(self.tables(features).values()).sin().sum()

    torch.manual_seed(0)
    sharded = Model()
    whole, mesh = copy.deepcopy(sharded), dist.init_device_mesh("cpu", (2,))
    fully_shard(sharded, mesh=mesh)
    ours, theirs = Adam(sharded.parameters(), 0.1), torch.optim.Adam(whole.parameters(), 0.1)
    for requests in (REQUESTS[:2], REQUESTS[1:]):
        sharded(requests[rank]).backward()
        (sum(map(whole, requests)) / 2).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    for one, other in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(one.full_tensor(), other.detach(), rtol=0, atol=1e-4)
    with pytest.raises(SerrateError, match=r"serrate\.shard"):
        RowWiseAdagrad(sharded.parameters())


def test_all_reduce_distributed_data_parallel_and_fully_shard_average_it(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in (0, 1)]
    assert [rank.wait(600) for rank in ranks] == [0, 0]


if __name__ == "__main__":
    _step_under_ddp(int(sys.argv[1]), sys.argv[2])


def test_compiling_a_model_leaves_its_pending_gradient_deferred():
    tables, (features,) = EmbeddingBagCollection(LOAD.configs()), LOAD.requests(1)
    optimizer = SGD(tables.parameters())
    for model in (tables, torch.compile(tables, backend="aot_eager", fullgraph=True)):
        model(features).values().sum().backward()
    assert first(tables).grad.contents.dense is None
    optimizer.step()


@pytest.mark.parametrize("frozen", [False, True])
def test_id_weights_get_their_gradient_after_the_id_buffer_is_reused(frozen):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t")], is_weighted=True)
    ids, weights = torch.tensor([1, 2]), torch.ones(2, requires_grad=True)
    features = KeyedJaggedTensor(["t"], ids, weights, torch.tensor([2]))
    pooled = tables.requires_grad_(not frozen)(features).values()
    ids += 3
    pooled.sum().backward()
    torch.testing.assert_close(weights.grad, first(tables)[1:3].sum(1))


@pytest.mark.parametrize("through", ["lookup", "table", "dense"])
def test_a_gradient_of_zeros_with_no_memory_changes_nothing(through):
    tables, dense = EmbeddingBagCollection(LOAD.configs()), nn.Parameter(torch.randn(40))
    parameters = [*tables.parameters(), dense]
    optimizer, before = SGD(parameters, lr=1), [p.detach().clone() for p in parameters]
    values = {"lookup": tables(REQUESTS[0]).values(), "table": first(tables), "dense": dense}
    values[through].sgn().sum().backward()
    optimizer.step()
    assert all(map(torch.equal, parameters, before))
