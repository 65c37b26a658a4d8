import copy

import pytest
import torch
import torch.nn.functional as F

from serrate import (
    Batch,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    SerrateError,
    ops,
    optim,
)
from serrate.export import export_module
from serrate.models import DIN, HSTU, Histories, SASRec, Tower, TwoTower, WithSoftmaxLoss

ITEMS, WIDTH = 12, 16
MODELS = pytest.mark.parametrize("kind", [TwoTower, SASRec, HSTU])


def catalogue():
    rows = [{"item": [i], "tags": [i % 3, i % 2]} for i in range(ITEMS)]
    return Batch(torch.linspace(-1, 1, ITEMS)[:, None], KeyedJaggedTensor.from_rows(rows))


def build(kind, **options):
    torch.manual_seed(0)
    tables = [EmbeddingBagConfig(ITEMS, WIDTH, "item"), EmbeddingBagConfig(3, 4, "tags")]
    return kind(EmbeddingBagCollection(tables), 1, **{"dropout": 0.0} | options)


def walks(lengths, **rest):
    """Item n is always followed by n + 1."""
    seen = torch.cat([(row * 5 + torch.arange(n)) % ITEMS for row, n in enumerate(lengths)])
    times = 1_700_000_000 + torch.arange(len(seen)) ** 3
    history = JaggedTensor(seen, lengths=torch.tensor(lengths))
    following = {"targets": (seen + 1) % ITEMS, "times": times, "target_times": times.roll(-1)}
    return Histories.of(catalogue(), history, **following | rest)


def events_of(model, batch):
    vectors = model.items(batch.dense_features, batch.sparse_features)
    seen = vectors[batch.history.values()]
    return JaggedTensor(seen, lengths=batch.history.lengths()), model.keys(vectors)


@MODELS
def test_it_learns_what_follows_from_sampled_negatives(kind):
    model = build(kind)
    lengths = [1] * ITEMS if kind is TwoTower else [3, 1, 0, 6, 2, 5, 4]
    if kind is TwoTower:  # One vector cannot point at the next item and be this one.
        model = build(kind, layer_sizes=[32])
    optimizer = optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        optimizer.zero_grad()
        WithSoftmaxLoss(model)(walks(lengths, negatives=torch.randperm(ITEMS)[:8]))[0].backward()
        optimizer.step()
    batch = walks([n for n in lengths if n])
    events, keys = events_of(model.eval(), batch)
    best = ops.top_k(model(events, batch.times), keys, 1).ids[:, 0]
    assert best.tolist() == batch.targets[batch.history.offsets()[1:] - 1].tolist()


@pytest.mark.parametrize("negatives", [None, torch.tensor([0, 1, 2, 5, 6, 7, 9])])
def test_no_item_competes_for_a_user_who_has_had_it(negatives):
    model, earlier = (
        build(SASRec),
        JaggedTensor(torch.tensor([9, 7, 0]), lengths=torch.tensor([2, 1])),
    )
    batch, whole = walks([3, 2], negatives=negatives, earlier=earlier), walks([3, 2])
    events, keys = events_of(model, whole)
    scores = model.encoder.states(events, None, None) @ keys.T
    had, losses = [{9, 7, 0}, {9, 7, 0, 1}, {9, 7, 0, 1, 2}, {0, 5}, {0, 5, 6}], []
    for own, target, seen in zip(scores, whole.targets.tolist(), had, strict=True):
        drawn = range(ITEMS) if negatives is None else negatives.tolist()
        losses.append(-own[[target, *set(drawn) - seen - {target}]].log_softmax(0)[0])
    for rows, wanted in (slice(2), losses), (slice(1, 2), losses[3:]):
        found = WithSoftmaxLoss(model)(batch.select_rows(rows))[0]
        torch.testing.assert_close(found, torch.stack(wanted).mean())


