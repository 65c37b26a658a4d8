"""What needs no peer: the table of names, the refusals, and rules that FBGEMM's CPU build lacks."""

import copy
import importlib
from importlib.util import find_spec

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import serrate
from serrate import SerrateError, compat
from serrate.compat.names import MODULES, offered

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FEATURES = serrate.KeyedJaggedTensor.from_rows([{"a": [1]}, {"a": [2]}])


def tables(width=4, device="cpu"):
    config = compat.EmbeddingBagConfig(600, width, "a", init_fn=nn.init.ones_)
    return compat.EmbeddingBagCollection([config], device=device)


def fused(**settings):
    sharder = compat.EmbeddingBagCollectionSharder(settings)
    return compat.DistributedModelParallel(tables(device="meta"), sharders=[sharder])


def row_after_a_step(model):
    (2 * model(FEATURES).values()).sum().backward()
    return model.state_dict()["embedding_bags.a.weight"][1, 0].item()


def test_each_name_is_offered_at_the_top_and_where_torchrec_has_it():
    for path in filter(None, MODULES):
        ours = importlib.import_module(f"serrate.compat.{path}")
        assert all(getattr(ours, name) is getattr(compat, name) for name in offered(path))
        if find_spec("torchrec"):
            theirs = importlib.import_module(f"torchrec.{path}")
            assert not [name for name in offered(path) if not hasattr(theirs, name)]
    assert compat.optim.apply_optimizer_in_backward is compat.apply_optimizer_in_backward
    assert compat.distributed.planner.Topology is compat.Topology


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("from serrate.compat.modules.mc_modules import MCHManagedCollisionModule", "DynamicIds"),
        ("from serrate.compat.distributed.train_pipeline import TrainPipelineSemiSync", "stale"),
        ("from serrate.compat import RecMetricModule", "serrate.metrics"),
        ("import serrate.compat.fx", "torch.compile"),
        ("from serrate.compat.quant import EmbeddingBagCollection", "quantize_embeddings"),
    ],
)
def test_what_has_no_equivalent_names_what_to_use(line, advice):
    with pytest.raises(ImportError, match=advice):
        exec(line)
    assert not hasattr(compat, "RecMetricModule")


@pytest.mark.parametrize(
    ("kind", "mode", "expected"),
    [
        ("ADAM", 0, 1 - 0.1 * (1 + 0.5)),
        ("EXACT_ROWWISE_ADAGRAD", compat.WeightDecayMode.DECOUPLE, 1 - 0.1 * (1 + 0.5)),
        ("EXACT_ROWWISE_ADAGRAD", compat.WeightDecayMode.L2, 1 - 0.1 * 2.5 / (2.5 + 1e-8)),
    ],
)
def test_weight_decay_follows_fbgemm_s_modes(kind, mode, expected):
    settings = {"learning_rate": 0.1, "weight_decay": 0.5, "weight_decay_mode": mode}
    model = fused(optimizer=compat.EmbOptimType[kind], **settings)
    assert row_after_a_step(model) == pytest.approx(expected)


def test_a_setting_is_never_dropped_in_silence():
    with pytest.warns(UserWarning, match="ignores momentum"):
        fused(momentum=0.9)
    with pytest.raises(SerrateError, match="clip_norm"):
        fused(gradient_clipping=True)
    with pytest.warns(UserWarning, match="small tables"):
        compat.EmbeddingShardingPlanner(batch_size=1000).plan(tables())
    compat.apply_optimizer_in_backward(torch.optim.RMSprop, (marked := tables()).parameters(), {})
    with pytest.raises(SerrateError, match="cannot be fused with RMSprop"):
        compat.DistributedModelParallel(marked)
    for limits in ({"sharding_types": ["grid_shard"]}, {"compute_kernels": ["key_value"]}):
        constraints = {"a": compat.ParameterConstraints(**limits)}
        with pytest.raises(SerrateError, match="RowCache"):
            compat.EmbeddingShardingPlanner(constraints=constraints).plan(tables())


def test_a_copy_trains_its_own_tables_and_a_parent_loads_its_state():
    model = fused(learning_rate=0.25)
    twin = copy.deepcopy(model)
    assert twin.embedding_bag_configs()[0].name == "a"
    assert [row_after_a_step(each) for each in (twin, twin, model)] == [0.5, 0, 0.5]
    nn.Sequential(model).load_state_dict(nn.Sequential(twin).state_dict())
    assert row_after_a_step(model) == -0.5


def test_a_pipeline_keeps_the_batches_that_it_read_ahead_while_it_evaluates():
    class Echo(nn.Linear):
        def forward(self, batch):
            return self.weight.sum(), int(batch)

    model, training = Echo(1, 1), (torch.tensor(number) for number in range(4))
    pipeline = compat.TrainPipelineSparseDist(model, serrate.optim.SGD(model.parameters()), "cpu")
    seen = [pipeline.progress(training)]
    model.eval()
    seen.append(pipeline.progress(iter([torch.tensor(9)])))
    model.train()
    assert seen + [pipeline.progress(training) for _ in range(3)] == [0, 9, 1, 2, 3]
    with pytest.raises(StopIteration):
        pipeline.progress(training)


def test_column_shards_statistics_load_as_the_whole_row_s(tmp_path):
    halves, key = torch.rand(2, 600), "embedding_bags.a.weight"
    state = {"state": {f"sparse.{key}": {"a.momentum1": halves.flatten()}}}
    saved = {"app": {f"sparse.{key}": torch.randn(600, 4)}, "optim": state}
    dcp.save(saved, checkpoint_id=tmp_path)
    model = tables()
    optimizer = serrate.optim.RowWiseAdagrad(model.parameters())
    compat.load_checkpoint(tmp_path, model, optimizer)
    torch.testing.assert_close(model.state_dict()[key], saved["app"][f"sparse.{key}"])
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["sum"], halves.mean(0))
    for other, rule, message in [
        (tables(8), serrate.optim.SGD, "does not suit"),
        (tables(8), serrate.optim.RowWiseAdagrad, "was saved with shape"),
        (tables(), serrate.optim.Adagrad, "was saved with shape"),
        (tables(), serrate.optim.Adam, "does not suit Adam"),
        (nn.Linear(1, 1), serrate.optim.SGD, "only one of"),
    ]:
        with pytest.raises(SerrateError, match=message):
            compat.load_checkpoint(tmp_path, other, rule(other.parameters()))
