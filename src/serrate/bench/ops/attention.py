"""Jagged attention, beside torch's on rows that are padded to the longest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate import ops
from serrate.bench.ops.races import Options, add_race, with_gradients
from serrate.bench.report import OURS, Report
from serrate.sparse import JaggedTensor

WIDTH = 64


def race_attention(options: Options) -> Report:
    report = Report("attention", "Causal attention, forward and backward", str(options.device))
    for longest in (200, 2000):
        _race(report, options.lengths(128, longest), options)
    report.note(f"One head of width {WIDTH}. Padding is not timed.")
    return report


def _race(report: Report, lengths: Tensor, options: Options) -> None:
    count, longest = int(lengths.sum()), int(lengths.max())
    *rows, pull = (JaggedTensor(options.floats(count, WIDTH), lengths=lengths) for _ in range(4))
    *padded, padded_pull = (
        each.to_padded_dense()[:, None].detach().requires_grad_() for each in (*rows, pull)
    )
    query, key, value = padded
    theirs = with_gradients(
        lambda: F.scaled_dot_product_attention(query, key, value, is_causal=True),
        padded,
        padded_pull,
    )
    inputs = [each.values() for each in rows]
    ours = with_gradients(lambda: ops.softmax_attention(*rows).values(), inputs, pull.values())
    real = torch.arange(longest, device=lengths.device) < lengths[:, None]
    case = f"{len(lengths)} rows of up to {longest:,}, {count:,} events"
    works = {OURS: ours, "torch": theirs}
    add_race(report, case, works, options, lambda x: x[:, 0][real] if x.dim() == 4 else x, True)
