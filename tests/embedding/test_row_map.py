import pytest
import torch
from torch import nn, tensor
from torch.nn.utils.parametrize import register_parametrization

from serrate import DynamicIds, EmbeddingBagCollection, EmbeddingBagConfig, RowCache
from serrate.optim import SGD
from serrate.testing import ramp_


def build(**options):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(9, 4, "t", **options)])
    return tables, tables.embedding_bags["t"]


@pytest.mark.parametrize("dynamic", [None, DynamicIds()])
@pytest.mark.parametrize("cache", [None, RowCache(3)])
def test_a_tables_maps_lead_from_an_id_to_the_values_that_its_lookup_gave(dynamic, cache):
    tables, table = build(dynamic=dynamic, cache=cache)
    ramp_(tables)
    tables({"t": tensor([1, 2])})
    pooled = tables({"t": (found := tensor([8, 5, 2]))}).values()
    for row_map in table.maps:
        found = row_map.find(found)
    assert pooled[:, 0].tolist() == ([2, 3, 1] if dynamic else [8, 5, 2])
    assert table.readable()[found].equal(pooled)


@pytest.mark.parametrize("assign", [False, True])
def test_a_map_that_was_built_and_searched_in_inference_mode_follows_each_load(assign):
    with torch.inference_mode():
        served, table = build(dynamic=DynamicIds())
        for ids in ([70, 80], [80, 90]):
            trained, _ = build(dynamic=DynamicIds())
            trained({"t": tensor(ids)})
            saved = {name: value.clone() for name, value in trained.state_dict().items()}
            served.load_state_dict(saved, assign=assign)
            assert table.id_map.find(tensor(ids)).tolist() == [0, 1]


def test_a_weight_that_is_parametrized_after_its_optimizer_was_made_trains_under_compile():
    tables, table = build(weight_init_min=1, weight_init_max=1)
    optimizer = SGD(tables.parameters(), lr=1)
    register_parametrization(table, "weight", nn.ReLU())
    torch.compile(tables, backend="aot_eager")({"t": tensor([3])}).values().sum().backward()
    optimizer.step()
    assert table.weight[:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 1]
