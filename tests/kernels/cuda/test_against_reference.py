"""Each Triton kernel beside the reference, which runs on the CPU."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from serrate.errors import SerrateError
from serrate.kernels import reference
from serrate.kernels.reference.rows import encode_rows
from serrate.kernels.request import Layout, Piece, Request, Slot, Target
from serrate.kernels.rules import RULES, Settings

# The interpreter's NumPy also computes the elements that a mask leaves out.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in divide")
SETTINGS = Settings(0.1, 1e-3, 0.9, 0.99, 0.19, 0.0199, 0.01, 0.999, 0.5)
STORAGE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def to(device, tree):
    """A copy in which a tensor that occurs twice is still one tensor."""
    copies = {}
    return tree_map_only(
        torch.Tensor, lambda t: copies.setdefault(id(t), t.to(device, copy=True)), tree
    )


def close(actual, expected, tolerance=1e-5):
    assert_close(to("cpu", actual), expected, rtol=tolerance, atol=tolerance)


def make_tables(widths, storages, rows=11):
    floats = [torch.randn(rows, width) for width in widths]
    return [
        table.to(STORAGE[kind]) if kind in STORAGE else encode_rows(table, kind)
        for table, kind in zip(floats, storages, strict=True)
    ]


def make_request(widths, storages=None, batch=5, longest=6, weighted=False, ids=(0, 11)):
    """Feature 0 is read by no table, feature 1 by two, and table 0 reads two features.

    Odd tables take the mean. With `longest` None, there are no offsets.
    """
    reads = [(0, 1), (0, 2), *((table, 2 * table - 1) for table in range(1, len(widths)))]
    total, slots, column = sum(widths[table] for table, _ in reads), [], 0
    for table, feature in reads:
        slots.append(Slot(table, feature * batch, batch, table % 2 == 1, column, total))
        column += widths[table]
    bits = tuple(0 if kind in STORAGE else kind for kind in storages or ["fp32"] * len(widths))
    names = tuple(f"t{t}" for t in range(len(widths))), tuple(f"f{f}" for _, f in reads)
    layout = Layout(tuple(slots), (batch, total), tuple(widths), bits, *names)
    count, offsets = (2 * len(widths) + 1) * batch, None
    if longest is not None:
        offsets = torch.cat([torch.zeros(1).long(), torch.randint(longest + 1, [count]).cumsum(0)])
        count = int(offsets[-1])
    weights = torch.randn(count) if weighted else None
    return Request(layout, torch.randint(*ids, [count]), offsets, weights)


def make_targets(tables, requests, rule="sgd"):
    gradients = [torch.randn(request.layout.shape) for request in requests]
    targets = []
    for number, table in enumerate(tables):
        shape = {None: None, "element": table.shape, "row": table.shape[:1]}[RULES[rule].second]
        pieces = [Piece(*backward, number) for backward in zip(requests, gradients, strict=True)]
        first = torch.randn(table.shape) if RULES[rule].first else None
        targets.append(Target(table, pieces, first, shape and torch.rand(shape)))
    return targets


def stored(targets):
    return [[t for t in (x.weight, x.first, x.second) if t is not None] for x in targets]


def unpadded(sums):
    assert not any(values[rows < 0].any() for rows, values in sums)
    return [(rows[rows >= 0], values[rows >= 0]) for rows, values in sums]


@pytest.mark.parametrize("widths", [(8, 4, 132), (1, 3, 10)], ids=["aligned", "odd"])
@pytest.mark.parametrize("storages", [("fp32", "fp16", "bf16"), (8, 4, 2)], ids=["float", "codes"])
def test_every_storage_is_read_as_the_reference_reads_it(cuda, device, widths, storages):
    tables, request = make_tables(widths, storages), make_request(widths, storages, weighted=True)
    gradient = torch.randn(request.layout.shape)
    ours = to(device, (tables, request, gradient))
    close(cuda.lookup(*ours[:2], None), reference.lookup(tables, request, None))
    expected = reference.id_weight_gradient(tables, request, gradient)
    close(cuda.id_weight_gradient(*ours), expected, 1e-4)
    cuda.raise_faults()


@settings(max_examples=8, phases=[Phase.generate])  # Shrinking takes the interpreter minutes.
@given(
    st.lists(st.sampled_from([1, 4, 7, 16]), min_size=1, max_size=3),
    st.sampled_from([1, 0, 3, 70]),
    st.sampled_from([3, None, 0, 9]),
    st.booleans(),
)
def test_any_request_is_pooled_and_summed_with_bad_ids_passed_over(
    cuda, device, widths, batch, longest, weighted
):
    torch.manual_seed(batch)
    tables = make_tables(widths, ["fp32"] * len(widths))
    request = make_request(widths, None, batch, longest, weighted, ids=(-1, 12))
    counts = torch.tensor(0), torch.tensor(0, device=device)
    expected = reference.lookup(tables, request, counts[0])
    close(cuda.lookup(*to(device, (tables, request)), counts[1]), expected)
    assert int(counts[1]) == int(counts[0])
    targets = make_targets(tables, [request])
    close(unpadded(cuda.sum_rows(to(device, targets))), reference.sum_rows(targets), 1e-4)
    close(cuda.touched_rows(to(device, targets)), reference.touched_rows(targets))


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_steps_as_the_reference_does_after_two_backwards(cuda, device, rule):
    widths = (12, 16)
    tables = make_tables(widths, ["fp32"] * 2, rows=40)
    tables[0][:4] = 0  # where the ratios of norms need their guard
    requests = [make_request(widths, weighted=True, longest=2), make_request(widths, longest=None)]
    targets = make_targets(tables, requests, rule)
    ours = to(device, targets)
    numbers = SETTINGS._replace(max_norm=3.0 if "row_wise" in rule else 0.0)
    cuda.update(ours, rule, numbers)
    reference.update(targets, rule, numbers)
    close(stored(ours), stored(targets))


def test_widths_of_1_3_10_and_1028_step_together_even_with_no_eps(cuda, device):
    widths = (1, 3, 10, 1028)
    tables = make_tables(widths, ["fp32"] * 4, rows=3)
    targets = make_targets(tables, [make_request(widths, batch=2, longest=2, ids=(0, 3))], "lamb")
    ours = to(device, targets)
    cuda.update(ours, "lamb", SETTINGS._replace(eps=0.0))
    reference.update(targets, "lamb", SETTINGS._replace(eps=0.0))
    close(stored(ours), stored(targets))


def test_tensors_that_start_at_odd_addresses_are_read_and_written(cuda, device):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()]).to(device)[1:].view(tensor.shape)

    (target,) = make_targets(make_tables([8], ["fp32"]), [make_request([8])], "adagrad")
    (piece,) = target.pieces
    request = to(device, piece.request)
    expected = reference.lookup([target.weight], piece.request, None)
    close(cuda.lookup([shifted(target.weight)], request, None), expected)
    variants = [to(device, target) for _ in range(3)]
    variants[0] = variants[0]._replace(weight=shifted(target.weight))
    variants[1] = variants[1]._replace(second=shifted(target.second))
    variants[2] = variants[2]._replace(pieces=[Piece(request, shifted(piece.gradient), 0)])
    reference.update([target], "adagrad", SETTINGS)
    for ours in variants:
        cuda.update([ours], "adagrad", SETTINGS)
        close(stored([ours]), stored([target]))


def test_runs_on_either_side_of_each_level_of_the_tree_are_summed_exactly(cuda, device):
    lengths = torch.tensor([31, 33, 1, 32, 64, 65, 0, 1025, 33, 33, 1024, 2, 1057, 97])
    rows = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))]
    values = torch.randint(-99, 99, (len(rows), 4)).float()  # whole numbers add without rounding
    targets = [Target(torch.zeros(len(lengths), 4), [Piece.from_rows(rows, values)])]
    close(unpadded(cuda.sum_rows(to(device, targets))), reference.sum_rows(targets), 0)


def test_a_rows_sum_does_not_depend_on_its_number_or_on_other_rows(cuda, device):
    values = torch.randn(100, 4)

    def sum_among(row, others):
        rows = torch.cat([torch.full([100], row), others])
        piece = Piece.from_rows(rows, torch.cat([values, torch.randn(len(others), 4)]))
        ((found, sums),) = cuda.sum_rows(to(device, [Target(torch.zeros(9, 4), [piece])]))
        return sums[found == row]

    assert torch.equal(sum_among(0, torch.tensor([3])), sum_among(8, torch.randint(8, [45])))


def test_keys_of_more_than_31_bits_keep_rows_and_tables_apart(cuda, device):
    rows, values = torch.tensor([2**33, 5, 2**32 + 5, 5]), torch.randn(4, 4)
    piece = to(device, Piece.from_rows(rows, values))
    target = Target(torch.zeros((), device=device).expand(2**33 + 1, 4), [piece])
    expected = rows[[1, 2, 0]], torch.stack([values[1] + values[3], values[2], values[0]])
    close(unpadded(cuda.sum_rows([target, target])), [expected, expected])


def test_a_row_past_element_2_to_the_31_is_read_and_updated(cuda, device):
    table = torch.empty(
        2**24 + 2, 128, dtype=torch.float16, device=device
    )  # Few pages are touched.
    table[[1, -1]] = torch.tensor([[1.0], [5.0]], dtype=torch.float16, device=device)
    piece = to(device, Piece.from_rows(torch.tensor([len(table) - 1]), torch.ones(1, 128)))
    cuda.update([Target(table, [piece])], "sgd", Settings(lr=2.0))
    assert cuda.lookup([table], piece.request, None).unique().tolist() == [3.0]
    assert table[1].unique().tolist() == [1.0]


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_16_bit_rows_round_without_bias_by_seed_and_row_id(cuda, device, dtype, gap):
    def stepped(seed, row_ids=None):
        table = torch.tensor([1.5, -1.5], dtype=dtype).repeat(32, 64)
        piece = Piece.from_rows(torch.arange(32), torch.full((32, 128), -gap / 4))
        target = to(device, Target(table, [piece], seed=seed, row_ids=row_ids))
        cuda.update([target], "sgd", Settings(lr=1.0))
        return (target.weight.cpu().float() - table.float()) / gap

    moved = stepped(2**62 + 1)
    assert moved.unique().tolist() == [0, 1]
    close([moved[:, 0::2].mean(), moved[:, 1::2].mean()], [torch.tensor(0.25)] * 2, 0.03)
    assert len(moved.unique(dim=0)) == 32
    assert torch.equal(stepped(2**62 + 1, torch.arange(32).flip(0)), moved.flip(0))
    assert not torch.equal(stepped(2**61 + 1), moved)


def test_nothing_is_stepped_where_nothing_is_owed(cuda, device):
    table = torch.ones(3, 4, device=device)
    empty = to(device, Piece.from_rows(torch.tensor([-1, 3]), torch.ones(2, 4)))
    for targets in (
        [],
        [Target(table, [])],
        [Target(table, [empty])],
        [Target(table[:0], [empty])],
    ):
        cuda.update(targets, "sgd", SETTINGS)
        assert [len(rows) for rows in cuda.touched_rows(targets)] == [0] * len(targets)
        assert [len(rows) for rows, _ in unpadded(cuda.sum_rows(targets))] == [0] * len(targets)
    assert table.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("offsets", "found"),
    [
        ([1, 2, 3, 5], "offset 0 is 1"),
        ([0, 3, 2, 5], "offset 2 is 2"),
        ([0, 2, 3, 4], "offset 3 is 4"),
        ([0, -(2**40), 2**40, 5], "offset 1 is -1099511627776"),
    ],
)
def test_broken_offsets_are_reported_and_lead_no_kernel_astray(cuda, device, offsets, found):
    request = make_request([4], batch=1)._replace(
        ids=torch.arange(5), offsets=torch.tensor(offsets)
    )
    targets = to(device, make_targets(make_tables([4], ["fp32"]), [request]))
    table, before = targets[0].weight, targets[0].weight.clone()
    cuda.lookup([table], targets[0].pieces[0].request, None)
    with pytest.raises(SerrateError, match=f"offsets must start at 0.* {found}\\."):
        cuda.raise_faults()
    cuda.update(targets, "sgd", SETTINGS)
    assert table.isfinite().all()
    assert torch.equal(table[5:], before[5:])


def test_no_row_changes_while_a_fault_is_still_unseen_by_the_host(cuda, device):
    (target,) = to(device, make_targets(make_tables([4], ["fp32"]), [make_request([4])]))
    before, (record, _) = target.weight.clone(), cuda.faults.faults_on(device)
    record[0] = 1
    cuda.update([target], "sgd", SETTINGS)
    record[0] = 0
    assert torch.equal(target.weight, before)
