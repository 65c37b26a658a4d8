"""Races, which only show at full size: within a kernel, and between the pipeline's streams."""

import pytest
import torch

from serrate import EmbeddingBagCollection, RowCache, TrainPipeline, optim
from serrate.testing import Workload, assert_same_weights
from tests.kernels.cuda.test_through_modules import clicks, model_and_optimizer, train_both


def test_hot_rows_at_full_size_follow_the_plain_rule(device):
    hot = Workload(3, (3, 1000, 20_000), 128, 4096, (20, 10, 2), alpha=1.15, weighted=True)
    train_both(device, hot, steps=2, tolerance=1e-3)


@pytest.mark.parametrize("width", [16, 260, 1028])
@pytest.mark.parametrize("name", ["RowWiseAdagrad", "PartialRowWiseLAMB"])
def test_a_step_gives_the_same_bits_every_time(device, name, width):
    """Only a card has races. Rows wider than 128 are shared between warps."""
    workload = Workload(2, (3, 50_000), width, 4096, 10, alpha=1.15, poisson=True)
    (features,) = (request.to(device) for request in workload.requests(1))

    def stepped():
        torch.manual_seed(0)
        tables = EmbeddingBagCollection(workload.configs(), device=device)
        optimizer = getattr(optim, name)(tables.parameters(), lr=0.1)
        for _ in range(2):
            tables(features).values().sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return tables

    first = stepped()
    for _ in range(10):
        assert_same_weights(stepped(), first, rtol=0, atol=0)


@pytest.mark.parametrize("ahead", ["copy", "ids", "rows", "lookup"])
def test_the_pipelines_streams_change_no_bit(device, ahead):
    workload = Workload(4, 10_000, 16, 2048, 5, alpha=1.15, poisson=True)
    plain, optimizer = model_and_optimizer(workload, device)
    for batch in clicks(workload, 20):
        plain(batch.to(device))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    piped, optimizer = model_and_optimizer(workload, device)
    assert len(list(TrainPipeline(piped, optimizer, ahead=ahead).run(clicks(workload, 20)))) == 20
    assert_same_weights(piped, plain, rtol=0, atol=0)


@pytest.mark.parametrize("place", ["pinned", "on the card"])
def test_a_source_may_refill_a_buffer_that_is_pinned_or_on_the_card(device, place):
    class Extremes(torch.nn.Module):
        def forward(self, batch):
            return None, torch.stack(batch.aminmax())

    def source():
        buffer = torch.zeros(1 << 24, device=device if place == "on the card" else "cpu")
        buffer = buffer.pin_memory() if place == "pinned" and device.type != "cpu" else buffer
        for number in range(8):
            yield buffer.fill_(number)

    outputs = TrainPipeline(Extremes(), device=device).run(source())
    assert [ends.tolist() for _, ends in outputs] == [[number] * 2 for number in range(8)]


@pytest.mark.parametrize("ahead", ["ids", "rows"])
def test_a_row_cache_that_evicts_at_every_step_changes_no_bit(device, ahead):
    workload = Workload(2, 50_000, 32, 1024, 2, poisson=True)

    def trained(cache):
        model, optimizer = model_and_optimizer(workload, device, cache=cache)
        list(TrainPipeline(model, optimizer, ahead=ahead).run(clicks(workload, 20)))
        return model

    assert_same_weights(trained(RowCache(8000)), trained(None), rtol=0, atol=0)
