import copy
import errno
import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import tensor

import serrate
from serrate import (
    DataType,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.embedding import RowCache
from serrate.embedding.cache import storage
from serrate.testing import Workload, assert_same_weights, ramp_

pytestmark = pytest.mark.filterwarnings("ignore:a batch needs more rows")
SMALL = Workload(2, 1000, 8, 4, bag=2, alpha=1.1, weighted=True)


class Run:
    """A collection and its optimizer, the same whatever the cache."""

    def __init__(self, cache=None, optimizer=serrate.optim.Adam, **options):
        torch.manual_seed(0)
        self.tables = EmbeddingBagCollection(SMALL.configs(cache=cache, **options), True)
        self.optimizer = optimizer(self.tables.parameters(), lr=0.1)
        self.table = self.tables.embedding_bags["t0"]

    def backward(self, request):
        output = self.tables(request).values()
        output.sin().sum().backward()
        return output.detach()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, requests):
        for request in requests:
            self.backward(request)
            self.step()
        return self

    def state(self):
        moments = {
            f"{index}.{name}": torch.as_tensor(value)
            for index, state in self.optimizer.state_dict()["state"].items()
            for name, value in state.items()
        }
        return self.tables.state_dict() | moments


def assert_identical(ours, theirs):
    assert_same_weights(ours.state(), theirs.state(), rtol=0, atol=0)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_thousand_rows_behind_sixteen_train_as_in_memory(in_file, tmp_path):
    requests = SMALL.requests(40)
    cached = Run(RowCache(16, tmp_path if in_file else None)).train(requests)
    assert cached.table.readable().shape == (16, 8)
    assert 0 < cached.table.cache.hit_rate < 0.9
    assert_identical(cached, Run().train(requests))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (12, {"optimizer": serrate.optim.RowWiseAdagrad}),
        (40, {"optimizer": serrate.optim.SGD, "data_type": DataType.BF16}),
        (3, {}),
        (20, {"optimizer": torch.optim.Adagrad}),
        (12, {"dynamic": DynamicIds("lfu")}),
    ],
)
@pytest.mark.parametrize(("in_file", "across_devices"), [(0, 0), (1, 0), (1, 1)])
def test_no_order_of_events_tells_a_cached_table_from_a_plain_one(
    rows, options, in_file, across_devices, monkeypatch, tmp_path
):
    if across_devices:
        monkeypatch.setattr(storage, "_staged", lambda copies: True)
    draw, requests = random.Random(rows), SMALL.requests(60)
    runs = Run(RowCache(rows, tmp_path if in_file else None), **options), Run(**options)
    for request, coming in pairwise(requests):
        event, row = draw.randrange(9), int(request.values()[0])
        assert runs[0].backward(request).equal(runs[1].backward(request))
        for run in runs:
            if event in (0, 1, 2):
                run.tables.prefetch(coming)
            elif event == 3:
                run.table.weight.data[row] += 1
            elif event == 4:
                run.tables.eval()(coming)
                run.tables.train()
            elif event == 5:
                torch.nn.utils.clip_grad_norm_(run.tables.parameters(), 0.5)
        if event == 6:
            assert_identical(*runs)
        if event == 7:
            assert (
                runs[0]
                .table.read_rows(coming.values())
                .equal(runs[1].table.weight[coming.values()])
            )
        if draw.random() < 0.7:
            for run in runs:
                run.step()
    assert_identical(*runs)


@pytest.mark.parametrize("width", [3, 200, 1500])
@pytest.mark.parametrize("waits_for_disk", [False, True])
def test_a_log_that_is_filled_many_times_over_stays_in_bounds_and_loses_no_row(
    width, waits_for_disk, monkeypatch, tmp_path
):
    if waits_for_disk:
        monkeypatch.setattr(storage, "blocks_read", count(step=10**6).__next__)
    config = EmbeddingBagConfig(
        500, width, "t", init_fn=torch.Tensor.zero_, cache=RowCache(64, tmp_path)
    )
    tables, generator = EmbeddingBagCollection([config]), torch.Generator().manual_seed(width)
    optimizer, seen = serrate.optim.SGD(tables.parameters(), lr=1), torch.zeros(500)
    for step in range(300):
        ids = torch.randint(100 if 50 < step < 100 else 500, (60,), generator=generator)
        pooled = tables({"t": ids}).values()
        assert pooled.equal(seen[ids, None].expand(-1, width))
        pooled.backward(-torch.ones_like(pooled))
        optimizer.step()
        optimizer.zero_grad()
        seen += ids.bincount(minlength=500)
        if step in (200, 299):
            assert tables.tables()[0].weight.equal(seen[:, None].expand(-1, width))


