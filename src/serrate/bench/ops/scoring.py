"""The full softmax loss and exact top-k, beside torch's product and faiss."""

import torch
import torch.nn.functional as F

from serrate import ops
from serrate.bench.ops.races import Options, Work, add_race, with_gradients
from serrate.bench.peers import load_peer
from serrate.bench.report import OURS, Report

WIDTH, K = 64, 10


def race_softmax(options: Options) -> Report:
    report = Report("softmax", "The full softmax loss, forward and backward", str(options.device))
    queries, items = (options.floats(options.count(count), WIDTH) for count in (1024, 100_000))
    targets = torch.randint(len(items), (len(queries),), device=options.device)
    losses = {
        OURS: lambda: ops.softmax_loss(queries, items, targets),
        "torch": lambda: F.cross_entropy(queries @ items.T, targets),
    }
    queries.data *= WIDTH**-0.5  # Wider scores would slow torch down with subnormal numbers.
    pull = queries.new_tensor(float(len(queries)))
    works = {name: with_gradients(loss, [queries, items], pull) for name, loss in losses.items()}
    case = f"{len(queries):,} queries, {len(items):,} items, width {WIDTH}"
    add_race(report, case, works, options, memory=True)
    return report


def race_top_k(options: Options) -> Report:
    report = Report("top-k", f"The exact best {K}", str(options.device))
    sizes = options.count(1000), options.count(1_000_000)
    queries, items = (options.floats(count, WIDTH).detach() for count in sizes)

    def plain() -> torch.Tensor:
        return torch.cat([(some @ items.T).topk(K).values for some in queries.split(250)])

    works: dict[str, Work] = {
        OURS: lambda: {"scores": ops.top_k(queries, items, K).scores},
        "torch": lambda: {"scores": plain()},
    }
    with report.unless_unable("faiss"):
        search = load_peer("faiss").flat_index(items)
        works["faiss"] = lambda: {"scores": search(queries, K)}
    case = f"{len(queries):,} queries, {len(items):,} items, width {WIDTH}"
    add_race(report, case, works, options, memory=True)
    report.note("torch takes 250 queries at a time.")
    return report
