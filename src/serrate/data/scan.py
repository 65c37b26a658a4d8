"""Batches straight from raw data, in its order, for scoring."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from serrate.data.arrays import Arrays
from serrate.data.encoder import Encoder
from serrate.data.events.context import Context
from serrate.data.events.reading import describe_scored, joined
from serrate.data.features.vocabulary import UNKNOWN
from serrate.data.settings import Reading
from serrate.data.sources import align_headerless, allow_absent, find_jobs, open_sources, parse_all
from serrate.data.sources.parts import pass_over_others, require
from serrate.data.targets import Targets
from serrate.data.values.chunks import Chunk, Skipped
from serrate.data.values.keys import Longs
from serrate.errors import SerrateError

if TYPE_CHECKING:
    from serrate.sparse import Batch

_ADD = "The model reads it: add it, with empty cells where there is no value."
_LISTED = 5
_UNUSUAL = 0.3  # How much more often than in training a feature is unknown before that is noted.


class Scan:
    """Yields each batch with the `keep` columns of its rows, as they stood in the input.

    Data with no rows gives one empty batch, so that a writer still learns its columns.
    """

    def __init__(
        self,
        encoder: Encoder,
        sources: Any,
        reading: Reading | None = None,
        *,
        labels: bool = False,
        keep: Sequence[str] = (),
        batch_size: int = 8192,
    ) -> None:
        reading = (reading or Reading()).model_copy(update={"rules": encoder.schema.rules})
        self._encoder, self._reading = encoder, reading
        self._labels, self._keep, self._batch_size = labels, list(dict.fromkeys(keep)), batch_size
        needed = [name for name in encoder.inputs if name not in encoder.schema.optional]
        opened = open_sources(sources, self._reading, needed)
        width = encoder.schema.headerless_width
        align_headerless(opened, width, [label.name for label in encoder.labels])
        allow_absent(opened, encoder.schema.optional)
        if labels and encoder.weight and encoder.weight not in encoder.inputs:
            allow_absent(opened, [encoder.weight])
        context, targets = encoder.context or Context({}), encoder.schema.targets()
        self._names = [*(targets if labels else ()), *encoder.schema.inputs()]
        # A missing column fails here, before any output.
        require(opened, [name for name in needed if name not in context.supplied], _ADD)
        for name in set(self._keep) & set(context.spans):
            raise SerrateError(f"{name!r} is cut from the stored events. Leave it out of --keep.")
        self._sources = joined(opened, encoder.context, self._reading)
        find_jobs(self._sources, self._names, self._keep)
        pass_over_others(opened, {*encoder.inputs, *self._names, *targets, *self._keep})
        self._passed_over = opened.notes()
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[tuple["Batch", pa.Table]]:
        for arrays, targets, kept in self.arrays():
            yield arrays.to_batch(self._encoder.keys, targets), kept

    def arrays(self) -> Iterator[tuple[Arrays, Targets | None, pa.Table]]:
        """As iterating, without torch."""
        skipped, rows = Skipped(), 0
        counts = np.zeros((2, len(self._encoder.keys)), np.int64)
        for chunk, (arrays, targets) in parse_all(
            self._sources, self._names, self._encode, self._reading, self._keep, together=True
        ):
            skipped, rows = skipped + chunk.skipped, rows + len(chunk)
            counts += arrays.occurrences(UNKNOWN) if len(chunk) else 0
            kept = pa.table({name: chunk.array(name) for name in self._keep})
            for run, part in arrays.split(self._batch_size):
                yield part, targets and targets.select(run), kept[run]
        if not rows:
            nothing = pa.array([], pa.string())
            empty = Chunk(dict.fromkeys(self._names, nothing), np.arange(0))
            yield *self._encode(empty), pa.table(dict.fromkeys(self._keep, nothing))
        self.notes = [*self._passed_over, *skipped.notes(self._encoder.weight)]
        self.notes += self._describe_unknown(*counts)
        if context := self._encoder.context:
            self.notes += describe_scored(context, self._sources, rows)

    def _describe_unknown(self, unknown: Longs, seen: Longs) -> Iterator[str]:
        keys, most = self._encoder.keys, np.argsort(-unknown, kind="stable")[:_LISTED]
        if unknown.any():
            listed = ", ".join(f"{unknown[at]:,} in {keys[at]!r}" for at in most if unknown[at])
            listed += ", and more" if np.count_nonzero(unknown) > _LISTED else ""
            yield f"Values that the model has no row for were scored as unknown: {listed}."
        for key, count, misses in zip(keys, seen, unknown, strict=True):
            usual = self._encoder.schema.unknown_rates.get(key, 0)
            if count >= 10 and misses / count > usual + _UNUSUAL:
                yield (
                    f"Warning: {misses / count:.0%} of the values of {key!r} are unknown to the"
                    f" model ({usual:.0%} in training). Check that they are spelled as then."
                )

    def _encode(self, chunk: Chunk) -> tuple[Arrays, Targets | None]:
        parsed = self._encoder.parser.parse(chunk, self._labels)
        return self._encoder.encode_parsed(parsed), parsed.targets