def test_hstu_is_the_published_formula():
    model, batch = build(HSTU, heads=2, max_length=7).eval(), walks([5])
    for parameter in model.encoder.parameters():
        parameter.data.normal_(std=0.5)
    events, _ = events_of(model, batch)
    x, steps = events.values() * 4 + model.encoder.positions.weight[:5], torch.arange(5)
    gaps = (batch.target_times[:, None] - batch.times).abs().clamp(min=1).double()
    for block in model.encoder.blocks:
        u, v, q, k = F.silu(F.layer_norm(x, [WIDTH]) @ block.project.T).chunk(4, 1)
        bias = block.position_bias[steps[:, None] - steps]
        bias = bias + block.time_bias[0, (gaps.log() / 0.301).long()]
        heads = zip(q.chunk(2, 1), k.chunk(2, 1), v.chunk(2, 1), strict=True)
        read = torch.cat([(F.silu(q @ k.T + bias) / 7).tril() @ v for q, k, v in heads], 1)
        x = x + F.linear(u * F.layer_norm(read, [WIDTH]), block.out_weight, block.out_bias)
    found = model.encoder.states(events, batch.times, batch.target_times)
    torch.testing.assert_close(found, x, atol=1e-4, rtol=1e-4)


@MODELS
def test_a_request_gets_the_state_that_training_gave_its_last_event(kind):
    options = {} if kind is TwoTower else {"max_length": 4}
    model, batch = build(kind, **options).eval(), walks([3, 0, 6, 1])
    events, _ = events_of(model, batch)
    states = model.encoder.states(events, batch.times, batch.target_times)
    asked = model.encoder(events, batch.times, batch.target_times[[2, 0, 8, 9]])
    torch.testing.assert_close(asked, states[[2, 0, 8, 9]] * torch.tensor([[1], [0], [1], [1]]))
    earlier = JaggedTensor(events.values()[3:5], lengths=torch.tensor([2]))
    alone = model.encoder(earlier, batch.times[3:5], batch.times[5:6])
    torch.testing.assert_close(alone[0], states[4])


def test_hstu_trains_the_biases_that_serve_requests_with_no_time():
    for share in (0.0, 0.5):
        model = build(HSTU, unknown_time=share)
        WithSoftmaxLoss(model)(walks([9] * 20))[0].backward()
        known, unknown = model.encoder.blocks[0].time_bias.grad
        assert known.any() and unknown[:-1].any() == unknown[-1].any() == bool(share)
    model.eval().zero_grad()
    events, _ = events_of(model, batch := walks([1]))
    model(events, batch.times)[0, 0].backward()
    assert model.encoder.blocks[0].time_bias.grad.nonzero().tolist() == [[1, 0]]


def test_bags_of_targets_are_predicted_from_the_whole_history_and_the_user():
    users = Tower(EmbeddingBagCollection([EmbeddingBagConfig(3, WIDTH, "user")]))
    model = build(TwoTower, users=users)
    who = KeyedJaggedTensor.from_rows([{"user": [n]} for n in range(3)])
    bags = JaggedTensor(torch.tensor([4, 7, 9]), lengths=torch.tensor([2, 1, 0]))
    batch = walks([3, 0, 2], targets=bags, target_times=None, user_sparse=who)
    events, keys = events_of(model, batch)
    own = users.fields.embedding_bag_collection.tables()[0].weight
    queries = F.normalize(torch.stack([events.values()[:3].mean(0) + own[0]] * 2 + [own[1]]))
    wanted = F.cross_entropy(queries @ keys.T / 0.1, bags.values())
    torch.testing.assert_close(WithSoftmaxLoss(model)(batch)[0], wanted)
    with pytest.raises(SerrateError, match="user_sparse"):
        model(events)


def test_an_item_with_no_id_has_the_vector_of_its_features():
    tower = build(HSTU).items
    new = KeyedJaggedTensor.from_rows([{"item": [], "tags": [2]}, {"item": [5], "tags": [2]}])
    without, known = tower(torch.ones(2, 1), new)
    ids = tower.fields.embedding_bag_collection.tables()[0].weight
    assert without.any()
    torch.testing.assert_close(known - without, ids[5])


@MODELS
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_a_batch_with_no_events_has_no_loss(kind, lengths):
    history = JaggedTensor(torch.zeros(0).long(), lengths=torch.tensor(lengths).long())
    model = build(kind)
    loss, _ = WithSoftmaxLoss(model)(Histories.of(catalogue(), history, history.values()))
    loss.backward()
    assert loss == 0 and not any(each.grad.any() for each in model.encoder.parameters())


