"""The Numba kernels beside the plain-torch ones, on layouts that no collection would make."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serrate import EmbeddingBagCollection
from serrate.kernels import cpu, reference
from serrate.kernels.cpu import grouping, launcher, pooling
from serrate.kernels.reference.rows import encode_rows
from serrate.kernels.request import Layout, Piece, Request, Slot, Target
from serrate.kernels.rules import RULES, Settings
from serrate.testing import PlainBags, Workload, assert_same_output

SETTINGS = Settings(0.1, 1e-3, 0.8, 0.9, 0.36, 0.19, 0.01, 0.99, 0.5, 2.0)


@st.composite
def lookups(draw, widths=(4, 16), bits=0):
    """Tables, and a request with uneven slots, shared ids, and ids outside their table."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    sizes = st.tuples(st.sampled_from([0, 1, 3, 70, 5000]), st.sampled_from(widths))
    tables = [
        torch.randn(s, generator=generator) for s in draw(st.lists(sizes, min_size=1, max_size=3))
    ]
    bags = draw(st.lists(st.sampled_from([0, 1, 7, 200]), min_size=1, max_size=3))
    reads = st.tuples(st.integers(0, len(tables) - 1), st.integers(0, len(bags) - 1), st.booleans())
    slots, start = [], 0
    for table, key, mean in draw(st.lists(reads, min_size=1, max_size=4)):
        width = tables[table].shape[1]
        slots.append(Slot(table, sum(bags[:key]), bags[key], mean, start, width))
        start += bags[key] * width
    longest = draw(st.sampled_from([None, 1, 3, 40]))
    offsets, count = None, sum(bags)
    if longest:
        lengths = torch.randint(longest + 1, (sum(bags),), generator=generator)
        offsets, count = torch.cat([torch.zeros(1).long(), lengths.cumsum(0)]), int(lengths.sum())
    ids = torch.randint(-1, draw(st.sampled_from([4, 80, 5000])), (count,), generator=generator)
    weights = torch.randn(count, generator=generator) if draw(st.booleans()) else None
    layout = Layout(
        tuple(slots),
        (start,),
        tuple(table.shape[1] for table in tables),
        (bits,) * len(tables),
        ("table",) * len(tables),
        ("feature",) * len(slots),
    )
    if bits:
        tables = [encode_rows(table, bits) for table in tables]
    return tables, Request(layout, ids, offsets, weights), torch.randn(start, generator=generator)


@pytest.fixture(autouse=True, scope="module")
def threads_for_any_size():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "SMALL", 1)
        yield


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def check_reads(tables, request, gradient):
    counts = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    close(cpu.lookup(tables, request, counts[0]), reference.lookup(tables, request, counts[1]))
    assert counts[0] == counts[1]


def targets_of(tables, request, gradient, rule="sgd"):
    targets = []
    for index, table in enumerate(tables):
        first = torch.full_like(table, 0.1) if RULES[rule].first else None
        shapes = {"element": table.shape, "row": table.shape[:1]}
        second = torch.ones(shapes[RULES[rule].second]) if RULES[rule].second else None
        pieces = [Piece(request, gradient, index), Piece(request, gradient * 0.5, index)]
        targets.append(Target(table.clone(), pieces, first, second))
    return targets


def stored(targets):
    return [t for target in targets for t in (target.weight, *target[2:4]) if t is not None]


@settings(max_examples=80)
@given(lookups())
def test_lookups_and_their_gradients_match(case):
    check_reads(*case)
    close(cpu.id_weight_gradient(*case), reference.id_weight_gradient(*case))
    targets = targets_of(*case)
    close(cpu.sum_rows(targets), reference.sum_rows(targets))
    close(cpu.touched_rows(targets), reference.touched_rows(targets))


@pytest.mark.parametrize("bits", [8, 4, 2])
@given(data=st.data())
def test_quantized_lookups_match(bits, data):
    check_reads(*data.draw(lookups(widths=(4, 75), bits=bits)))


