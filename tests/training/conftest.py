import pytest
import torch
from torch import nn

import serrate
from serrate.metrics import Scored


class Line(nn.Module):
    """One weight, whose gradient is the batch's mean."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        return (self.w * batch).mean(), batch


class Clicks(nn.Module):
    """A table, batch norm and dropout: every kind of state. A batch is (ids, labels)."""

    def __init__(self, **options):
        super().__init__()
        config = serrate.EmbeddingBagConfig(
            name="item", num_embeddings=30, embedding_dim=4, **options
        )
        self.tables = serrate.EmbeddingBagCollection([config])
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))

    def forward(self, batch):
        ids, labels = batch
        features = serrate.KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids))
        logits = self.head(self.tables(features).values()).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        return loss, Scored(logits.detach(), labels)


@pytest.fixture
def line():
    model = Line()
    return model, serrate.optim.SGD(model.parameters(), lr=1.0)


@pytest.fixture
def clicks():
    def build(seed=0, **options):
        torch.manual_seed(seed)
        return Clicks(**options)

    return build


@pytest.fixture
def click_batches():
    def draw(count, seed=0):
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(30, (count, 8), generator=generator)
        labels = (torch.rand(ids.shape, generator=generator) < ids / 30).float()
        return list(zip(ids, labels, strict=True))

    return draw


@pytest.fixture
def hook():
    """Make a hook from functions: `hook(on_step=lambda task: ...)`."""

    def make(**events):
        methods = {name: staticmethod(function) for name, function in events.items()}
        return type("Made", (serrate.Hook,), methods)()

    return make


@pytest.fixture
def scripted(hook):
    """A hook that gives the evaluations these values of `auc`, one an epoch."""

    def make(*values):
        return hook(on_phase_end=lambda task: task.metrics.update(auc=values[task.epoch]))

    return make