def test_rows_that_leave_the_cache_do_not_touch_the_tables_own_file(tmp_path):
    run = Run(RowCache(16, tmp_path))
    file = run.table.weight.backing.tensor
    before = file.clone()
    assert run.train(SMALL.requests(20)) and file.equal(before)
    assert not run.table.weight.equal(before) and not file.equal(before)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_rows_that_pass_to_new_ids_start_afresh_behind_a_cache_too(eviction):
    requests = [r.with_values(r.values() + 1000 * n) for n, r in enumerate(SMALL.requests(250))]
    cached, plain = (
        Run(settings, dynamic=DynamicIds(eviction)).train(requests)
        for settings in (RowCache(16), None)
    )
    assert cached.table.id_map.find(requests[0]["f0"].values()).min() == -1
    assert_identical(cached, plain)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_holds_the_unwritten_rows_and_later_steps_leave_it_alone(assign, tmp_path):
    requests, path = SMALL.requests(12), tmp_path / "weights.safetensors"
    first = Run(RowCache(16, tmp_path)).train(requests[:6])
    save_file(first.tables.state_dict(), path)
    torch.save(first.optimizer.state_dict(), state := io.BytesIO())
    first.train(requests[6:])
    assert_same_weights(load_file(path), Run().train(requests[:6]).tables, rtol=0, atol=0)

    second = Run(RowCache(16, tmp_path)).train(requests[9:])
    second.tables.load_state_dict(load_file(path), assign=assign)
    second.optimizer = (
        serrate.optim.Adam(second.tables.parameters()) if assign else second.optimizer
    )
    second.optimizer.load_state_dict(torch.load(io.BytesIO(state.getvalue()), weights_only=True))
    assert second.table.cache is not None
    assert_identical(second.train(requests[6:]), first)


