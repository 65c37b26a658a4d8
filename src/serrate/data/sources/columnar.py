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


class Columnar:
    headerless = False

    def __init__(self, source: File | Stream | pa.Table, reading: Reading) -> None:
        self._source = source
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
            with self._source.open() as opened, pq.ParquetFile(opened, pre_buffer=False) as file:
                yield from file.iter_batches(rows, columns=fields)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> SerrateError:
        return SerrateError(
            f"{self.name} is empty, damaged or not Parquet ({str(error).strip()}). Write it again."
        )
