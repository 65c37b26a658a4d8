"""Random uses of torch, composed, give with Serrate's tables what they give with torch's own.

A seed is a program, which runs once on each kind of table. `make test-gradients` runs many more.
"""

import copy
import os
import random
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import serrate
from serrate import KeyedJaggedTensor, SerrateError
from serrate.embedding.gradient import RowGradient
from serrate.testing import PlainBags, PlainOptimizer, PlainSequences

ROWS, WIDTH = 7, 4
RULES = [name for name in serrate.optim.__all__ if name[0].isupper()]
TORCHS = [
    partial(torch.optim.SGD, momentum=0.5),
    partial(torch.optim.Adam, eps=0.1, foreach=True),
    partial(torch.optim.Adagrad, eps=0.1),
]
CONTEXTS = [
    save_on_cpu,
    lambda: saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor),
    lambda: torch.autocast("cpu", torch.bfloat16),
    lambda: FlopCounterMode(display=False),
]


class BagOfRows(nn.Embedding):
    """nn.EmbeddingBag has no second derivative and no tangent."""

    def forward(self, ids, offsets, weights):
        rows = super().forward(ids) * (1 if weights is None else weights[:, None])
        bags = torch.repeat_interleave(offsets.diff())
        return torch.zeros(len(offsets) - 1, WIDTH).index_add(0, bags, rows)


class Rows(torch.autograd.Function):
    """`weight[rows]`, whose gradient comes as rows."""

    @staticmethod
    def forward(ctx, weight, rows):
        ctx.weight, ctx.rows = weight, rows
        return weight.detach()[rows]

    @staticmethod
    def backward(ctx, gradient):
        return RowGradient.from_rows(ctx.weight, ctx.rows, gradient), None


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def weights(self):
        return [table.weight for table in next(self.tables.children()).values()]

    def forward(self, gain, batches, extras):
        loss = gain * 0
        for features in batches:
            found = self.tables(features)
            for part in found.values() if isinstance(found, dict) else [found]:
                loss = loss + (part.values() * gain + 0.3).sin().sum()
        for extra in extras:
            loss = loss + extra(self.weights()[0]).cos().sum()
        return loss


