"""The jagged operators that FBGEMM has, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate import ops
from serrate.bench.ops.races import Options, add_race, with_gradients
from serrate.bench.peers import load_peer
from serrate.bench.report import OURS, Report
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import offsets_of


class Inputs(NamedTuple):
    x: JaggedTensor  # [T, D]
    y: JaggedTensor  # [T, D]
    column: JaggedTensor  # [T], which is all that FBGEMM slices
    dense: Tensor  # [B, L, D]
    matrices: Tensor  # [B, D, D]
    vectors: Tensor  # [B, L]
    rows: Tensor  # [B], with repeats
    starts: Tensor  # [B]
    longest: int

    @staticmethod
    def draw(lengths: Tensor, width: int) -> "Inputs":
        count, longest, device = len(lengths), int(lengths.max()), lengths.device
        floats = partial(torch.randn, device=device, requires_grad=True)
        x, y, column = (
            JaggedTensor(floats(int(lengths.sum()), *shape), None, lengths, offsets_of(lengths))
            for shape in ([width], [width], [])
        )
        dense = floats(count, longest, width), floats(count, width, width), floats(count, longest)
        rows = torch.randint(count, (count,), device=device)
        return Inputs(x, y, column, *dense, rows, lengths // 3, longest)

    @property
    def learnt(self) -> list[Tensor]:
        return [*(each.values() for each in self[:3]), self.dense, self.matrices, self.vectors]


OPERATORS: dict[str, Callable[[Inputs], Any]] = {
    "jagged_to_padded_dense": lambda a: ops.jagged_to_padded_dense(a.x, a.longest),
    "dense_to_jagged": lambda a: ops.dense_to_jagged(a.dense, a.x).values(),
    "jagged_dense_elementwise_add": lambda a: ops.jagged_dense_elementwise_add(a.x, a.dense),
    "jagged_dense_elementwise_add_jagged_output": lambda a: (
        ops.jagged_dense_elementwise_add_jagged_output(a.x, a.dense).values()
    ),
    "jagged_dense_elementwise_mul": lambda a: ops.jagged_dense_elementwise_mul(
        a.x, a.dense
    ).values(),
    "jagged_softmax": lambda a: ops.jagged_softmax(a.x).values(),
    "jagged_dense_bmm": lambda a: ops.jagged_dense_bmm(a.x, a.matrices).values(),
    "jagged_jagged_bmm": lambda a: ops.jagged_jagged_bmm(a.x, a.y),
    "batched_dense_vec_jagged_2d_mul": lambda a: ops.batched_dense_vec_jagged_2d_mul(
        a.vectors, a.x
    ),
    "jagged_index_select": lambda a: ops.jagged_index_select(a.x, a.rows).values(),
    "jagged_slice": lambda a: ops.jagged_slice(a.column, a.starts, a.longest // 2).values(),
}


def race_jagged(options: Options) -> Report:
    report = Report("jagged", "Jagged operators, forward and backward", str(options.device))
    inputs = Inputs.draw(options.lengths(512, 200), 64)
    report.note(
        f"{len(inputs.rows)} rows hold {len(inputs.x.values()):,} values of width 64 (1, to slice)."
    )
    for name, ours in OPERATORS.items():
        operators, pull = {OURS: ours}, torch.randn_like(ours(inputs))
        with report.unless_unable("fbgemm"):
            operators["fbgemm"] = load_peer("fbgemm").JAGGED[name]
        works = {
            contender: with_gradients(partial(operator, inputs), inputs.learnt, pull)
            for contender, operator in operators.items()
        }
        add_race(report, name, works, options)
    return report
