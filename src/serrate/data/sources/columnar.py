"""Parquet files, streams, and tables in memory."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from serrate.data.sources.files import File, Stream
from serrate.data.sources.reading import Reading
from serrate.data.sources.source import Jobs
from serrate.data.values.cells import Notation
from serrate.data.values.chunks import Chunk
from serrate.errors import SerrateError

_CHUNK_CELLS = 1 << 20
_CHUNK_BYTES = 16 << 20
_BUFFER_BYTES = 1 << 20  # With none, a column of a row group is read whole.


class Columnar:
    headerless = False

    def __init__(self, source: File | Stream | pa.Table, reading: Reading) -> None:
        self._source, self._rules = source, reading.rules
        self._notation = Notation.of(reading.decimal, reading.date_format)
        if isinstance(source, File):
            self.name, self.description = str(source), "Parquet"
            try:
                with source.open() as opened, pq.ParquetFile(opened) as file:
                    self._fields, self.empty = file.schema_arrow.names, not file.metadata.num_rows
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error) from None
        else:
            self.name = "the table"
            self.description = "a stream" if isinstance(source, Stream) else "in memory"
            self._fields, self.empty = source.schema.names, not source.num_rows
        self.columns = [name.strip() for name in self._fields]

    def jobs(self, columns: Mapping[str, int]) -> Jobs:
        place, first = (f"{self.name}, row", 1) if isinstance(self._source, File) else (None, 0)
        for batch in self._batches(list({self._fields[at]: 0 for at in columns.values()})):
            arrays = {name: batch.column(self._fields[at]) for name, at in columns.items()}
            yield partial(Chunk, arrays, first + np.arange(len(batch)), place, self._notation)
            first += len(batch)

    def _batches(self, fields: list[str]) -> Iterator[pa.RecordBatch]:
        rows = min(max(_CHUNK_CELLS // len(fields), 1024), 1 << 16)
        if not isinstance(self._source, File):
            table = (
                self._source if isinstance(self._source, Stream) else self._source.select(fields)
            )
            yield from table.to_batches(rows)
            return
        try:
            with (
                self._source.open() as opened,
                pq.ParquetFile(opened, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file,
            ):
                if self._rules > 1 and file.metadata.num_row_groups:
                    rows = min(rows, _rows_that_fit(file.metadata.row_group(0), set(fields)))
                yield from file.iter_batches(rows, columns=fields)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> SerrateError:
        return SerrateError(
            f"{self.name} is empty, damaged or not Parquet ({str(error).strip()}). Write it again."
        )


def _rows_that_fit(group: pq.RowGroupMetaData, fields: set[str]) -> int:
    """In a chunk, where cells may be vectors or long texts. A parsed value takes a word or more."""
    leaves = map(group.column, range(group.num_columns))
    read = [leaf for leaf in leaves if leaf.path_in_schema.partition(".")[0] in fields]
    size = sum(max(leaf.total_uncompressed_size, 8 * leaf.num_values) for leaf in read)
    return max(_CHUNK_BYTES * max(group.num_rows, 1) // max(size, 1), 256)
