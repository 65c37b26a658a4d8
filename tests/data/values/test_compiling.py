"""A kernel's plain form gives what the compiled one does."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from serrate.data.encoder import Encoder
from serrate.data.preparation import prepare
from serrate.data.scan import Scan
from serrate.data.settings import DataSettings, FeatureSettings
from serrate.data.sources import delimited
from serrate.data.values import compiling
from serrate.data.values.keys import Cells, Texts

PIECES = [*"07-.,+eE \t\xa0é", "00", "TRUE", "False", "longer than a word"]
TEXTS = st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join))


def plainly(function):
    def refuse(kernel):
        raise AssertionError(f"{kernel.function.__name__} was not run plainly")

    with pytest.MonkeyPatch.context() as patch, compiling.deferring_numba():
        for module in (compiling, delimited):
            patch.setattr(module, "affords", lambda work: work >= 0)
        patch.setattr(compiling.Kernel, "compiled", property(refuse))
        return function()


@given(TEXTS)
def test_texts_get_the_same_keys(texts):
    cells = Texts.of([text.encode() for text in texts]).cells()
    (keys, doubt), (expected, needed) = plainly(cells.keys_and_doubt), cells.keys_and_doubt()
    assert keys.tolist() == expected.tolist() and doubt >= needed


@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=9))
def test_integers_are_spelled_as_python_spells_them(numbers):
    cells = plainly(lambda: Cells.from_integers(pa.array(numbers, pa.int64())).to_arrow())
    assert cells.to_pylist() == list(map(str, numbers))


def test_a_file_of_events_is_encoded_alike(tmp_path):
    random = np.random.default_rng(0)
    events = {name: random.integers(size, size=2000) for name, size in [("u", 300), ("i", 50)]}
    events |= {"t": random.integers(99, size=2000), "y": random.integers(2, size=2000)}
    events |= {"price": random.lognormal(size=2000), "tags": ["a|b", "c"] * 1000}
    data = DataSettings(label=["y"], user="u", item="i", time="t", buckets=4, history_labels=True)
    features = {"price": FeatureSettings(scaling="log"), "tags": FeatureSettings(role="list")}
    prepare(pa.table(events), data=data, features=features).encoder.save(tmp_path)
    rows = ["7,3,50,1.5,a", '8.0,"4",0,,"c|b|new"', "new,9,200,-2e-3,", " 12 ,,70, 1234567890.25,b"]
    (file := tmp_path / "rows.csv").write_text("\n".join(["u,i,t,price,tags", *rows]))

    def encode():
        return next(Scan(Encoder.load(tmp_path), file).arrays())[0]

    found, expected = plainly(encode), encode()
    assert_allclose(found.dense, expected.dense, rtol=1e-6)
    assert_array_equal(found.values, expected.values)
    assert_array_equal(found.lengths, expected.lengths)
    assert expected.lengths.max() > 3
