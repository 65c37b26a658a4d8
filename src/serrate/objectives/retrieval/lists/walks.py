"""Walks from a history to other users' events of its items, and on to what else they took.

Each fills, for every row of `history`, the `ids` of the nearest items and their `signals`. The
first signal says how near an item is; the rest weigh the same walks in other ways, for a blend to
learn from. With `repeats` the history's own items are near too, and have the last two signals.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import float32 as single

from serrate.data.features.vocabulary import Ints
from serrate.data.values.columns import Floats, Singles
from serrate.data.values.keys import Longs
from serrate.kernels.caching import cached_jit
from serrate.kernels.intrinsics import F32, I64, Builder, Value

SIGNALS = 16
_ROW = ir.VectorType(F32, SIGNALS)

_SIGHTINGS = 400  # of one item's events, about as many as are followed
_RECENT, _REACH = 20, 10  # with an order: a history's events, and those either side of a sighting
_PEERS, _TAKEN = 300, 500  # with none: the most alike users, and the items of each
_DECAY, _SLOW_DECAY, _REPEAT_DECAY = 0.7, 0.95, 0.995  # of an event's say, with each later one

_compiled = cached_jit(nogil=True, fastmath={"contract", "arcp"}, error_model="numpy")


class Graph(NamedTuple):
    """Everyone's events. Item `i` was seen at the events `by_item[bounds[i] : bounds[i + 1]]`."""

    offsets: Longs
    users: Longs
    items: Longs
    times: Floats
    by_item: Longs
    bounds: Longs
    damping: Singles  # for each item, less the more popular it is
    season: float  # Events this far apart in time count half as much for each other.


def _gap_weights() -> Singles:
    """For each signal of `walk_in_order`, by the steps from a sighting to an item."""
    gaps = np.arange(-_REACH, _REACH + 1)
    close = 1 / abs(gaps).clip(1)
    either, next_up, before = close * np.where(gaps < 0, 0.5, 1), close**2 * (gaps > 0), gaps < 0
    kinds = [either] * 4 + [next_up] * 6 + [close * before] * 2 + [close**0] * 4
    return np.stack(kinds, 1).astype(single)


_GAPS = _gap_weights()
_CLOSENESS = (abs(np.arange(-_REACH, _REACH + 1)).clip(1) ** -0.5).astype(single)


@_compiled
def walk_in_order(
    graph: Graph, offsets: Longs, history: Longs, now: Floats, repeats: bool, ids: Longs,
    signals: Singles,
) -> None:  # fmt: skip
    """To the items that came soon before or after, the more where the others there match too."""
    slots, met, sums = _scratch(graph, offsets, _RECENT * _SIGHTINGS * 2 * _REACH)
    says, items, w = np.zeros(len(met), single), graph.items, np.zeros(SIGNALS, single)
    for row in range(len(ids)):
        own = history[offsets[row] : offsets[row + 1]][::-1]
        count = mine = _meet_all(own, slots, met, sums, 1)
        for age in range(len(own) - 1, -1, -1):
            says[slots[own[age]]] = 0.8 ** min(age, 30)
        for age in range(min(len(own), _RECENT)):
            say, slow, last = single(_DECAY**age), single(_SLOW_DECAY**age), single(age == 0)
            seen = _sightings(graph, own[age], int(_SIGHTINGS * max(float(say), 0.05)))
            each = single(1 / (len(seen) + 2))
            for at in seen:
                first, end = graph.offsets[graph.users[at]], graph.offsets[graph.users[at] + 1]
                first, end = max(first, at - _REACH), min(end, at + _REACH + 1)
                alike = led = single(0)  # how the events around match, and those just before
                for other in range(first, end):
                    slot = slots[items[other]]
                    match = says[slot if slot < mine and other != at else 0]
                    alike += match * _CLOSENESS[_REACH + at - other]
                    led += match * _GAPS[_REACH + at - other, 4]
                fresh = single(1 / (1 + abs(graph.times[at] - now[row]) / graph.season))
                base, short, twice = say * each, single(8 / (end - first + 3)), alike * alike
                w[0], w[1] = base * (1 + alike) * short, base * twice
                w[2], w[3] = say * twice * twice, base * fresh
                w[4], w[5], w[6] = base, base * led * led, last * each
                w[7], w[8] = last * fresh * (0.2 + alike) ** 2, last * twice * alike
                w[9], w[10], w[11] = slow * each, base, last * twice
                w[12], w[13] = slow * each * short, slow * twice
                for step in (-1, 1):
                    gap = _REACH  # It does not grow past an item that could not be listed.
                    for other in range(at + step, end if step > 0 else first - 1, step):
                        slot = slots[items[other]]
                        if not slot:
                            slot, count = count, _meet(items[other], slots, met, sums, count)
                        if slot >= mine or repeats:
                            gap += step
                            _add_product(sums, slot, w, _GAPS, gap)
        _choose(graph, own, repeats, slots, met[:count], sums, ids[row], signals[row])


