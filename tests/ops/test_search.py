import math

import pytest
import torch

from serrate import JaggedTensor, SerrateError, ops


def make(queries, items, width):
    """Small whole numbers, so that scores are exact and many tie."""
    torch.manual_seed(0)
    vectors = [torch.randint(-2, 3, (count, width)).float() for count in (queries, items)]
    seen = [torch.randint(-2, items + 2, (row % 4 * 9,)) for row in range(queries)]
    return *vectors, JaggedTensor.from_dense(seen), torch.rand(items) < 0.7


def by_sorting(queries, items, seen, allowed, k):
    lists = []
    for scores, banned in zip((queries @ items.T).tolist(), seen.to_dense(), strict=True):
        kept = set(allowed.nonzero().flatten().tolist()) - set(banned.tolist())
        best = sorted(kept, key=lambda item: (-scores[item], item))[:k]
        lists.append([(scores[item], item) for item in best] + [(-math.inf, -1)] * (k - len(best)))
    return lists


def pairs(found):
    return [list(zip(*row, strict=True)) for row in zip(*(x.tolist() for x in found), strict=True)]


@pytest.mark.parametrize(
    ("sizes", "k"),
    [((0, 5, 4), 2), ((3, 0, 4), 2), ((5, 9, 3), 12), ((2, 20000, 37), 100), ((70, 700, 64), 10)],
)
def test_lists_are_those_of_a_sort_by_score_and_then_id(backend, sizes, k, monkeypatch):
    monkeypatch.setattr("serrate.kernels.reference.top_k._SCORES", 5000)
    queries, items, seen, allowed = case = make(*sizes)
    assert pairs(ops.top_k(queries, items, k, exclude=seen, allowed=allowed)) == by_sorting(
        *case, k
    )


def test_parts_merge_in_any_order(backend):
    queries, items, seen, allowed = case = make(6, 90, 4)
    parts = [
        ops.top_k(queries, items[a:b], 5, exclude=seen, allowed=allowed[a:b], first_id=a)
        for a, b in [(40, 90), (0, 2), (2, 40)]
    ]
    assert pairs(ops.merge_top_k(parts, 5)) == by_sorting(*case, 5)


def test_it_compiles_and_exports():
    class Search(torch.nn.Module):
        def forward(self, queries, items, seen, allowed):
            return tuple(ops.top_k(queries, items, 5, exclude=seen, allowed=allowed))

    case = make(6, 90, 4)
    compiled = torch.compile(Search(), fullgraph=True, backend="aot_eager")
    for search in (compiled, torch.export.export(Search(), case).module()):
        assert pairs(search(*case)) == by_sorting(*case, 5)


@pytest.mark.parametrize("count", [1, 40])
def test_a_nan_score_is_refused_unless_its_item_is_left_out(backend, count):
    queries, items, _, _ = make(count, 300, 4)
    items[200, 0] = math.nan
    assert 200 not in ops.top_k(queries, items, 3, allowed=torch.arange(300) != 200).ids
    with pytest.raises(SerrateError, match="NaN"):
        ops.top_k(queries, items, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "1 item or more"),
        ({"allowed": torch.arange(9)}, "Give a mask"),
        ({"exclude": JaggedTensor.from_dense([torch.tensor([1])])}, "one for each query"),
    ],
)
def test_mistakes_are_refused(change, message):
    with pytest.raises(SerrateError, match=message):
        ops.top_k(*make(5, 9, 3)[:2], **{"k": 2} | change)
