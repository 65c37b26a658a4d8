import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import tensor

import serrate
from serrate import (
    DataType,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    SerrateError,
    quantize,
)
from serrate.embedding import RowCache
from serrate.testing import Workload, assert_same_weights

A, B, C, D = 2**40, -7, 2**63 - 1, 0
pytestmark = pytest.mark.filterwarnings("ignore:a batch needs more rows")


def build(capacity=2, device=None, dynamic=None, **options):
    config = EmbeddingBagConfig(capacity, 4, "t", dynamic=dynamic or DynamicIds(), **options)
    tables = EmbeddingBagCollection([config], device=device)
    return tables, tables.embedding_bags["t"]


def read(tables, *ids):
    return tables({"t": tensor(ids)}).values()


def train(tables, optimizer, *batches):
    for ids in batches:
        optimizer.zero_grad()
        read(tables, *ids).sum().backward()
        optimizer.step()


def held(table):
    return set(table.id_map.ids_and_rows()[0].tolist())


def test_ids_that_collide_when_narrowed_get_five_rows_and_evaluation_adds_none():
    ids = [5, 5 + 2**32, 2**63 - 1, 2**24, 2**24 + 1]
    tables, table = build(8)
    assert read(tables, *ids).equal(table.weight[:5])
    before = copy.deepcopy(tables.state_dict())
    assert read(tables.eval(), 6, 5).tolist() == [[0] * 4, table.weight[0].tolist()]
    assert_same_weights(tables, before, rtol=0, atol=0)
    assert held(table) == set(ids)


@pytest.mark.parametrize("optimizer", [serrate.optim.Adagrad, torch.optim.Adagrad])
@pytest.mark.parametrize(
    "options",
    [{}, {"cache": RowCache(1)}, {"data_type": DataType.BF16}],
    ids=["plain", "cached", "bf16"],
)
def test_the_least_recent_id_leaves_and_its_row_starts_afresh(optimizer, options):
    tables, table = build(weight_init_min=3, weight_init_max=3, **options)
    optimizer = optimizer(tables.parameters(), lr=1)
    train(tables, optimizer, [A], [B], [A], [C])
    assert held(table) == {A, C}
    expected = tensor([[2 - 0.5**0.5], [0], [2]]).expand(3, 4)
    torch.testing.assert_close(read(tables.eval(), A, B, C), expected, atol=0.01, rtol=0)
    assert optimizer.state[table.weight]["sum"][:, 0].tolist() == [2, 1]


@pytest.mark.parametrize(("eviction", "kept"), [("lru", {B, C}), ("lfu", {A, C})])
@pytest.mark.parametrize("batches", [[[A], [A], [B], [C]], [[A, A, B, C]]])
def test_each_rule_picks_its_victim_across_batches_and_within_one(eviction, kept, batches):
    tables, table = build(dynamic=DynamicIds(eviction))
    for ids in batches:
        read(tables, *ids)
    assert held(table) == kept


def test_an_id_reads_as_zeros_and_trains_nothing_until_it_is_admitted():
    tables, table = build(dynamic=DynamicIds(admit_after=3))
    before = table.weight.detach().clone()
    train(tables, serrate.optim.SGD(tables.parameters(), lr=1), [A, B], [A])
    assert table.weight.equal(before)
    assert read(tables, B, A).tolist() == [[0] * 4, before[0].tolist()]


@pytest.mark.parametrize("owned", [True, False])
@pytest.mark.parametrize("backward_between", [True, False])
def test_an_evicted_id_takes_its_unspent_gradient_with_it(owned, backward_between):
    tables, _ = build(weight_init_min=0, weight_init_max=0)
    optimizer = (serrate.optim.SGD if owned else torch.optim.SGD)(tables.parameters(), lr=1)
    loss = 10 * read(tables, A, B).sum()
    if backward_between:
        loss.backward()
        loss = 0
    (loss + read(tables, C).sum()).backward()
    optimizer.step()
    assert read(tables.eval(), A, B, C)[:, 0].tolist() == [0, -10, -1]


def test_fresh_rows_are_uniform_in_the_bounds_and_draw_nothing_from_the_generator():
    tables, table = build(5000, weight_init_min=1, weight_init_max=3)
    read(tables, *range(5000))
    before, generator = table.weight.detach().clone(), torch.get_rng_state()
    fresh = read(tables, *range(5000, 10000)).detach()
    assert generator.equal(torch.get_rng_state())
    assert (fresh != before).float().mean() > 0.999
    assert (fresh.histc(10, 1, 3) / 2000 - 1).abs().max() < 0.1
    assert (fresh.T.corrcoef() - torch.eye(4)).abs().max() < 0.05