@intrinsic  # type: ignore[untyped-decorator]
def _add_product(_: Any, sums: Value, slot: Value, w: Value, gaps: Value, gap: Value) -> Any:
    """`sums[slot] += w * gaps[gap]` as one vector, which Numba would not make of it."""

    def emit(context: Any, builder: Builder, signature: Any, args: list[Value]) -> None:
        def row(array: int, at: Value) -> Value:
            data = context.make_array(signature.args[array])(context, builder, args[array]).data
            return builder.gep(builder.bitcast(data, _ROW.as_pointer()), [at])

        rows = row(0, args[1]), row(2, I64(0)), row(3, args[4])
        total, *factors = (builder.load(each, align=4) for each in rows)
        builder.store(builder.fadd(total, builder.fmul(*factors)), rows[0], align=4)

    return types.void(sums, types.int64, w, gaps, types.int64), emit


@_compiled
def walk_in_any_order(
    graph: Graph, offsets: Longs, history: Longs, repeats: bool, ids: Longs, signals: Singles
) -> None:
    """The most alike users name the near items, and all the users of those say how near."""
    slots, met, sums = _scratch(graph, offsets, _PEERS * _TAKEN)
    most = min(len(graph.offsets), (np.diff(offsets).max() + ids.shape[1]) * _SIGHTINGS) + 1
    places, peers = np.zeros(len(graph.offsets), np.int32), np.empty(most, np.int32)
    # What each peer shares: with the history, by rarity and by damping, and with the near items.
    shared = np.empty((most, 3), single)
    for row in range(len(ids)):
        own = history[offsets[row] : offsets[row + 1]][::-1]
        count, known = _meet_all(own, slots, met, sums, 1), 1
        for item in met[1:count]:
            seen = _sightings(graph, item, _SIGHTINGS)
            damped = graph.damping[item] * _count(graph, item) / max(len(seen), 1)
            for at in seen:
                known = _meet(graph.users[at], places, peers, shared, known)
                shared[places[graph.users[at]], 0] += 1 / len(seen)
                shared[places[graph.users[at]], 1] += damped
        size = single(count**-0.5)
        lengths = graph.offsets[peers[1:known] + 1] - graph.offsets[peers[1:known]]
        for peer in _highest(shared[1:known, 1] / np.sqrt(lengths).astype(single), _PEERS):
            end = graph.offsets[peers[peer + 1] + 1]
            say = shared[peer + 1, 0] / lengths[peer] ** 0.7
            for item in graph.items[end - min(lengths[peer], _TAKEN) : end]:
                count = _meet(item, slots, met, sums, count)
                sums[slots[item], 0] += say
        count = _choose(graph, own, repeats, slots, met[:count], sums, ids[row], signals[row])
        near = ids[row, :count]
        for place, item in enumerate(near):
            seen = _sightings(graph, item, _SIGHTINGS)
            for at in seen:
                known = _meet(graph.users[at], places, peers, shared, known)
                shared[places[graph.users[at]], 2] += signals[row, place, 0] / len(seen)
        for place, item in enumerate(near):
            seen, s = _sightings(graph, item, _SIGHTINGS), signals[row, place]
            itself, s[0] = s[0] / max(len(seen), 1), 0
            for at in seen:
                user = graph.users[at]
                rare, damped = shared[places[user], 0], shared[places[user], 1]
                light = single(1) / single(graph.offsets[user + 1] - graph.offsets[user])
                others = max(shared[places[user], 2] - itself, single(0)) * light
                s[1], s[2], s[3] = s[1] + light, s[2] + others, s[3] + others * rare
                if rare:
                    cosine = damped * damped * light * size * size
                    s[0], s[4] = s[0] + rare * light ** single(0.7), s[4] + damped * light
                    s[5], s[6], s[7] = s[5] + rare, s[6] + rare * light, s[7] + rare * light**2
                    s[8], s[9] = s[8] + rare * rare * light, s[9] + (damped * light) ** 2
                    s[10], s[11] = s[10] + cosine * cosine, s[11] + 1
            if len(seen):
                s[12], s[13] = s[4] / s[1], s[2] / s[1]
                s[1], s[9], s[11] = s[1] / len(seen), s[9] / len(seen), s[11] / len(seen)
                s[0] *= graph.damping[item] * _count(graph, item) / len(seen)
        places[peers[1:known]] = 0