@pytest.mark.parametrize(("width", "bits"), [(20, 4), (52, 4), (56, 2)])
def test_quantized_rows_with_as_many_vectors_of_codes_as_of_columns_match(width, bits):
    slot = Slot(0, 0, 3, False, 0, width)
    layout = Layout((slot,), (3, width), (width,), (bits,), ("table",), ("feature",))
    request = Request(layout, torch.arange(6), torch.tensor([0, 1, 3, 6]), None)
    check_reads([encode_rows(torch.randn(6, width), bits)], request, None)


@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=12)
@given(case=lookups(widths=(4,)))
def test_updates_match(rule, case):
    ours, theirs = targets_of(*case, rule), targets_of(*case, rule)
    cpu.update(ours, rule, SETTINGS)
    reference.update(theirs, rule, SETTINGS)
    close(stored(ours), stored(theirs))


@settings(max_examples=40)
@given(lookups())
def test_results_do_not_depend_on_the_thread_count(case):
    results, before = [], torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            targets = targets_of(*case, "row_wise_adagrad")
            cpu.update(targets, "row_wise_adagrad", SETTINGS)
            output = cpu.lookup(*case[:2], torch.zeros((), dtype=torch.int64))
            results.append([output, *stored(targets)])
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "width"), [(9, 4), (3000, 4), (10**6, 4), (30_000, 400)])
def test_a_table_that_threads_share_gets_the_sums_that_one_thread_makes(rows, width, monkeypatch):
    """The widest has more sums than a thread's scratch holds."""
    lengths = torch.randint(12, (6000,))
    offsets = torch.cat([torch.zeros(1).long(), lengths.cumsum(0)])
    ids = torch.randint(-1, rows + 1, (int(offsets[-1]),))
    slots = Slot(0, 0, 2500, True, 0, width), Slot(0, 2500, 3500, False, 2500 * width, width)
    layout = Layout(slots, (6000, width), (width,), (0,), ("table",), ("a", "b"))
    case = Request(layout, ids, offsets, torch.randn(len(ids))), torch.randn(6000, width)
    ((touched, sums),) = cpu.sum_rows(targets := targets_of([torch.zeros(rows, width)], *case))
    close([(touched, sums)], reference.sum_rows(targets))
    for threads in (1, 2, 64) if width == 4 else ():
        monkeypatch.setattr(grouping, "thread_count", lambda size, threads=threads: threads)
        (target,) = targets_of([torch.zeros(rows, width)], *case)
        cpu.update([target], "sgd", Settings(lr=-1.0))
        assert torch.equal(target.weight[touched], sums)
        assert target.weight.any(1).sum() == sums.any(1).sum()


@pytest.mark.parametrize("widths", [(4, 16, 4), (16, 16, 16)])
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_a_lookup_is_the_same_in_bands_in_runs_of_slots_and_streamed(widths, threads, monkeypatch):
    monkeypatch.setattr(pooling, "thread_count", lambda size: threads)
    monkeypatch.setattr(pooling, "STREAMED", 0)
    load = Workload(3, 70, widths, 333, (1, 9, 0), poisson=True)
    tables, plain = EmbeddingBagCollection(load.configs()), PlainBags(load.configs())
    plain.load_state_dict(tables.state_dict())
    (features,) = load.requests(1)
    assert_same_output(tables(features), plain(features))


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [1.00021, -0.3001, 3.3e-6, 1e-8, 0.0, 0.5, float("inf")])
def test_rounding_picks_a_neighbour_with_no_bias(backend, dtype, value):
    table = torch.zeros(20_000, 4, dtype=dtype)
    piece = Piece.from_rows(torch.arange(len(table)), torch.full(table.shape, -value))
    backend.update([Target(table, [piece], seed=3)], "sgd", Settings(lr=1.0))
    low, high = table.min(), table.max()
    assert low.double() <= value <= high.double()
    assert high in (low, low.nextafter(high))
    gap = float(high.double() - low.double()) if high > low else 0
    assert float(table.double().mean()) == pytest.approx(value, rel=0, abs=gap / 100)
