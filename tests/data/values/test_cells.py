"""What a cell means, alone and in a column."""

import math
import re
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serrate.data.values.cells import (
    PLAIN,
    BadCell,
    Notation,
    items_of,
    moment_of,
    number_of,
    respell,
)
from serrate.data.values.columns import BadCells, as_cells, as_moments, as_numbers

NOON = datetime(2024, 3, 25, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "number"),
    {
        " -12.5 ": -12.5,
        "1e3": 1000,
        "1,234.5": 1234.5,
        "1.234,5": 1234.5,
        "1 234 567": 1234567,
        "0,25": 0.25,
        "$3": 3,
        "1.234,50 €": 1234.5,
        "\u22124": -4,
        "(3.5)": -3.5,
        "3.5-": -3.5,
        "\uff14\uff0e\uff15": 4.5,
        "12,5 %": 0.125,
        "1:02:03.5": 3723.5,
        "2 days 00:00:07": 172_807,
        "-1 day, 23:59:00": -60,
        "TRUE": 1,
        "N/A": math.nan,
        "?": math.nan,
    }.items(),
)
def test_numbers_are_read_as_people_write_them(text, number):
    np.testing.assert_equal([number_of(text), *as_numbers(pa.array([text]), PLAIN)], [number] * 2)


@pytest.mark.parametrize(
    "text", ["1,234", "1,234 €", "1_000", "12 kg", "%", "7:30", "1.2.3", "0x10", ".", "$"]
)
def test_what_is_not_surely_a_number_is_refused(text):
    with pytest.raises(BadCells) as bad:
        as_numbers(pa.array(["1", text, None, text]), PLAIN)
    assert bad.value.positions.tolist() == [1, 3]


@settings(max_examples=300)
@given(st.floats(-1e30, 1e30), st.sampled_from(["{!r}", "{:.3f}", "{:e}", "{:.0f}", "{:.25f}"]))
def test_a_column_of_numbers_equals_pythons_float(number, form):
    text = form.format(number)
    found = [*as_numbers(pa.array([text]), PLAIN)]
    found += [*as_numbers(pa.array([text.replace(".", ",")]), Notation.of(",", None))]
    assert found == pytest.approx([float(text)] * 2, rel=1e-15, abs=0)


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-25 12:00:00",
        "2024-03-25T17:30:00+05:30",
        "2024-03-25 12:00:00 UTC",
        "2024/03/25 12:00",
        "25.03.2024 12:00",
        "25 Mar 2024 12:00",
        *(str(int(NOON) * 1000**power) for power in range(4)),
    ],
)
def test_moments_are_seconds_in_utc(text):
    assert [moment_of(text), *as_moments(pa.array([text]), None)] == [NOON, NOON]


@settings(max_examples=300)
@given(st.lists(st.text("0123456789 -./:", max_size=10), min_size=1, max_size=8))
def test_a_column_of_short_texts_equals_its_cells_one_by_one(texts):
    expected, refused = [], []
    for at, text in enumerate(texts):
        try:
            expected.append(number_of(text))
        except BadCell:
            refused.append(at)
    if refused:
        with pytest.raises(BadCells) as bad:
            as_numbers(pa.array(texts), PLAIN)
        assert bad.value.positions.tolist() == refused
    column = pa.array(["99999999", *(text for at, text in enumerate(texts) if at not in refused)])
    np.testing.assert_equal(as_numbers(column, PLAIN), [99999999, *expected])


def test_a_date_in_doubt_is_refused():
    with pytest.raises(BadCell, match="--date-format"):
        moment_of("01/02/2024")


@pytest.mark.parametrize("text", ["a|7", '["a", 7]', "['a', '7']", "['a' '7']", ["a", 7]])
def test_lists_are_read_as_programs_print_them(text):
    assert items_of(text, "|") == ["a", "7"]


def key(text):
    return int(as_cells(pa.array([text], pa.string())).keys()[0])


def expected_key(text):
    text = re.sub(r"^(-?[0-9]+)(\.0+|,0)$", r"\1", text.strip(" \u00a0"))
    word = 0xCBF29CE484222325
    for byte in (text.lower() if text.lower() in ("true", "false") else text).encode():
        word = (word ^ byte) * 0x100000001B3 % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        word = (word ^ word >> shift) * factor % 2**64
    return word ^ word >> 31 if text else 0


def test_keys_never_change():
    for text in ("a", "007", "68fd1e64", "10000169349117863715", "Côte d'Ivoire", "true"):
        assert key(text) == expected_key(text)
    assert key("") == key(" ") == key(None) == 0


PIECES = st.sampled_from([*"0017.,- \u00a0éa", "TRUE", "False", "1e+16"])


@settings(max_examples=200)
@given(st.lists(st.lists(PIECES, max_size=10).map("".join), max_size=70))
def test_a_key_does_not_depend_on_the_texts_around_it(texts):
    keys, in_doubt = as_cells(pa.array(texts, pa.string())).keys_and_doubt()
    assert keys.tolist() == list(map(expected_key, texts))
    assert in_doubt or all(expected_key(respell(text)) == expected_key(text) for text in texts)


def test_a_value_has_one_key_however_a_file_spells_it():
    assert key("7") == key(" 7\u00a0") == key("7.0") == key("7.00") == key("7,0")
    assert key("true") == key("TRUE")
    distinct = ["7", "007", "70", "7,000", "7.5", "7.50", "v7.0", "v7", "a", "A"]
    assert len(set(map(key, distinct))) == len(distinct)


@pytest.mark.parametrize(
    "numbers", [[], [None], [0, 7, None, 10, -10, 999], [-(2**63), 2**63 - 1, -1], [-5, 3]]
)
def test_integers_are_spelled_as_python_spells_them(numbers):
    texts = as_cells(pa.array(numbers, pa.int64())).to_arrow().to_pylist()
    assert texts == [None if number is None else str(number) for number in numbers]