class Program:
    """Draws its choices as it runs, the same on either side, and notes all that it sees."""

    def __init__(self, seed, ours, backend):
        self.random, self.ours, self.backend = random.Random(seed), ours, backend
        self.generator, self.seen = torch.Generator().manual_seed(seed), []
        self.higher = not backend and self.chance(0.3)  # The compiler has no second derivatives.
        self.weighted, self.cached = self.chance(0.4), not backend and self.chance(0.1)
        self.gain = torch.tensor(0.7, requires_grad=True)
        self.model = Model(self.tables())
        self.tie()
        self.rule = self.random.choice(RULES + TORCHS)
        self.optimizer = self.new_optimizer()

    def chance(self, share):
        return self.random.random() < share

    def some(self, choices, share):
        chosen = [choice for choice in choices if self.chance(share)]
        return self.random.sample(chosen, len(chosen))

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def see(self, *tensors):
        self.seen += [None if t is None else t.detach().to_dense().clone() for t in tensors]

    def tables(self):
        names = [self.random.sample("abc", self.random.randint(1, 2)) for _ in range(3)]
        options = [
            {
                "name": f"t{n}",
                "feature_names": own,
                "cache": serrate.RowCache(ROWS) if cache else None,
            }
            for n, own in enumerate(names[: self.random.randint(1, 3)])
            for cache in [self.cached and n == 0]
        ]
        if self.chance(0.3):
            configs = [serrate.EmbeddingConfig(ROWS, WIDTH, **own) for own in options]
            if self.ours:
                return serrate.EmbeddingCollection(configs)
            return PlainSequences(configs, sparse=False)
        pooling = [serrate.PoolingType.SUM, serrate.PoolingType.MEAN]
        configs = [
            serrate.EmbeddingBagConfig(ROWS, WIDTH, pooling=self.random.choice(pooling), **own)
            for own in options
        ]
        if self.ours:
            return serrate.EmbeddingBagCollection(configs, self.weighted)
        plain = PlainBags(configs, self.weighted, sparse=False)
        for name in plain.embedding_bags if self.higher else ():
            plain.embedding_bags[name] = BagOfRows(ROWS, WIDTH)
        return plain

    def tie(self):
        tables = list(next(self.model.tables.children()).values())
        for table in tables:
            table.weight.detach().copy_(self.noise(ROWS, WIDTH))
        if len(tables) > 1 + self.cached:
            how, (one, other) = self.random.randrange(6), tables[-2:]
            if how == 0:
                other.weight = one.weight
            elif how == 1:
                other.weight.data = one.weight.data
            elif how == 2:
                other.weight.requires_grad_(False)

    def new_optimizer(self):
        if self.rule in TORCHS:
            return self.rule(self.model.parameters(), lr=0.1)
        options = {"lr": 0.1, "weight_decay": 0.01} | ({} if "SGD" in self.rule else {"eps": 0.1})
        if self.ours:
            return getattr(serrate.optim, self.rule)(self.model.parameters(), **options)
        return PlainOptimizer(self.model.parameters(), self.rule, **options)

    def batch(self):
        lengths = torch.randint(3, (6,), generator=self.generator) + torch.tensor([1, 0] * 3)
        ids = torch.randint(ROWS, (int(lengths.sum()),), generator=self.generator)
        weights = self.noise(len(ids)).requires_grad_(self.chance(0.7)) if self.weighted else None
        return ids, weights, lengths

    def extras(self):
        """Other uses of the first table's weight."""
        rows, query = torch.tensor([self.random.randrange(ROWS), 2, 2]), self.noise(WIDTH)
        extras = [lambda weight: weight, lambda weight: (weight * query).sum(1)]
        if not self.backend and not self.higher:
            as_rows = Rows.apply if self.ours else lambda weight, rows: weight[rows]
            extras.append(lambda weight: as_rows(weight, rows) + 1)
            extras.append(lambda weight: F.embedding(rows, weight, sparse=self.ours) + 1)
        return self.some(extras, 0.15)

    def loss_function(self, batches):
        """The loss, given the gain and the weights that are to stand in for the model's own."""
        model, extras = self.model, self.extras()
        run = model
        if self.backend and self.ours:
            run = torch.compile(model, fullgraph=True, backend=self.backend)

        def loss(gain, weights=None):
            features = [KeyedJaggedTensor(list("abc"), *batch) for batch in batches]
            if weights is None:
                return run(gain, features, extras)
            names = [name for name, _ in run.named_parameters()]
            replaced = dict(zip(names, weights, strict=True))
            return torch.func.functional_call(run, replaced, (gain, features, extras))

        return loss

    def wrapped(self, loss):
        def within(context, inner, gain):
            with context():
                return inner(gain)

        def derived(gain, inner=loss):
            return inner(gain, [weight * 2 for weight in self.model.parameters()])

        if not self.cached and self.chance(0.2):
            loss = derived
        # Under a dispatch mode, the compiler runs nothing.
        contexts = CONTEXTS[:-1] if self.backend else CONTEXTS
        wrappers = [partial(partial, within, context) for context in contexts]
        wrappers += [
            partial(partial, checkpoint, use_reentrant=r) for r in (False, self.chance(0.4))
        ]
        for wrapper in self.some(wrappers, 0.15):
            loss = wrapper(loss)
        return loss

    def hooks(self):
        weight, kept = self.model.weights()[0], []
        registers = [
            lambda: weight.register_hook(lambda gradient: gradient * 2),
            lambda: weight.register_hook(lambda gradient: gradient.clone().clamp_(-1, 1)),
            lambda: weight.register_hook(kept.append),
            lambda: weight.register_hook(self.see),
            lambda: weight.register_post_accumulate_grad_hook(lambda done: self.see(done.grad)),
        ]
        return [register() for register in self.some(registers, 0.08)]

    def meddle(self):
        """What may happen between a forward pass and its backward pass."""
        if self.chance(0.1):
            self.optimizer = None
        # For the ids' weights, nn.EmbeddingBag saves the table. BagOfRows saves the rows that it
        # read, and a graph what it chooses.
        if self.chance(0.1) and not self.backend and not (self.higher and self.weighted):
            self.model.weights()[-1].detach().mul_(0.9)

    def differentiate(self):
        batches = [self.batch() for _ in range(self.random.choice([1, 1, 2]))]
        loss_of, handles = self.loss_function(batches), self.hooks()
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        per_id = [w for _, w, _ in batches if w is not None and w.requires_grad]
        inputs = [self.gain, *weights, *per_id]
        asked = self.some(inputs, 0.5) or inputs
        if self.higher and self.chance(0.7):
            ways = [self.second_derivative, self.batched]
            ways += [] if self.cached else [self.meta_gradient, self.transform, self.tangent]
            self.random.choice(ways)(loss_of, inputs)
        else:
            loss = self.wrapped(loss_of)(self.gain)
            self.see(loss)
            self.meddle()
            how = self.random.randrange(8)
            if how == 0:
                loss.backward(inputs=asked)
            elif how == 1:
                self.see(*torch.autograd.grad(loss, asked, allow_unused=True))
            else:
                for _ in range(how == 2 and not self.backend):
                    loss.backward(retain_graph=True)
                loss.backward()
        for ids, _, _ in batches:
            ids.zero_()
        for handle in handles:
            handle.remove()
        self.optimizer = self.optimizer or self.new_optimizer()
        self.see(*(tensor.grad for tensor in inputs))

    def second_derivative(self, loss_of, inputs):
        loss = self.wrapped(loss_of)(self.gain)
        first = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        self.see(*first)
        (loss + sum(gradient.square().sum() for gradient in first) / 50).backward()

    def meta_gradient(self, loss_of, inputs):
        weights = list(self.model.parameters())
        training = [weight for weight in weights if weight.requires_grad]
        first = iter(torch.autograd.grad(loss_of(self.gain), training, create_graph=True))
        adapted = [w - 0.1 * next(first) if w.requires_grad else w for w in weights]
        loss_of(self.gain, adapted).backward()

    def batched(self, loss_of, inputs):
        options = {"is_grads_batched": True, "allow_unused": True}
        self.see(*torch.autograd.grad(loss_of(self.gain), inputs, self.noise(2), **options))

    def transform(self, loss_of, inputs):
        weights = [weight.detach() for weight in self.model.parameters()]
        self.see(*torch.func.grad(partial(loss_of, self.gain))(weights))
        stacked = [torch.stack([weight, -weight]) for weight in weights]
        self.see(torch.func.vmap(partial(loss_of, self.gain))(stacked))

    def tangent(self, loss_of, inputs):
        with forward_ad.dual_level():
            weights = self.model.parameters()
            duals = [forward_ad.make_dual(w.detach(), self.noise(*w.shape)) for w in weights]
            self.see(forward_ad.unpack_dual(loss_of(self.gain, duals)).tangent)

    def edit_gradients(self):
        weights = [weight for weight in self.model.parameters() if weight.grad is not None]
        for weight in weights:  # torch can do little with a sparse one.
            weight.grad = weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
        if not weights:
            return
        weight, other = self.random.choice(weights), torch.empty(0)

        def clip_values():
            nn.utils.clip_grad_value_(weights, 0.5)
            weights[0].grad.mul_(0.9)  # A sum of exactly 0 would hide a row from PlainOptimizer.

        def edit_elsewhere():
            other.data = weight.grad
            other.mul_(0.5)

        edits = [
            lambda: self.see(nn.utils.clip_grad_norm_(weights, 1.0)),
            clip_values,
            lambda: weight.grad.data.div_(3),
            lambda: weight.grad[1].add_(0.5),
            lambda: weight.grad.add_(weights[0].grad),
            lambda: setattr(weight, "grad", weight.grad + weights[0].grad),
            lambda: setattr(weight.grad, "data", weight.grad.data * 2),
            lambda: self.see(weight.grad.T @ weight.grad),
            edit_elsewhere,
        ]
        for edit in self.some(edits, 0.1):
            edit()
        self.see(*(weight.grad for weight in weights))

    def step(self, set_to_none):
        weights = list(self.model.parameters())
        gradients = [weight.grad for weight in weights]
        if isinstance(self.optimizer, PlainOptimizer):  # It takes the rows that are listed.
            for weight in weights:
                weight.grad = None if weight.grad is None else weight.grad.to_sparse(1)
        self.optimizer.step()
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        self.see(*weights)
        self.model.zero_grad(set_to_none)

    def disturb(self):
        """What may happen between steps, and spoil a plan that is kept."""
        weight = list(self.model.parameters())[-1]
        plain = isinstance(self.optimizer, PlainOptimizer)
        group = vars(self.optimizer) if plain else self.optimizer.param_groups[0]
        changes = [
            lambda: setattr(weight, "data", weight.data * 0.9),
            lambda: self.model.load_state_dict(copy.deepcopy(self.model.state_dict())),
            lambda: group.update(lr=group["lr"] / 2),
            lambda: weight.requires_grad_(True),
        ]
        for change in self.some(changes[self.cached :], 0.1):
            change()

    def plain_step(self):
        """Nothing reads the gradients, which may be held all the same, and read steps later."""
        self.loss_function([self.batch()])(self.gain).backward()
        if self.chance(0.3):
            self.held.append(self.model.weights()[0].grad)
        self.step(set_to_none=True)

    def run(self):
        self.held = []
        for _ in range(1 if self.backend else 3):
            for _ in range(0 if self.backend else self.random.choice([0, 1, 2])):
                self.plain_step()
                self.disturb()
            for _ in range(self.random.choice([1, 1, 2])):
                self.differentiate()
            self.edit_gradients()
            self.step(set_to_none=self.chance(0.6))
            self.see(*self.held)
            if self.chance(0.15):
                self.model.zero_grad()
                self.model = copy.deepcopy(self.model)
                self.optimizer = self.new_optimizer()


