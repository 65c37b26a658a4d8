"""A column's role is that of all its rows, whatever the first ones look like."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data import survey
from serrate.data.sources.source import HEAD_ROWS
from serrate.errors import SerrateError

RANDOM = np.random.default_rng(0)
EARLY, LATE = HEAD_ROWS + 1000, 1200
IDS = [str(value) for value in RANDOM.integers(0, 2000, EARLY + LATE)]
CODES = [str(value) for value in RANDOM.lognormal(15, 1, EARLY + LATE).astype(int) * 10]
PRICES = [f"{value:.2f}" for value in RANDOM.lognormal(3, 1, EARLY + LATE)]
CHECKED = [code + "X" * (at % 12 == 0) for at, code in enumerate(CODES[:LATE])]
VECTORS = [f"[{price}, 0.5]" for price in PRICES[:LATE]]
DAYS = [f"2026-03-{1 + at % 28:02}" for at in range(LATE)]


def lists(separator, form="{}"):
    return [form.format(separator.join(IDS[at : at + 1 + at % 4])) for at in range(LATE)]


def table(cells):
    return pa.table({"x": cells, "y": RANDOM.integers(0, 2, len(cells))})


CASES = {  # The first rows, the last ones, and the settings that a user would have had to give.
    "lists": (IDS, lists("|"), {"role": "list"}),
    "spaced lists": (IDS, lists(" "), {"role": "list", "separator": " "}),
    "printed lists": (CODES, lists(", ", "[{}]"), {"role": "list"}),
    "fractions": (IDS, PRICES[:20], {"role": "numeric"}),
    "codes": (CODES, CHECKED, {"role": "categorical"}),
    "versions": (["9.3", "10.1", "10.2"] * EARLY, ["10.1", "10.10"] * 5, {"role": "categorical"}),
    "dates": (["NA"] * EARLY, DAYS, {"role": "timestamp"}),
    "vectors": (["[]"] * EARLY, VECTORS, {"role": "vector", "width": 2}),
}  # fmt: skip


@pytest.mark.parametrize(
    ("case", "skip_bad_rows"), [*((case, False) for case in CASES), ("codes", True)]
)
def test_what_begins_late_is_read_as_if_its_role_had_been_given(case, skip_bad_rows, fit, contents):
    early, late, settings = CASES[case]
    data = table(early[:EARLY] + late)
    prepared = fit(data, label="y", skip_bad_rows=skip_bad_rows)
    assert prepared.encoder.inputs == {"x": settings["role"]}
    given = fit(data, label="y", features={"x": settings})
    if case != "dates":  # Parts of a timestamp that tell nothing are left out either way.
        assert contents(prepared.train) == contents(given.train)
    assert len(prepared.train) == len(data)


def test_a_later_file_may_hold_real_lists(save, tmp_path, fit):
    first = save("x,y\n" + "".join(f"{cell},{len(cell) % 2}\n" for cell in IDS))
    pq.write_table(table([[1, 2], [3]] * 20), tmp_path / "more.parquet")
    assert fit([first, tmp_path / "more.parquet"], label="y").encoder.inputs == {"x": "list"}


@pytest.mark.parametrize("cell", ["#DIV/0!", "3|4"])
def test_a_stray_cell_changes_no_role(cell, save, fit):
    path = save("x,y\n" + "".join(f"{p},{len(p) % 2}\n" for p in [*PRICES, cell]))
    with pytest.raises(SerrateError, match=rf"line {len(PRICES) + 2}, column 'x': .*not a number"):
        fit(path, label="y")


def test_data_that_keeps_its_form_is_read_once(fit, monkeypatch):
    monkeypatch.delattr(survey, "find_jobs")
    names = [f"St. {cell}" if at % 50 == 0 else f"town {cell}" for at, cell in enumerate(IDS)]
    fit(table(IDS).append_column("p", [PRICES]).append_column("town", [names]), label="y")


def test_the_first_rules_go_by_the_first_rows(fit):
    assert fit(table(IDS + lists("|")), label="y", rules=1).encoder.inputs == {"x": "categorical"}


def test_dates_are_settled_below_the_first_rows(fit):
    encoder = fit(
        table(["01/03/2026", "02/03/2026"] * (EARLY // 2) + ["25/03/2026"]), label="y"
    ).encoder
    assert encoder.schema.numbers[0].format == "%d/%m/%Y"


def test_a_side_tables_column_is_checked_too(fit, tmp_path):
    events = pa.table({"item": [at % 900 for at in range(EARLY)] + [*range(900, 1000)]})
    events = events.append_column("y", [RANDOM.integers(0, 2, len(events))])
    codes = CODES[:900] + [f"{code}X" for code in CODES[:100]]
    pq.write_table(pa.table({"item": range(1000), "x": codes}), tmp_path / "items.parquet")
    prepared = fit(events, label="y", item="item", items=str(tmp_path / "items.parquet"))
    assert {c.name: c.role for c in prepared.summary.columns}["x"] == "categorical"
