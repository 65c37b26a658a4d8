"""However people save a log, it gives the result of the clean file, or an error that says why."""

import csv
import gzip
import json
import re
import unicodedata
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data import Encoder
from serrate.data.scan import Scan
from serrate.errors import SerrateError


def changed(log, column, change):
    return [{**row, column: row[column] and change(row[column])} for row in log]


def dated(log, form):
    return changed(log, "seen_at", lambda text: datetime.fromisoformat(text).strftime(form))


def european(price):
    return f"{price:,.2f}".translate(str.maketrans(",.", ".,"))


def unix(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


FORMS = {
    "semicolons": lambda log, text: text(log, delimiter=";"),
    "tabs": lambda log, text: text(log, delimiter="\t"),
    "pipes": lambda log, text: text(log, delimiter="|"),
    "all quoted": lambda log, text: text(log, quoting=csv.QUOTE_ALL),
    "backslash escapes": lambda log, text: text(log, doublequote=False, escapechar="\\", quoting=1),
    "byte-order mark": lambda log, text: "\ufeff" + text(log),
    "CRLF": lambda log, text: text(log, lineterminator="\r\n"),
    "CR": lambda log, text: text(log, lineterminator="\r"),
    "mixed line ends": lambda log, text: text(log).replace("\n", "\r\n", 50),
    "no last line end": lambda log, text: text(log).rstrip(),
    "blank rows": lambda log, text: text(log).replace("\n", "\n\n  \n,,,,,,\n", 3) + "\n\n",
    "title": lambda log, text: "Clicks, January\n\n" + text(log),
    "padded title": lambda log, text: "Clicks;;;;;;\n;;;;;;\n" + text(log, delimiter=";"),
    "comments above": lambda log, text: "# Exported: 2024-05-01\n# By: ads\n" + text(log),
    "Excel's separator line": lambda log, text: "sep=;\n" + text(log, delimiter=";"),
    "separator at line ends": lambda log, text: text(log, lineterminator=",\n"),
    "spaces around cells": lambda log, text: text(
        [{f" {k} ": f" {'' if v is None else v} " for k, v in row.items()} for row in log]
    ),
    "space before quotes": lambda log, text: text(log, delimiter="\t", quoting=1).replace(
        "\t", ", "
    ),
    "header in capitals": lambda log, text: text(
        [{k.upper(): v for k, v in r.items()} for r in log]
    ),
    "header in words": lambda log, text: text(log).replace("user_id,item_id", "User ID,Item ID"),
    "columns reversed": lambda log, text: text([dict(reversed(row.items())) for row in log]),
    "extra columns": lambda log, text: text(
        [{"": at, **row, "note": "x"} for at, row in enumerate(log)]
    ),
    "decimal commas": lambda log, text: text(
        changed(log, "price", lambda price: str(price).replace(".", ",")), delimiter=";"
    ),
    "thousands points": lambda log, text: text(changed(log, "price", european), delimiter=";"),
    "thousands commas": lambda log, text: text(changed(log, "price", "${:,.2f}".format)),
    "exponents": lambda log, text: text(changed(log, "price", "{:.8E}".format)),
    "NA": lambda log, text: text([{**row, "price": row["price"] or "NA"} for row in log]),
    "ids with a point": lambda log, text: text(changed(log, "user_id", float)),
    "ids with a comma": lambda log, text: text(
        changed(log, "user_id", "{},0".format), delimiter=";"
    ),
    "labels as words": lambda log, text: text(
        [{**row, "clicked": ["FALSE", "TRUE"][row["clicked"]]} for row in log]
    ),
    "accents apart": lambda log, text: unicodedata.normalize("NFD", text(log)),
    "typeset": lambda log, text: text(
        changed(log, "country", lambda name: name.replace(" ", "\u00a0").replace("'", "\u2019"))
    ),
    "day counts": lambda log, text: text(
        changed(log, "seen_at", lambda t: f"{25569 + unix(t) / 86400:.10f}")
    ),
    "Python lists": lambda log, text: text(changed(log, "tags", lambda tags: tags.split("|"))),
    "dates with a zone": lambda log, text: text(dated(log, "%Y-%m-%dT%H:%M:%SZ")),
    "day first": lambda log, text: text(dated(log, "%d/%m/%Y %H:%M:%S")),
    "short year, day first": lambda log, text: text(dated(log, "%d.%m.%y %H:%M:%S")),
    "month first": lambda log, text: text(dated(log, "%m/%d/%Y %I:%M:%S %p")),
    "Unix milliseconds": lambda log, text: text(changed(log, "seen_at", lambda t: 1000 * unix(t))),
}


@pytest.mark.parametrize("form", FORMS)
def test_training_data_gives_the_result_of_the_clean_file(form, log, as_csv, save, fit, contents):
    clean = fit(save(as_csv(log), "clean.csv"), label="clicked")
    other = fit(save(FORMS[form](log, as_csv)), label="clicked")
    assert len(clean.train) == len(log)
    assert contents(other.train) == contents(clean.train)


@pytest.mark.parametrize("form", [form for form in FORMS if not form.endswith(" first")])
def test_later_data_gives_the_result_of_the_clean_file(form, log, as_csv, save, fit, contents):
    clean = fit(save(as_csv(log), "clean.csv"), label="clicked")
    other = fit(save(as_csv(log), "clean.csv"), save(FORMS[form](log, as_csv)), label="clicked")
    assert contents(other.valid) == contents(clean.train)


def test_every_format_gives_the_same_rows(log, as_csv, save, fit, contents, tmp_path):
    text = as_csv(log).encode()
    typed = [
        {
            **row,
            "tags": re.findall(r"\w+", row["tags"]),
            "seen_at": datetime.fromisoformat(row["seen_at"]),
        }
        for row in log
    ]
    lines = "".join(json.dumps(row, default=str) + "\n" for row in typed)
    table = pa.Table.from_pylist(typed)
    pq.write_table(table, tmp_path / "log.parquet", row_group_size=30)
    sources = [
        save(gzip.compress(text), "LOG.CSV.GZ"),
        save(pa.compress(text, "zstd", asbytes=True), "log.csv.zst"),
        save(lines, "log.jsonl"),
        save(lines, "events.log"),
        save(gzip.compress(lines.encode()), "log.jsonl.gz"),
        tmp_path / "log.parquet",
        table,
        table.to_pandas(),
        pandas.DataFrame(log).astype({"country": "category"}),
        polars.DataFrame(typed),
        polars.DataFrame(log).cast({"country": polars.Categorical}),
        log,
    ]
    clean = contents(fit(save(text), label="clicked").train)
    for at, source in enumerate(sources):
        assert contents(fit(source, label="clicked").train) == clean, at


def test_folders_and_globs_join_files_in_natural_order(log, as_csv, save, fit, contents, tmp_path):
    reordered = [dict(reversed(row.items())) for row in log[120:]]
    files = [
        save(as_csv(log[:50]), "days/day_1.csv"),
        save(as_csv(log[50:120], delimiter="\t"), "days/day_2.tsv"),
        save(as_csv(reordered, delimiter=";"), "days/day_10.csv"),
    ]
    save("", "days/_SUCCESS")
    clean = contents(fit(save(as_csv(log)), label="clicked").train)
    for source in (files, tmp_path / "days", f"{tmp_path}/days/day_*"):
        assert contents(fit(source, label="clicked").train) == clean


def test_a_name_with_brackets_or_quotes_is_just_a_name(save, read):
    save("a,b\nwrong,1\n", "d1.csv")
    assert read(save("a,b\nright,1\n", "d[1].csv"))[0] == [["right", "1"]]
    odd = save("""a'); DROP TABLE x; --,b\nright,1\n""", "it's; k=v/日本 (2).csv")
    assert read(odd)[0] == [["right", "1"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_then_read(encoding, log, as_csv, save, fit, contents):
    path = save(as_csv(log).encode(encoding), "other.csv")
    with pytest.raises(SerrateError, match=r"other.csv, line \d+: this is not UTF-8.*--encoding"):
        fit(path, label="clicked")
    clean = fit(save(as_csv(log)), label="clicked")
    assert contents(fit(path, label="clicked", encoding=encoding).train) == contents(clean.train)


def test_dates_that_may_be_day_or_month_first_need_the_option(save, fit):
    path = save("day,y\n" + "01/02/2024,0\n03/02/2024,1\n" * 5)
    with pytest.raises(SerrateError, match=r"day first or month first.*--date-format"):
        fit(path, label="y")
    for form, days_apart in (("%d/%m/%Y", 2), ("%m/%d/%Y", 60)):
        prepared = fit(path, label="y", date_format=form, features={"day": {"scaling": "quantile"}})
        first, second = prepared.encoder.schema.numbers[0].knots
        assert second - first == days_apart


@pytest.mark.parametrize(
    ("separator", "cell", "mark"), [("\t", "1,250", "."), (";", "1.250", ","), ("\t", "1.250", ",")]
)
def test_a_mark_that_may_be_decimal_or_thousands_needs_the_option(separator, cell, mark, save, fit):
    path = save(f"views{separator}y\n" + f"12{separator}0\n{cell}{separator}1\n" * 5)
    with pytest.raises(SerrateError, match=r"line 3, column 'views'.*thousands.*--decimal"):
        fit(path, label="y", numeric="views")
    number = fit(path, label="y", numeric="views", decimal=mark).encoder.schema.numbers[0]
    assert number.knots == [12, 1250]


def test_a_version_does_not_settle_the_points_of_another_column(save, fit):
    path = save("views;version;y\n" + "12;14.1;0\n1.250;15.2;1\n" * 5)
    with pytest.raises(SerrateError, match=r"column 'views'.*thousands.*--decimal"):
        fit(path, label="y", numeric="views")


def test_the_decimal_option_leaves_typed_numbers_alone(save, fit):
    table = pa.table({"price": [Decimal("1.250"), Decimal("12.000")] * 5, "y": [0, 1] * 5})
    lines = save('{"price": 1.125, "y": 0}\n{"price": 12, "y": 1}\n' * 5, "log.jsonl")
    for source, low in ((table, 1.25), (lines, 1.125)):
        assert fit(source, label="y", decimal=",").encoder.schema.numbers[0].knots == [low, 12]


def test_odd_types_mean_the_same_in_columns_records_and_text(fit):
    table = pa.table(
        {
            "shop_id": pa.array([0, 8, None] * 4).cast(pa.decimal128(38, 10)),
            "slot": [time(7, 30), time(9), None] * 4,
            "dwell": [timedelta(seconds=1.5), timedelta(hours=1), None] * 4,
            "mobile": [True, False, None] * 4,
            "y": [0, 1] * 6,
        }
    )
    encoder = fit(table, label="y").encoder
    plain = {"shop_id": 0, "slot": "07:30:00", "dwell": 1.5, "mobile": "true"}
    rows = [plain, dict.fromkeys(plain)]
    for same in (table.take([0, 2]), table.take([0, 2]).to_pylist()):
        for ours, expected in zip(*map(encoder.encode_arrays, (same, rows)), strict=True):
            assert ours is expected or ours.tolist() == expected.tolist()
    missing = encoder.encode_arrays([dict.fromkeys(plain, pandas.NA)])
    assert set(missing.values) == {1}


def test_json_keys_that_start_late_are_read(save, fit):
    early = [{"user": at % 3, "pad": "x" * 50_000, "y": at % 2} for at in range(100)]
    late = [{"user": 1, "tags": ["a", "b"], "geo": {"zip": 1}, "y": 1}] * 4
    path = save("".join(json.dumps(row) + "\n" for row in early + late), "log.jsonl")
    assert fit(path, label="y").encoder.tables[-1].features == ("tags",)


def test_a_list_may_be_text_in_one_file_and_a_list_in_another(save, fit, contents):
    text, table = save("tags,y\n" + "a|b,0\nc,1\n" * 2), pa.table({"tags": [["a", "b"]], "y": [0]})
    assert contents(fit([text, table], label="y").train)[2] == [2, 1, 2, 1, 2]


def test_a_headerless_file_keeps_its_first_row_and_loses_its_title(save, read):
    rows = [["0", "NA", "ab"], ["1", "5", "cd"], ["0", "7", "ab"], ["1", "9", "ef"]]
    text = "".join("\t".join(row) + "\n" for row in rows)
    for title in ("", "Day one\n", "Day one\t\t\n\t\t\n", "# made: today\n"):
        assert read(save(title + text, "log.tsv"))[0] == rows


def test_a_headerless_file_is_scored_with_or_without_its_label(save, fit, contents):
    rows = [[str(at % 2), f"{at}.5", "abc"[at % 3]] for at in range(30)]
    prepared = fit(save("".join(",".join(row) + "\n" for row in rows)), label="c0")
    for spell in (lambda row: row, lambda row: row[1:], lambda row: [*row, ""]):
        path = save("".join(",".join(spell(row)) + "\n" for row in rows), "new.csv")
        [(arrays, _, _)] = Scan(prepared.encoder, path).arrays()
        assert [arrays.dense.tolist(), arrays.values.tolist()] == contents(prepared.train)[:2]
    with pytest.raises(
        SerrateError, match="has 5 columns and no header, but the training data had 3"
    ):
        Scan(prepared.encoder, save("1,1,1,1,1\n6,7,8,9,0\n", "wide.csv"))
    with pytest.raises(SerrateError, match=r"seems to have one.*--no-header"):
        Scan(prepared.encoder, save("price,letter\n1.5,a\n", "named.csv"))


@pytest.mark.parametrize("separator", ["::", " ", "\x01", "\t", ";"])
def test_the_commas_of_lists_are_not_taken_for_the_separator(separator, save, read):
    rows = [[f"u{at}", "1,2,3,4" if separator in "\t;" else "5", "0"] for at in range(5)]
    assert read(save("".join(separator.join(row) + "\n" for row in rows)))[0] == rows


def test_a_separator_that_cannot_be_found_is_asked_for(save, read):
    path = save("ann lee::1193::5\nbo::661::3\ncy::914\n", "ratings.dat")
    with pytest.raises(SerrateError, match="--separator"):
        read(path)
    assert read(path, separator="::", header=False, skip_bad_rows=True)[0][1] == ["bo", "661", "3"]


@pytest.mark.parametrize("top", ["Clicks,by,day\nuser,x,y\n", "10,2021,y\n"])
def test_the_label_marks_a_header_that_does_not_look_like_one(top, save, fit):
    assert len(fit(save(top + "a,1.5,0\nb,2.5,1\n" * 5), label="y").train) == 10


def test_lines_that_split_evenly_at_commas_and_at_pipes_need_the_option(save, fit):
    path = save("a|b|c,u1,0\nb|c|d,u2,1\n" * 5)
    with pytest.raises(SerrateError, match=r"at both ',' and '\|'.*--separator"):
        fit(path, label=["c2"])
    assert set(fit(path, label=["c2"], separator=",").encoder.keys) == {"c0", "c1"}


def test_spreadsheet_day_counts_are_dates_under_a_name_that_says_so(log, fit):
    days = changed(log, "seen_at", lambda text: 25569 + unix(text) / 86400)
    assert fit(days, label="clicked").encoder.inputs["seen_at"] == "timestamp"
    unnamed = fit([{"x": row["seen_at"], "y": row["clicked"]} for row in days], label="y")
    assert "'x' is read as numeric, but looks like a spreadsheet's dates" in str(unnamed.summary)


@pytest.mark.parametrize("features", [{}, {"name": {"hash": 1000}}])
def test_records_and_columns_respell_alike_but_an_older_encoder_does_not(features, fit):
    usual = ["Côte d'Ivoire", "New York", "10000000000000000", "12345678901234567168"]
    other = ["Co\u0302te d\u2019Ivoire", "New\u00a0York", "1e+16", "1.2345678901234567e+19"]
    encoder = fit(pa.table({"name": usual * 2, "y": [0, 1] * 4}), None, features, label="y").encoder
    record, arrays = encoder.state()
    del record["respelled"]
    older = Encoder.from_state(record, arrays)
    expected = older.encode_arrays(pa.table({"name": usual})).values
    assert len(set(expected) - {0}) == 4
    for name, row in zip(other, expected, strict=True):
        for rows in ([{"name": name}], pa.table({"name": [name]})):
            assert encoder.encode_arrays(rows).values == [row] != older.encode_arrays(rows).values
    floats = pa.table({"name": [1e16, 1.2345678901234567e19]})
    assert encoder.encode_arrays(floats).values.tolist() == expected[2:].tolist()


@pytest.mark.parametrize("title", ["", "Clicks of May\n"])
def test_long_lists_do_not_hide_the_separator_of_a_headerless_file(title, save, read):
    rows = [[f"u{at}", "|".join("abcdefghi"[: 9 - at % 7]), "0"] for at in range(40)]
    assert read(save(title + "".join(",".join(row) + "\n" for row in rows)))[0] == rows


@pytest.mark.parametrize(
    ("separator", "row"),
    [
        ("|", lambda at: [f"Smith{at}, J", f"{at}", "0"]),
        (";", lambda at: ["u" + ";x" * (at % 2), f"{at},5", "0"]),
        (",", lambda at: [f"u{at}", f"m{at}", "unknown" if at == 7 else f"{1950 + at}"]),
    ],
    ids=["quoted commas", "decimal commas", "a year first"],
)
def test_a_headerless_file_is_read_whole(separator, row, save, read):
    rows = list(map(row, range(40)))
    quoted = [[f'"{c}"' if separator in c or " " in c else c for c in cells] for cells in rows]
    assert read(save("".join(separator.join(cells) + "\n" for cells in quoted)))[0] == rows


def test_a_ragged_row_does_not_turn_a_headerless_file_to_its_commas(save, read):
    text = "".join(f"u{at}\ta,b\t0" + "\tz" * (at == 9) + "\n" for at in range(40))
    with pytest.raises(SerrateError, match="line 10"):
        read(save(text))
