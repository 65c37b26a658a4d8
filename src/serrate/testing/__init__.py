"""Requests, oracles and comparisons, shared by Serrate's tests, its benchmarks and your own."""

from serrate.testing.comparisons import assert_same_output, assert_same_weights
from serrate.testing.plain_optimizer import PlainOptimizer
from serrate.testing.plain_tables import PlainBags, PlainSequences, ramp_
from serrate.testing.workload import Workload

__all__ = [
    "PlainBags",
    "PlainOptimizer",
    "PlainSequences",
    "Workload",
    "assert_same_output",
    "assert_same_weights",
    "ramp_",
]
