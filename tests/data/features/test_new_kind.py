"""A kind that the package does not know needs a class and a line in `KINDS`, and nothing else."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from serrate.data import Encoder
from serrate.data.arrays import Bags
from serrate.data.features import KINDS
from serrate.data.features.feature import ArrayFeature
from serrate.data.features.sample import Guess
from serrate.data.scan import Scan
from serrate.data.values.chunks import RecordError
from serrate.data.values.columns import as_lists, as_numbers, refuse
from serrate.errors import SerrateError
from serrate.models.ranking.spec import LabelSpec, RankerSpec
from serrate.objectives.ranking.sharing import encode_shared
from serrate.serving.graph import write_model_graph
from serrate.serving.stored import StoredModel


@dataclass
class Point(ArrayFeature):
    """Gives dense values less their mean, and two fields: itself, and where it is positive."""

    mean: np.ndarray | None = None

    role, section = "point", "points"

    @classmethod
    def by_type(cls, sample):
        if sample.typed.type.num_fields == 1:
            return Guess(cls.role, settings={"width": len(sample.typed[0])})
        return None

    @classmethod
    def plan(cls, name, settings, plan):
        return [cls(name, settings["width"])]

    def parse(self, chunk):
        return chunk.read(self.name, partial(self._read, notation=chunk.notation))

    def _read(self, column, notation):
        items, lengths = as_lists(column, "|")
        refuse(lengths != self.width, "the point has another length")
        return as_numbers(items, notation).astype(np.float32).reshape(-1, self.width)

    def fit(self, observed, plan):
        self.mean = observed.sample.mean(axis=0)

    def dense(self):
        return [f"{self.name}.{at}" for at in range(self.width)]

    def encode(self, encoding):
        points = encoding.arrays[self.name]
        encoding.dense.append(points - self.mean)
        encoding.fields["point"] = points
        encoding.fields["signs"] = Bags(np.nonzero(points > 0)[1], (points > 0).sum(axis=1), None)

    def state(self):
        return asdict(self) | {"mean": None}, {f"{self.name}.mean": self.mean}

    @classmethod
    def from_state(cls, record, tensors):
        return cls(record["name"], record["width"], tensors[f"{record['name']}.mean"])


POINTS = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
TABLE = pa.table(
    {
        "at": POINTS.tolist(),
        "item": ["a", "b"] * 25,
        "price": np.arange(50) / 4,
        "y": [0, 1, 1, 0, 0] * 10,
    }
)


@pytest.fixture
def prepared(fit):
    KINDS.append(Point)
    try:
        yield fit(TABLE, label="y", features={"price": {"scaling": "none"}})
    finally:
        KINDS.remove(Point)


def test_the_cache_files_and_records_all_give_its_dense_values_and_fields(prepared):
    encoder = Encoder.load(prepared.folder)
    assert encoder.dense_names == ["price", "at.0", "at.1", "at.2"]
    dense = np.column_stack([np.arange(50) / 4, POINTS - POINTS.mean(axis=0)])
    for batches in (
        list(prepared.train.loader(16)),
        [batch for batch, _ in Scan(encoder, TABLE, batch_size=16)],
        [encoder.encode(TABLE)],
        [encoder.encode([record]) for record in TABLE.to_pylist()],
    ):
        whole = batches[0].collate(batches)
        np.testing.assert_allclose(whole.dense_features, dense, atol=1e-6)
        np.testing.assert_array_equal(whole.fields["point"], POINTS)
        bags = [bag.tolist() for bag in whole.fields["signs"].to_dense()]
        assert bags == [[at for at in range(3) if point[at] > 0] for point in POINTS]


def test_it_is_described_and_its_bad_cells_are_named(prepared):
    assert prepared.summary.columns[0].role == prepared.encoder.inputs["at"] == "point"
    records = TABLE.to_pylist()
    records[7]["at"] = [1.0]
    for rows in (records, pa.Table.from_pylist(records)):
        with pytest.raises(RecordError, match="row 7, field 'at': the point has another length"):
            prepared.encoder.encode(rows)


def test_a_value_that_all_rows_share_reaches_each_rows_fields(prepared):
    rows = TABLE.drop_columns("at").to_pylist()
    (batch,) = encode_shared(prepared.encoder, rows, {"at": [1.0, -2.0, 3.0]})
    assert batch.fields["point"].tolist() == [[1.0, -2.0, 3.0]] * len(rows)


def test_a_graph_that_would_leave_its_fields_out_is_refused(prepared, tmp_path):
    spec = RankerSpec("deepfm", [], 4, [LabelSpec("y")])
    stored = StoredModel.of(spec, prepared.encoder, spec.build().state_dict())
    with pytest.raises(SerrateError, match=r"no input for \['point', 'signs'\]"):
        write_model_graph(stored, "onnx", tmp_path, trust_code=False)