def test_a_reused_row_is_filled_by_the_init_function_and_listeners_hear_of_it():
    tables, table = build(init_fn=lambda rows: rows.fill_(7))
    train(tables, serrate.optim.SGD(tables.parameters(), lr=1), [A, B])
    heard = []
    for listeners in (table.listeners, table.reset_listeners):
        listeners.append(
            lambda rows: heard.append((rows.tolist(), table.read_rows(rows)[0, 0].item()))
        )
    assert read(tables, B, C)[:, 0].tolist() == [6, 7]
    assert heard == [([0], 6), ([0], 7)]


@pytest.mark.parametrize("weighted", [False, True])
def test_with_room_for_all_it_trains_as_a_fixed_table_does(weighted):
    workload = Workload(3, 40, 8, 64, bag=3, poisson=True, alpha=1.2, weighted=weighted)
    options = {"weight_init_min": 1, "weight_init_max": 1, "pooling": "mean"}
    pair = [
        EmbeddingBagCollection(workload.configs(dynamic=dynamic, **options), weighted)
        for dynamic in (None, DynamicIds())
    ]
    optimizers = [serrate.optim.RowWiseAdagrad(tables.parameters(), lr=0.1) for tables in pair]
    for request in workload.requests(4):
        raw = request.with_values(request.values() * 0x2545F4914F6CDD1D)
        outputs = [tables(ids).values() for tables, ids in zip(pair, (request, raw), strict=True)]
        assert outputs[0].equal(outputs[1])
        for output, optimizer in zip(outputs, optimizers, strict=True):
            output.square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()


def mixed(kind, config, **options):
    return kind(
        [
            config(4, 4, "fixed", feature_names=["x"]),
            config(4, 4, "raw", feature_names=["x", "y"], dynamic=DynamicIds()),
        ],
        **options,
    )


def test_a_fixed_and_a_dynamic_table_read_one_weighted_feature():
    tables = mixed(EmbeddingBagCollection, EmbeddingBagConfig, is_weighted=True)
    fixed, raw = (table.weight for table in tables.tables())
    weights = tensor([5.0, 2.0, 3.0], requires_grad=True)
    pooled = tables(KeyedJaggedTensor(["y", "x"], tensor([A, 3, 1]), weights, tensor([1, 2])))
    expected = [2 * fixed[3] + 3 * fixed[1], 2 * raw[0] + 3 * raw[1], 5 * raw[2]]
    torch.testing.assert_close(pooled.values()[0], torch.cat(expected))
    pooled.values().sum().backward()
    sums = torch.stack([raw[2], fixed[3] + raw[0], fixed[1] + raw[1]]).sum(1)
    torch.testing.assert_close(weights.grad, sums)


def test_unpooled_rows_come_with_their_raw_ids():
    tables = mixed(EmbeddingCollection, EmbeddingConfig, need_indices=True)
    rows = tables({"x": tensor([3]), "y": tensor([[A, 3]])})["y"]
    assert rows.values().equal(tables.embeddings["raw"].weight[[1, 0]])
    assert rows.weights().tolist() == [A, 3]


@pytest.mark.parametrize(
    ("values", "layout", "message"),
    [
        ([4, A], {"lengths": tensor([1, 1])}, "feature 'x' holds id 4, but table 'fixed'"),
        ([1, A], {"lengths": tensor([1, 2])}, "there are 2 values"),
        ([1, A], {"offsets": tensor([0, 9, 2])}, "never decrease"),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_a_refused_batch_leaves_the_map_as_it_was(values, layout, message, shared):
    fixed = EmbeddingBagConfig(4, 4, "fixed", feature_names=["x"])
    raw = EmbeddingBagConfig(
        4, 4, "raw", feature_names=["y", "x"][: 1 + shared], dynamic=DynamicIds()
    )
    tables = EmbeddingBagCollection([raw, fixed])
    with pytest.raises(SerrateError, match=message):
        tables(KeyedJaggedTensor(["x", "y"], tensor(values), **layout))
    assert tables.embedding_bags["raw"].id_map.clock == 0


def test_only_a_fixed_tables_ids_count_as_skipped():
    tables = mixed(EmbeddingBagCollection, EmbeddingBagConfig, out_of_range="skip").eval()
    assert not tables({"x": tensor([9]), "y": tensor([A])}).values().any()
    assert tables.skipped_ids == 1


def test_a_frozen_table_admits_nothing():
    tables, table = build()
    read(tables.requires_grad_(False), A)
    assert held(table) == set()


def loaded(tables, device=None, assign=False):
    torch.manual_seed(1)
    other, _ = build(6, device, DynamicIds("lfu", admit_after=2, candidates=9))
    if device is None:
        read(other, 1, 1, 2)
    other.load_state_dict(copy.deepcopy(tables.state_dict()), assign=assign)
    return other


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        loaded,
        lambda tables: loaded(tables, "meta", assign=True),
        lambda tables: pickle.loads(pickle.dumps(tables)),
    ],
    ids=["deepcopy", "load", "assign", "pickle"],
)
def test_a_copy_goes_on_exactly_as_the_original(duplicate):
    torch.manual_seed(0)
    batches = torch.randint(16, (20, 5)).tolist()
    tables, _ = build(6, dynamic=DynamicIds("lfu", admit_after=2, candidates=9))
    train(tables, serrate.optim.SGD(tables.parameters(), lr=1), *batches[:10])
    twin = duplicate(tables)
    for each in (tables, twin):
        train(each, serrate.optim.SGD(each.parameters(), lr=1), *batches[10:])
    assert_same_weights(twin, tables, rtol=0, atol=0)


