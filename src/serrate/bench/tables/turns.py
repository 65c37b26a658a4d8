"""Time steps by the turn: a map's cost comes in bursts, which a median of steps would leave out."""

from collections.abc import Mapping

from torch import Tensor

from serrate.bench.tables.contender import Contender
from serrate.bench.timing import Step, Timing, race

OPTIMIZER = "RowWiseAdagrad"
STEPS = 20  # in a turn


def request_count(rounds: int) -> int:
    """Enough that none is met twice, with its ids no longer new."""
    return (1 + rounds) * STEPS


def race_turns(
    contenders: Mapping[str, Contender], gradient: Tensor, rounds: int, first: int = 0
) -> dict[str, Timing]:
    """The mean seconds of a step in each turn but the first. Requests count from `first`."""

    def turn_of(contender: Contender) -> Step:
        def turn(number: int) -> None:
            for step in range(STEPS):
                contender.step(first + number * STEPS + step, gradient)

        return turn

    turns = {name: turn_of(contender) for name, contender in contenders.items()}
    timings = race(turns, rounds=rounds, calls=1, warmup=1)
    return {name: Timing(tuple(s / STEPS for s in t.seconds)) for name, t in timings.items()}