@_compiled
def _choose(
    graph: Graph, own: Longs, repeats: bool, slots: Ints, met: Ints, sums: Singles, ids: Longs,
    signals: Singles,
) -> int:  # fmt: skip
    """Write out the nearest of the items `met`, clear their slots, and give their number."""
    for slot in range(1, len(met)):
        for signal in range(SIGNALS):
            sums[slot, signal] *= graph.damping[met[slot]]
    if repeats:  # The user's own items have as much say as all the others.
        says = _REPEAT_DECAY ** np.arange(len(own))
        says *= max(sums[1 : len(met), 0].sum(), 1e-6) / says.sum()
        for age in range(len(own) - 1, -1, -1):
            sums[slots[own[age]], -1] += says[age]
            sums[slots[own[age]], -2] = 1 / (1 + age)
    else:
        for item in own:
            sums[slots[item], 0] = 0
    best = _highest(sums[1 : len(met), 0] + sums[1 : len(met), -1], len(ids)) + 1
    for place, slot in enumerate(best):
        ids[place] = met[slot]
        for signal in range(SIGNALS):
            signals[place, signal] = sums[slot, signal]
    for item in met[1:]:
        slots[item] = 0
    return len(best)


@_compiled
def _highest(values: Singles, most: int) -> Longs:
    """The places of the highest values above 0, in no order."""
    places, heap = np.empty(most, np.int64), np.zeros(most, single)
    for place, value in enumerate(values):
        if value > heap[0]:
            at = 0
            while 2 * at + 1 < most:
                child = 2 * at + 1
                child += child + 1 < most and heap[child + 1] < heap[child]
                if heap[child] >= value:
                    break
                places[at], heap[at], at = places[child], heap[child], child
            places[at], heap[at] = place, value
    return places[heap > 0]


@_compiled
def _scratch(graph: Graph, offsets: Longs, reached: int) -> tuple[Ints, Ints, Singles]:
    """Each item's slot, or 0; the item in each slot; and its signals."""
    most = min(len(graph.damping), np.diff(offsets).max() + reached) + 1
    slots = np.zeros(len(graph.damping), np.int32)
    return slots, np.empty(most, np.int32), np.empty((most, SIGNALS), single)


@cached_jit(inline="always")
def _meet(key: int, slots: Ints, met: Ints, sums: Singles, count: int) -> int:
    """Give a new key the next slot, with sums of 0. Returns how many are then taken."""
    if not slots[key]:
        slots[key], met[count] = count, key
        for column in range(sums.shape[1]):
            sums[count, column] = 0
        count += 1
    return count


@_compiled
def _meet_all(keys: Longs, slots: Ints, met: Ints, sums: Singles, count: int) -> int:
    for key in keys:
        count = _meet(key, slots, met, sums, count)
    return count


@cached_jit(inline="always")
def _count(graph: Graph, item: int) -> int:
    return int(graph.bounds[item + 1] - graph.bounds[item])


@cached_jit(inline="always")
def _sightings(graph: Graph, item: int, most: int) -> Longs:
    """At `most` so many of an item's events, evenly spread."""
    step = _count(graph, item) // most + 1
    return graph.by_item[graph.bounds[item] : graph.bounds[item + 1] : step]