@pytest.mark.parametrize("assign", [False, True])
def test_it_loads_where_torch_swaps_parameters_in_place(assign, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    requests, saved = SMALL.requests(9), Run().train(SMALL.requests(2)).tables.state_dict()
    runs = Run(RowCache(16, tmp_path)), Run()
    for run in runs:
        run.train(requests[:3]).tables.load_state_dict(copy.deepcopy(saved), assign=assign)
        run.train(requests[3:6]).tables.double().float()
    twins = [copy.deepcopy(run).train(requests[6:]) for run in runs]
    assert_identical(*twins)
    assert_identical(*(run.train(requests[6:]) for run in runs))

    empty = EmbeddingBagCollection(SMALL.configs(cache=RowCache(16)), True, device="meta")
    empty.load_state_dict(saved, assign=True)
    assert empty.tables()[0].readable().shape == twins[0].table.readable().shape == (16, 8)


def test_a_view_taken_early_follows_training_and_can_still_be_edited():
    runs = Run(RowCache(16)), Run()
    views = [run.tables.state_dict()["embedding_bags.t0.weight"][:, :4] for run in runs]
    for run, view in zip(runs, views, strict=True):
        run.train(SMALL.requests(5))
        view.mul_(2)
        run.train(SMALL.requests(5))
    assert views[0].equal(views[1])
    assert_identical(*runs)


def test_copies_of_a_model_and_its_optimizer_go_their_own_way(tmp_path):
    requests = SMALL.requests(8)
    original = Run(RowCache(16, tmp_path)).train(requests[:4])
    twin = copy.deepcopy(original).train(requests[4:])
    assert twin.table.cache not in (None, original.table.cache)
    assert_identical(twin, Run().train(requests))
    assert_identical(original, Run().train(requests[:4]))

    torch.save(original.tables, stored := io.BytesIO())
    restored = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    assert restored.tables()[0].cache is not None
    assert restored(requests[0]).values().equal(original.tables(requests[0]).values())


def test_it_is_built_on_meta_converted_and_quantized(tmp_path):
    config = EmbeddingBagConfig(100, 4, "t", cache=RowCache(2, tmp_path / "new"))
    tables = EmbeddingBagCollection([config], device="meta")
    assert not (tmp_path / "new").exists()
    ramp_(tables.to_empty(device="cpu"))
    for model in (tables, tables.half(), quantize(tables, 8)):
        assert model({"t": tensor([[3, 40]])}).values().tolist() == [[43] * 4]
    assert tables.tables()[0].readable().shape == (2, 4)


def test_id_weights_get_their_gradient_after_their_rows_have_been_evicted():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t", cache=RowCache(2))], True)
    ramp_(tables)
    weights = torch.ones(2, 2, requires_grad=True)
    batches = zip(tensor([[1, 2], [7, 8]]), weights, strict=True)
    pooled = [tables(KeyedJaggedTensor(["t"], *batch, tensor([2]))).values() for batch in batches]
    sum(pooled).sum().backward()
    assert weights.grad.tolist() == [[4, 8], [28, 32]]


def test_fetched_rows_are_not_fetched_again_by_their_lookup():
    run, (request,) = Run(RowCache(16)), SMALL.requests(1)
    run.tables.prefetch(request)
    fetched = run.table.cache.fetched
    run.train([request])
    assert run.table.cache.fetched == fetched == len(request["f0"].values().unique())


def test_a_bad_id_is_passed_over_by_prefetch_and_named_by_the_lookup():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t", cache=RowCache(2))])
    tables.prefetch({"t": tensor([9, -1])})
    with pytest.raises(SerrateError, match="holds id 9, but table 't' has rows 0 to 8"):
        tables({"t": tensor([9])})


def test_a_batch_larger_than_the_cache_warns_and_the_cache_shrinks_again():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t", cache=RowCache(2))])
    ramp_(tables)
    with pytest.warns(UserWarning, match="table 't'.*Raise RowCache.rows"):
        assert tables({"t": tensor([[1, 2, 3]])}).values()[0, 0] == 6
    tables({"t": tensor([1])})
    assert len(tables.tables()[0].readable()) == 2


def test_threads_can_share_a_cached_table_for_inference():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(1000, 4, "t", cache=RowCache(50))])
    ramp_(tables)

    @torch.inference_mode()
    def right(ids):
        return tables({"t": ids}).values()[:, 0].equal(ids.float())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(right, torch.randint(1000, (200, 40))))


def test_a_folder_that_cannot_hold_the_table_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SerrateError, match="needs a file of 32,000 bytes"):
        Run(RowCache(16, tmp_path / "file"))


@pytest.mark.parametrize("files_that_fit", range(6))  # two moments and a log, for each table
def test_a_step_refused_for_want_of_room_can_be_taken_later(files_that_fit, monkeypatch, tmp_path):
    def reserve(descriptor, *_):
        files.append(descriptor)
        if len(files) > files_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    run, requests, files = Run(RowCache(16, tmp_path)), SMALL.requests(9), []
    run.backward(requests[0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", reserve, raising=False)
        with pytest.raises(SerrateError, match="No space left on device") as refusal:
            run.step()
    with pytest.raises(OSError):  # The file is closed, even while its error is held.
        os.fstat(files[-1])
    del refusal
    run.step()
    assert_identical(run.train(requests[1:]), Run().train(requests))


def test_its_optimizer_still_steps_it_after_a_conversion():
    load, models = Workload(1, 100, 4, 4, 2), []
    for setting in (None, RowCache(16)):
        torch.manual_seed(0)
        models.append(tables := EmbeddingBagCollection(load.configs(cache=setting)))
        optimizer = serrate.optim.RowWiseAdagrad(tables.parameters(), lr=0.1)
        for features in load.requests(3):
            tables(features).values().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            tables.double().float()
    assert torch.equal(*(tables.embedding_bags["t0"].weight for tables in models))


def test_it_can_be_built_in_inference_mode():
    with torch.inference_mode():
        tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "a", cache=RowCache(2))])
        pooled = tables({"a": torch.tensor([7])})["a"]
    assert torch.equal(pooled[0], tables.embedding_bags["a"].weight[7])
