"""The public modules on Triton's kernels, beside plain torch on the CPU."""

from dataclasses import replace

import pytest
import torch

# Imported before the interpreter takes the CPU back end's place, as the maps stay on the host.
import serrate.embedding.remapping  # noqa: F401
from serrate import (
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedJaggedTensor,
    RowCache,
    SerrateError,
    TrainPipeline,
    optim,
    quantize,
)
from serrate.kernels import raise_faults
from serrate.models import DLRM, WithLoss
from serrate.sparse import Batch
from serrate.testing import (
    PlainBags,
    PlainOptimizer,
    PlainSequences,
    Workload,
    assert_same_output,
    assert_same_weights,
    ramp_,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in divide")
SMALL = Workload(2, (3, 50), 8, 6, 2, alpha=1.2, poisson=True, weighted=True)


def twins(ours, plain, device):
    plain.load_state_dict(ours.state_dict())
    return ours.to(device), plain.double()


def train_both(device, workload, steps, tolerance):
    configs = workload.configs()
    ours, plain = twins(EmbeddingBagCollection(configs, True), PlainBags(configs, True), device)
    optimizers = [
        optim.RowWiseAdagrad(ours.parameters(), lr=0.1, eps=1e-8),
        PlainOptimizer(plain.parameters(), "RowWiseAdagrad", lr=0.1, eps=1e-8),
    ]
    for features in workload.requests(steps, dtype=torch.int32):
        outputs = ours(features.to(device)), plain(features)
        assert_same_output(*outputs, atol=tolerance, rtol=tolerance)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            (output.values() - 1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours, plain, atol=tolerance, rtol=tolerance)


def test_training_follows_the_plain_rule(device):
    train_both(device, SMALL, steps=2, tolerance=1e-5)


def test_unpooled_rows_and_their_ordinary_gradients_equal_torchs(device):
    configs = SMALL.sequence_configs()
    ours, plain = twins(EmbeddingCollection(configs), PlainSequences(configs, False), device)
    (features,) = SMALL.requests(1)
    outputs = ours(features.to(device)), plain(features)
    assert_same_output(*outputs)
    for output in outputs:
        sum(rows.values().square().sum() for rows in output.values()).backward()
    assert_same_weights(*({k: p.grad for k, p in m.named_parameters()} for m in (ours, plain)))


@pytest.mark.parametrize("bits", [16, 8, 4, 2])
def test_weighted_ids_on_a_quantized_ramp_give_210(device, bits):
    tables = ramp_(EmbeddingBagCollection(Workload(1, 10, 8, 1).configs(), True)).to(device)
    ids, weights = torch.tensor([1, 2]), torch.tensor([10.0, 100.0])
    features = KeyedJaggedTensor(["f0"], ids, weights, torch.tensor([2])).to(device)
    assert quantize(tables, bits)(features).values().tolist() == [[210.0] * 8]


@pytest.mark.parametrize("bad", [10, -1, 2**63 - 1])
def test_an_id_out_of_range_is_named_once_and_changes_no_row(device, bad):
    tables = ramp_(EmbeddingBagCollection(Workload(2, 10, 4, 1).configs())).to(device)
    optimizer = optim.SGD(tables.parameters(), lr=1.0)

    def step(last_id):
        ids, lengths = torch.tensor([1, 2, last_id]), torch.tensor([1, 2])
        optimizer.zero_grad()
        features = KeyedJaggedTensor(["f0", "f1"], ids, lengths=lengths).to(device)
        tables(features).values().sum().backward()
        optimizer.step()
        raise_faults()

    with pytest.raises(SerrateError, match=f"'f1' holds id {bad}, but table 't1' has rows 0 to 9"):
        step(bad)
    assert all(weight[:, 0].tolist() == [*range(10)] for weight in tables.parameters())
    step(3)
    assert tables.embedding_bags["t1"].weight[:5, 0].tolist() == [0, 1, 1, 2, 4]


@pytest.mark.parametrize("dynamic", [None, DynamicIds()], ids=["fixed", "dynamic"])
def test_a_cached_table_trains_to_the_bit_as_one_on_the_device(device, dynamic):
    workload = Workload(1, 12, 8, 4, 2)
    requests = replace(workload, rows=40 if dynamic else 12).requests(4)

    def trained(cache):
        torch.manual_seed(0)
        configs = workload.configs(dynamic=dynamic, cache=cache)
        tables = EmbeddingBagCollection(configs).to(device)
        optimizer = optim.Adagrad(tables.parameters(), lr=0.1)
        for features in requests:
            tables(features.to(device)).values().sin().sum().backward()
            torch.nn.utils.clip_grad_value_(tables.parameters(), 0.9)
            optimizer.step()
            optimizer.zero_grad()
        return tables

    cached = trained(RowCache(8))
    assert cached.tables()[0].readable().device == device
    assert_same_weights(cached, trained(None), rtol=0, atol=0)


def clicks(workload, count):
    generator = torch.Generator().manual_seed(0)
    dense, labels = torch.rand(2, count, workload.batch, 1, generator=generator)
    return list(map(Batch, dense, workload.requests(count), labels[..., 0].round()))


def model_and_optimizer(workload, device, **options):
    torch.manual_seed(0)
    tables = EmbeddingBagCollection(workload.configs(**options), workload.weighted)
    model = WithLoss(DLRM(tables, 1, [workload.width], [8, 1])).to(device)
    return model, optim.RowWiseAdagrad(model.parameters(), lr=0.05)


def test_a_training_step_with_clipping_never_waits_for_the_device(device, no_waiting):
    tables = EmbeddingBagCollection(SMALL.configs(), True, device)
    optimizer = optim.Adam(tables.parameters())
    first, second = (features.to(device) for features in SMALL.requests(2))
    second.weights().requires_grad_()
    tables(first)  # The first call on a device sets up its record of faults.
    before = tables.embedding_bags["t0"].weight.clone()
    with no_waiting():
        tables(second).values().sum().backward()
        torch.nn.utils.clip_grad_norm_(tables.parameters(), 0.1)
        optimizer.step()
    assert not torch.equal(tables.embedding_bags["t0"].weight, before)


def test_a_pipelined_model_never_waits_for_the_device_between_its_first_and_last_steps(
    device, no_waiting
):
    steps = TrainPipeline(*model_and_optimizer(SMALL, device)).run(clicks(SMALL, 5))
    next(steps), next(steps)
    with no_waiting():
        losses = [next(steps)[0] for _ in range(2)]
    assert len(list(steps)) == 1
    assert torch.stack(losses).isfinite().all()
