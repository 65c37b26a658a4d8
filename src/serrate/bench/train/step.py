"""A whole DLRM step against each peer's, once they are seen to agree."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from serrate.bench.limits import matrix_product_rate
from serrate.bench.peers import load_peer
from serrate.bench.report import OURS, Report
from serrate.bench.timing import Step, check_agreement, disagreement, race
from serrate.bench.train.dlrm import Learner, Shape, serrate_learner
from serrate.kernels.dispatch import has_bfloat16_units

_CALLS, _WARMUP = 3, 2


def race_steps(shapes: Sequence[Shape], peers: Sequence[str], rounds: int) -> Report:
    report = Report("train-step", "A whole DLRM step: forward, backward and both optimizers")
    for shape in shapes:
        _race(report, shape, peers, rounds)
    report.note(
        f"The limit is the model's matrix products alone, at the {matrix_product_rate() / 1e9:.0f}"
        " GFLOP/s of torch's best large float32 product here. It counts the zeros of each ReLU,"
        " which Serrate passes over."
    )
    if "torch" in peers:
        report.note("torch has no row-wise Adagrad, so its tables take its own Adagrad.")
    if not has_bfloat16_units():
        report.note(
            "This processor has no bf16 instructions. Under autocast Serrate stays in float32,"
            " and the peers, which would emulate bf16 at a tenth of the speed, are not timed."
        )
    return report


def _race(report: Report, shape: Shape, peers: Sequence[str], rounds: int) -> None:
    torch.manual_seed(0)
    ours = serrate_learner(shape, shape.batches(_WARMUP + rounds * _CALLS))
    learners = {OURS: ours}
    with ExitStack() as stack:
        for peer in peers:
            with report.unless_unable(peer):
                theirs = load_peer(peer).learner(shape, ours.weights, ours.batches)
                learners[peer] = stack.enter_context(theirs)
        check_learners(learners)
        exact: dict[str, Step] = {name: learner.step for name, learner in learners.items()}
        narrow: dict[str, Step] = {
            f"{name} bf16": partial(learner.step, bfloat16=True)
            for name, learner in learners.items()
            if name == OURS or has_bfloat16_units()
        }
        timings = race(exact | narrow, rounds=rounds, calls=_CALLS, warmup=_WARMUP)
    work = shape.operations
    rates = {name: {"GFLOP/s": work / timing.median / 1e9} for name, timing in timings.items()}
    for name in exact:
        rates[name]["% of limit"] = 100 * work / timings[name].median / matrix_product_rate()
    report.add_race(str(shape), {name: timings[name] for name in exact}, rates)
    rivals = {f"{name} (fp32)": timings[name] for name in exact if name != OURS}
    under_autocast = {name: timings[name] for name in narrow} | rivals
    report.add_race(f"{shape}, autocast", under_autocast, rates, ours=f"{OURS} bf16")


def check_learners(learners: Mapping[str, Learner]) -> None:
    """From equal weights: the same logits, in bf16 nearly so, and the same change in one step."""
    ours = learners[OURS]
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        narrow = ours.logits(0)
    logits, changes = _first_step(ours)
    exact = {OURS: {"logits": logits}}
    check_agreement(exact | {f"{OURS} bf16": {"logits": narrow}}, rtol=0.03, atol=0.01)
    for name, peer in learners.items():
        if peer is ours:
            continue
        peer_logits, peer_changes = _first_step(peer)
        check_agreement(exact | {name: {"logits": peer_logits}}, rtol=1e-4, atol=1e-5)
        for key, change in changes.items():
            # By norm: Adagrad's first step is a sign, which rounding flips for a gradient near 0.
            error = (change - peer_changes[key]).norm() / change.norm().clamp(min=1e-30)
            if not error < 0.05 and (peer.row_wise or not key.startswith("sparse_arch")):
                raise disagreement(name, OURS, f"its step on {key} is {error:.1%} away from ours")


def _first_step(learner: Learner) -> tuple[Tensor, dict[str, Tensor]]:
    """Its logits, and how it changes each dense weight and each table's touched rows."""
    ids = [jagged.values() for jagged in learner.batches[0].sparse_features.to_dict().values()]

    def watched() -> dict[str, Tensor]:
        weights = enumerate(learner.weights.items())  # The tables come first.
        return {key: w[ids[i]] if i < len(ids) else w.clone() for i, (key, w) in weights}

    before, logits, after = watched(), learner.step(0), watched()
    return logits, {key: after[key] - before[key] for key in before}