def test_a_quantized_copy_knows_the_same_ids_and_learns_no_more():
    tables, _ = build(3)
    expected = torch.cat([read(tables, B, A), torch.zeros(1, 4)]).detach()
    small = quantize(tables, 8).train()
    read(tables, C)
    torch.testing.assert_close(read(small, B, A, C), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("count", [0, 1, 2, 5, 64])
def test_a_frozen_map_finds_what_the_kernel_finds(count):
    ids = torch.cat([tensor([C, -(2**63), D]), torch.randint(-(2**62), 2**62, (80,))])
    tables, table = build(70)
    tables({"t": ids[:count]})
    expected = [*range(count), *[-1] * (len(ids) - count)]
    assert table.id_map.frozen()(ids).tolist() == table.id_map.find(ids).tolist() == expected


def test_it_trains_under_compile_as_it_does_without():
    tables, _ = build()
    twin = copy.deepcopy(tables)
    for each in (tables, torch.compile(twin, backend="aot_eager")):
        train(each, serrate.optim.SGD(each.parameters(), lr=1), [A], [B], [A], [C])
    assert_same_weights(twin, tables, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DynamicIds("fifo"), "'lru' or 'lfu'"),
        (lambda: DynamicIds(admit_after=0), "admit_after is 0"),
        (lambda: RowCache(0.5), "rows is 0.5"),
        (lambda: EmbeddingBagConfig(4, 4, "t", dynamic=True), "Give a DynamicIds"),
        (lambda: EmbeddingBagConfig(2**32, 4, "t", dynamic=DynamicIds()), "at most 4,294,967,295"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SerrateError, match=message):
        make()


def test_threads_that_admit_at_once_leave_a_sound_map():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(5000, 4, "a", dynamic=DynamicIds())])
    batches = torch.randint(10**5, (100, 8000), generator=torch.Generator().manual_seed(0))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ids: tables({"a": ids}).keys(), batches))
    id_map = tables.embedding_bags["a"].id_map
    ids, rows = id_map.ids_and_rows()
    assert (len(ids.unique()), id_map.clock) == (5000, batches.numel())
    assert torch.equal(id_map.find(ids), rows)


@pytest.mark.parametrize("optimizer", [serrate.optim.Adagrad, serrate.optim.Adam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_state_that_a_subclass_adds_starts_afresh_with_its_row(optimizer, dtype):
    tables, table = build(4)
    optimizer = optimizer(tables.parameters())
    train(tables, optimizer, [1, 2, 3, 4])
    state = optimizer.state[table.weight]
    state.update(visits=torch.ones(4, dtype=dtype), total=tensor(5.0))
    read(tables, A)
    assert state["visits"].tolist() == [0, 1, 1, 1] and state["total"] == 5


def test_a_resized_weight_is_refused_if_its_ids_are_mapped_and_sets_the_range_if_not():
    configs = [EmbeddingBagConfig(9, 4, "t", dynamic=DynamicIds()), EmbeddingBagConfig(9, 4, "u")]
    tables = EmbeddingBagCollection(configs)
    mapped, fixed = tables.parameters()
    fixed.data = torch.zeros(3, 4)
    with pytest.raises(SerrateError, match="table 'u' has rows 0 to 2"):
        tables({"t": tensor([A]), "u": tensor([5])})
    mapped.data = torch.zeros(3, 4)
    with pytest.raises(SerrateError, match="maps its ids to 9 rows, but its weight has 3"):
        tables({"t": tensor([A]), "u": tensor([0])})


def test_a_second_backward_pass_does_not_train_a_row_that_has_changed_hands():
    tables, _ = build()
    loss = read(tables, A, B).sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    read(tables, C, D)
    with pytest.raises(SerrateError, match="passed to new ids"):
        loss.backward()