@pytest.mark.parametrize("kind", [HSTU, pytest.param(SASRec, marks=pytest.mark.slow)])
def test_it_compiles_whole_and_runs_under_autocast(kind):
    options = {"unknown_time": 0.0} if kind is HSTU else {}
    eager = WithSoftmaxLoss(build(kind, blocks=1, **options))
    twin, batch = copy.deepcopy(eager), walks([3, 0, 6], negatives=torch.arange(5))
    losses = eager(batch)[0], torch.compile(twin, fullgraph=True, backend="aot_eager")(batch)[0]
    torch.autograd.backward(losses)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (eager, twin)))
    with torch.autocast("cpu"):
        narrow = eager(batch)[0]
    narrow.backward()
    torch.testing.assert_close(narrow.float(), losses[0], rtol=0.05, atol=0)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        (HSTU, "pt2"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(HSTU, "onnx"), (SASRec, "onnx"), (TwoTower, "onnx")]
        ),
    ],
)
def test_the_queries_export_and_agree_at_other_batch_sizes(kind, format, tmp_path):
    model = build(kind, **{} if kind is TwoTower else {"blocks": 1})
    events, _ = events_of(model, batch := walks([3, 0, 6, 2]))
    lengths, asked = events.lengths(), torch.tensor([2e9, 2e9, torch.nan, 2e9]).double()
    timed = JaggedTensor(events.values().detach(), batch.times.double(), lengths)

    class Queries(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, events, asked):
            return self.model(events, events.weights(), asked)

    # It writes nothing unless the graph agrees with the module.
    assert export_module(Queries(), (timed, asked), tmp_path / "graph", format).exists()


def test_selecting_users_keeps_each_ones_loss():
    loss, batch = WithSoftmaxLoss(build(HSTU)).eval(), walks([3, 0, 6], weights=torch.rand(9))
    parts = [loss(batch.select_rows(rows))[0] for rows in ([0], [2, 1], slice(0))]
    torch.testing.assert_close((3 * parts[0] + 6 * parts[1] + parts[2]) / 9, loss(batch)[0])


@pytest.mark.parametrize("encoder", ["hstu", "sasrec"])
def test_a_ranker_with_an_encoder_learns_from_the_order_of_a_history(encoder):
    torch.manual_seed(0)
    table = EmbeddingConfig(4, 8, "item", feature_names=["item", "seen"])
    named = {"target": "item", "history": "seen", "encoder": encoder, "layer_sizes": [8]}
    model = DIN(EmbeddingBagCollection([]), 0, sequences=EmbeddingCollection([table]), **named)
    rows = [{"item": [0], "seen": seen} for seen in ([1, 2, 3], [3, 2, 1], [])]
    inputs = torch.zeros(3, 0), KeyedJaggedTensor.from_rows(rows)
    labels, optimizer = torch.tensor([[1.0], [0.0], [0.0]]), optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(*inputs), labels).backward()
        optimizer.step()
    torch.testing.assert_close(model(*inputs).sigmoid(), labels, atol=0.1, rtol=0)


def test_a_step_on_the_kernels_is_the_same_on_any_number_of_threads_and_near_float64():
    model, found = build(HSTU, unknown_time=0.0), []
    batch, threads = walks([700, 90, 1, 0, 300] * 2), torch.get_num_threads()
    exact = copy.deepcopy(model.encoder).double()
    events = events_of(model, batch)[0]

    def gradients(encoder, dtype):
        rows = JaggedTensor(events.values().detach().to(dtype), lengths=events.lengths())
        states = encoder.states(rows, batch.times, batch.target_times)
        value = ops.softmax_loss(states, rows.values()[:ITEMS], batch.targets)
        return [value, *torch.autograd.grad(value, list(encoder.parameters()))]

    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            found.append(gradients(model.encoder, torch.float32))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[0][2:], found[1][2:], atol=0, rtol=0)
    wanted = gradients(exact, torch.float64)
    torch.testing.assert_close(found[0], wanted, atol=1e-4, rtol=1e-3, check_dtype=False)
