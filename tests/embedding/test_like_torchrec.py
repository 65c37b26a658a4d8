"""The same program, run on TorchRec's collections and on ours."""

import pytest
import torch

import serrate

torchrec = pytest.importorskip("torchrec")


def features(library):
    return library.KeyedJaggedTensor.from_offsets_sync(
        keys=["seen", "extra", "user", "item"],
        values=torch.tensor([3, 3, 1, 0, 4, 4, 2, 9, 5]),
        offsets=torch.tensor([0, 3, 3, 4, 4, 5, 6, 7, 9]),
        weights=torch.linspace(0.5, 2, 9),
    )


def configs(kind, **options):
    return [
        kind(name="t1", embedding_dim=4, num_embeddings=10, feature_names=["item", "seen"]),
        kind(5, 4, "t2", feature_names=["user", "seen"], weight_init_max=2.0, **options),
    ]


@pytest.mark.parametrize(("weighted", "pooling"), [(False, "MEAN"), (True, "SUM")])
def test_a_pooled_collection_loads_its_state_and_gives_its_results(weighted, pooling):
    def run(library, state=None):
        tables = library.EmbeddingBagCollection(
            tables=configs(library.EmbeddingBagConfig, pooling=library.PoolingType[pooling]),
            is_weighted=weighted,
            device=torch.device("cpu"),
        )
        tables.load_state_dict(state or tables.state_dict())
        pooled = tables(features(library))
        pooled.values().square().sum().backward()
        described = [
            (c.name, c.feature_names, c.num_features(), c.get_weight_init_max(), c.pooling.name)
            for c in tables.embedding_bag_configs()
        ]
        gradients = {name: weight.grad for name, weight in tables.named_parameters()}
        facts = pooled.keys(), pooled.length_per_key(), described, tables.is_weighted()
        return tables.state_dict(), facts, [pooled.values(), gradients]

    state, their_facts, their_tensors = run(torchrec)
    _, facts, tensors = run(serrate, state)
    assert facts == their_facts
    torch.testing.assert_close(tensors, their_tensors)


def test_an_unpooled_collection_loads_its_state_and_gives_its_results():
    def run(library, state=None):
        tables = library.EmbeddingCollection(configs(library.EmbeddingConfig), need_indices=True)
        tables.load_state_dict(state or tables.state_dict())
        outputs = {
            name: [part.tolist() for part in (rows.values(), rows.lengths(), rows.weights())]
            for name, rows in tables(features(library)).items()
        }
        facts = tables.embedding_dim(), tables.embedding_names_by_table(), tables.need_indices()
        return tables.state_dict(), (list(outputs.items()), facts)

    state, theirs = run(torchrec)
    assert run(serrate, state)[1] == theirs