def outcome(seed, backend=None):
    """Raises unless what both sides saw is equal, as far as both got."""
    plain, ours, ending = Program(seed, False, backend), Program(seed, True, backend), "equal"
    try:
        plain.run()
    except (RuntimeError, AssertionError):
        ending = "torch refuses"
    try:
        ours.run()
    except Exception as error:
        if len(ours.seen) < len(plain.seen) or ending == "equal":
            # One node serves all the tables, so it may object to an edit that torch overlooks.
            if not isinstance(error, SerrateError) and "by an inplace op" not in str(error):
                raise AssertionError(f"seed {seed}") from error
            ending = "Serrate refuses"
    assert ending != "equal" or len(ours.seen) == len(plain.seen), f"seed {seed}"
    for number, pair in enumerate(zip(ours.seen, plain.seen, strict=False)):
        where = f"seed {seed}, sight {number}: {{}}".format
        scale = 1 if pair[1] is None else max(1, float(pair[1].abs().max()))
        torch.testing.assert_close(*pair, rtol=0, atol=1e-3 * scale, msg=where)
    return ending


def check(seeds, backend_of=lambda seed: None):
    endings = Counter()
    for seed in seeds:
        if backend := backend_of(seed):
            torch.compiler.reset()
        endings[outcome(seed, backend)] += 1
    print(dict(endings))
    assert endings["equal"] >= 0.7 * len(seeds)


def test_eager_programs():
    """In the last three, tables on one memory have taken unequal numbers of steps."""
    check([*range(80), 101810, 101928, 102331])


def test_compiled_programs():
    check(range(2), lambda seed: "aot_eager")


@pytest.mark.slow
def test_many_programs():
    """One in a hundred is compiled. SERRATE_SEEDS=START:END chooses the programs."""
    start, end = map(int, os.environ.get("SERRATE_SEEDS", "100:1000").split(":"))
    backends = dict.fromkeys(range(0, 1000, 100), "aot_eager") | {0: "inductor", 500: "eager"}
    check(range(start, end), lambda seed: backends.get(seed % 1000))
