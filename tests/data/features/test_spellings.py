"""Columns as other programs write them get the role, and the values, of their plain twins."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest

from serrate.data import Encoder
from serrate.data.scan import Scan
from serrate.errors import SerrateError

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(0, 2, 300).tolist()
LISTS = [RANDOM.integers(1000, 1040, size) for size in RANDOM.integers(1, 5, 300)]
PRICES = [f"{price:.2f}" for price in RANDOM.lognormal(3, 1, 300)]
CODES = [f"{439651300 + at % 60}{4 if at % 12 else 'X'}" for at in range(300)]
DAYS = [date(2026, 3, 1) + timedelta(at // 10) for at in range(300)]


def table(cells, name="x"):
    return pa.table({name: cells, "y": LABELS})


def joined(separator, form="{}"):
    return [form.format(separator.join(map(str, items))) for items in LISTS]


def inputs(encoder, rows):
    return [part.tolist() for part in encoder.encode_arrays(rows)[:3]]


@pytest.mark.parametrize(
    "cells",
    [
        joined("^"),
        joined("\x02"),
        joined("#"),
        joined(",", "{{{}}}"),
        [repr(list(items)) for items in LISTS],
        [repr(tuple(items.astype(str))) for items in LISTS],
        [repr(items) for items in LISTS],
    ],
)
def test_lists_give_their_items_however_they_are_written(cells, fit):
    encoder, plain = (fit(table(each), label="y").encoder for each in (cells, joined("|")))
    expected = inputs(plain, table(joined("|")))
    assert inputs(encoder, table(cells)) == inputs(encoder, table(cells).to_pylist()) == expected


@pytest.mark.parametrize("dash", ["-", "--", "\u2013", "\u2014"])
def test_a_dash_is_a_missing_number(dash, fit, contents):
    dashed, empty = ([p if at % 5 else gap for at, p in enumerate(PRICES)] for gap in (dash, None))
    prepared = fit(table(dashed), label="y")
    assert contents(prepared.train) == contents(fit(table(empty), label="y").train)
    assert (prepared.summary.columns[0].role, prepared.summary.columns[0].missing) == (
        "numeric",
        0.2,
    )


CHANGED = {  # A column's name and cells; its role now, and by the first rules.
    "carets": ("x", joined("^"), "list", "categorical"),
    "dashes": ("x", ["\u2014"] * 60 + PRICES[60:], "numeric", "categorical"),
    "versions": ("x", ["10.1", "10.10", "9.2"] * 100, "categorical", "numeric"),
    "named versions": ("os_version", ["10.1", "10.3", "9.2"] * 100, "categorical", "numeric"),
    "long ids": ("c0", RANDOM.choice(RANDOM.integers(1e8, 1e9, 90), 300), "categorical", "numeric"),
    "1997": ("timestamp", [*RANDOM.integers(874e6, 893e6, 100)] * 3, "timestamp", "numeric"),
    "words": ("x:token_seq", ["Film Noir", "War", "War Drama"] * 100, "list", "categorical"),
    "token": ("price:token", ["1.5", "2.5", "7"] * 100, "categorical", "numeric"),
    "float": ("zip:float", [1, 2, 2] * 100, "numeric", "categorical"),
    "floats": ("x:float_seq", ["1 2 5 3", "4 4 0 1"] * 150, "vector", "list"),
}


@pytest.mark.parametrize("case", CHANGED)
def test_the_later_rules_find_a_role_that_the_first_ones_still_miss(case, fit):
    name, cells, *roles = CHANGED[case]
    found = [fit(table(cells, name), label="y", rules=rules).encoder.inputs for rules in (2, 1)]
    assert [each[name] for each in found] == roles


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("x", CODES, "categorical"),
        ("x", ["1.2.1", "1.2.2", *(f"1.{at % 40}" for at in range(298))], "categorical"),
        ("x", RANDOM.choice(RANDOM.integers(2, 90, 50) * 10**6, 300), "numeric"),
        ("price", ["10.1", "10.10", "9.2"] * 100, "numeric"),
        ("x", ["^_^", ":-)", "(a)"] * 100, "categorical"),
        ("timestamp:float", RANDOM.integers(874e6, 893e6, 300), "timestamp"),
    ],
)
def test_codes_are_told_from_quantities(name, cells, role, fit):
    assert fit(table(cells, name), label="y").encoder.inputs == {name: role}


def test_the_first_rules_keep_their_items_and_the_rows_that_they_skipped(fit):
    printed = table([repr(list(items)) for items in LISTS])
    encoder = Encoder.load(fit(printed, label="y", rules=1).folder)
    assert b"np.int64(1000)" in encoder.vocabularies["x"].data.tobytes()
    assert 0 not in inputs(encoder, printed)[1] + inputs(encoder, printed.to_pylist())[1]
    dashed = table(["\u2014", *PRICES[1:]])
    assert len(fit(dashed, label="y", rules=1, skip_bad_rows=True).train) == 299


def test_a_name_matches_with_or_without_its_declared_type(fit):
    cells = ["a b", "b", "c a"] * 100
    typed = pa.table({"genre:token_seq": cells, "y:float": LABELS})
    encoder = fit(typed, label="y").encoder
    bare = table(cells, "genre")
    assert inputs(encoder, typed) == inputs(encoder, bare) == inputs(encoder, bare.to_pylist())


@pytest.mark.parametrize("features", [{}, {"x": {"hash": 1000}}])
@pytest.mark.parametrize("order", [1, -1])
def test_truths_are_the_same_as_words_and_as_digits(order, features, fit, contents):
    trained, other = [table(["True", "false", None] * 100), table([1.0, 0.0, None] * 100)][::order]
    prepared = fit(trained, other, label="y", features=features)
    assert contents(prepared.valid) == contents(prepared.train)
    encoder = Encoder.load(prepared.folder)
    assert inputs(encoder, other) == inputs(encoder, other.to_pylist()) == inputs(encoder, trained)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y %H:%M", "%d/%m/%y"])
def test_a_whole_column_settles_the_order_of_its_dates(form, fit, save, monkeypatch):
    monkeypatch.setattr("serrate.data.sources.delimited.BLOCK_BYTES", 512)
    iso, slashed = table(list(map(str, DAYS))), table([day.strftime(form) for day in DAYS])
    encoder = fit(iso, label="y").encoder
    assert inputs(encoder, slashed) == inputs(encoder, iso)
    lines = [f"{cell},0\n" for cell in slashed["x"].to_pylist()]
    early, late = (
        save("x,y\n" + "".join(part), name)
        for part, name in [(lines[:30], "a.csv"), (lines[30:], "b.csv")]
    )
    dense = [
        row for arrays, *_ in Scan(encoder, [early, late]).arrays() for row in arrays.dense.tolist()
    ]
    assert dense == inputs(encoder, iso)[0]
    with pytest.raises(SerrateError, match=r"a.csv, line 2, column 'x': .*--date-format"):
        list(Scan(encoder, early).arrays())
