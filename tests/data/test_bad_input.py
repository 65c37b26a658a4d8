"""Each mistake gets one message that names its place, its cause and its fix."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.data import limits
from serrate.data.scan import Scan
from serrate.data.sources import delimited
from serrate.errors import SerrateError

HEAD = "item,price,y\n" + "".join(f"i{at % 5},{at}.5,{at % 2}\n" for at in range(300))
TAIL = "i1,2.5,0\ni2,3.5,1\n"
FAULTS = {
    "i1,2.5\n": r"line 302: the row has 2 cell\(s\), not 3",
    "i1,2.5,0,9\n": r"line 302: the row has 4 cell\(s\), not 3",
    "i1,#DIV/0!,0\n": r"line 302, column 'price': '#DIV/0!' is not a number",
    "i1,2.5,\n": r"line 302, column 'y': the label is missing",
    "Total,99.5,150\n": r"line 302, column 'y': the label is '150'",
    "item,price,y\n": r"line 302, column '\w+': .*('y'|'price')",
}


@pytest.mark.parametrize("row", FAULTS)
def test_a_bad_row_is_named_or_on_request_skipped(row, save, fit, contents, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    path = save(HEAD + row + TAIL)
    with pytest.raises(SerrateError, match=rf"log.csv, {FAULTS[row]}.*--skip-bad-rows"):
        fit(path, label="y")
    skipping = fit(path, label="y", skip_bad_rows=True)
    assert "Skipped 1 bad row(s), such as" in str(skipping.summary)
    assert contents(skipping.train) == contents(fit(save(HEAD + TAIL, "ok.csv"), label="y").train)


def test_a_bad_byte_is_named_by_its_line(save, fit, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    rows = HEAD + TAIL * 10_000
    with pytest.raises(SerrateError, match="line 20302: this is not UTF-8"):
        fit(save(rows.encode() + b"caf\xe9,1.5,0\n"), label="y")


def test_bad_json_and_parquet_rows_are_named(save, fit, tmp_path):
    lines = '{"x": 1.5, "y": 0}\n\n{"x": 2.5, "y": 1}\n{"x": 1,}\n'
    with pytest.raises(SerrateError, match=r"log.jsonl, line 4: this is not one JSON object"):
        fit(save(lines, "log.jsonl"), label="y")
    pq.write_table(pa.table({"x": [1.5, 2.5, 3.5], "y": [0, 1, None]}), tmp_path / "log.parquet")
    with pytest.raises(SerrateError, match=r"log.parquet, row 3, column 'y': the label is missing"):
        fit(tmp_path / "log.parquet", label="y")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", "", "is empty"),
        ("log.csv", "\n \n", "is empty"),
        ("log.jsonl", "", "is empty"),
        ("log.parquet", "", "empty, damaged or not Parquet"),
        ("log.csv", "item,y\n", "has no rows"),
        ("log.csv", "y\n0\n1\n", "no column to learn from"),
        ("log.csv", "x,y\n1,1\n2,1\n", "is '1' in every row"),
        ("log.csv", "x,x,y\n1,2,0\n2,3,1\n", "has 2 columns named 'x'"),
        ("log.csv", "item,yy\na,0\nb,1\n", "has no column 'y'. Did you mean 'yy'"),
        ("log.csv.gz", gzip.compress(HEAD.encode(), mtime=0)[:-200], "damaged or cut short"),
        ("log.xlsx", b"PK\x03\x04\x14\x00\x06\x00\x08\x00\xa4\xff\n", "save it as UTF-8 CSV"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_an_unusable_file_says_why_and_leaves_no_cache(name, content, message, save, fit, tmp_path):
    with pytest.raises(SerrateError, match=message):
        fit(save(content, name), label="y")
    assert not [path for path in tmp_path.glob(".cache/data/*") if path.is_dir()]


def test_a_path_that_holds_nothing_is_named(fit, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, message in (
        ("gone.csv", "no file"),
        ("*.tsv", "no file"),
        ("empty", "no data files"),
    ):
        with pytest.raises(SerrateError, match=message):
            fit(tmp_path / name, label="y")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"numeric": "price", "ignore": "price"}, "both --numeric and --ignore"),
        ({"numeric": "item"}, "line 2, column 'item': 'i0' is not a number"),
        ({"categorical": "itme"}, "Did you mean 'item'"),
        ({"positive": "maybe"}, "is never 'maybe'"),
        ({"features": {"item": {"role": "categorical", "scaling": "log"}}}, "sets scaling"),
        ({"features": {"item": {"hash": 9, "min_count": 2}}}, "is hashed"),
        ({"features": {"both": {"cross": ["item", "cost"]}}}, "no column 'cost'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message, save, fit):
    with pytest.raises(SerrateError, match=message):
        fit(save(HEAD), label="y", **settings)


def test_input_past_a_limit_is_refused(save, fit):
    wide = range(limits.MAX_COLUMNS + 1)
    too_much = {
        "limit is 10,000": ",".join(f"x{at}" for at in wide) + "\n" + ",".join(map(str, wide)),
        "line 302: the row is longer than the limit": HEAD + "x" * limits.MAX_LINE_BYTES + ",1,0\n",
        "line 1: the row is longer than the limit": "x" * 3 * limits.MAX_LINE_BYTES,
        "line 3, column 'tags': a list has 100,001 items": (
            "tags,y\na|b,0\n" + "a|" * limits.MAX_LIST_LENGTH + "a,1\n"
        ),
    }
    for message, content in too_much.items():
        with pytest.raises(SerrateError, match=message):
            fit(save(content), label="y")


def test_input_just_within_the_limits_is_read(save, fit, read):
    long = "x" * (limits.MAX_LINE_BYTES - 10)
    assert read(save(f"{HEAD}{long},1,0\n{TAIL}"))[0][300] == [long, "1", "0"]
    path = save("tags,y\na|b,0\n" + "a|" * (limits.MAX_LIST_LENGTH - 1) + "a,1\n")
    assert fit(path, label="y").encoder.sparse[0].mean_length == 1 + limits.MAX_LIST_LENGTH / 2


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (HEAD + "Total,45000,150\n\n", "line 302: this is a row of totals"),
        (HEAD.replace("\n", "\n,€,-\n", 1), "line 2: this is a row of units"),
    ],
    ids=["totals", "units"],
)
def test_totals_and_units_are_neither_scored_nor_learnt(text, fault, save, fit, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1000)
    encoder, path = fit(save(HEAD, "ok.csv"), label="y").encoder, save(text)
    for attempt in (lambda: list(Scan(encoder, path).arrays()), lambda: fit(path, label="price")):
        with pytest.raises(SerrateError, match=f"{fault}.*--skip-bad-rows"):
            attempt()
    assert len(fit(path, label="price", skip_bad_rows=True).train) == 300


def test_a_brand_called_total_and_a_first_row_of_gaps_are_data(save, read):
    rows = read(save(HEAD.replace("\n", "\n-,-,-\n", 1) + "Total,400.5,1\n"))[0]
    assert (rows[0], rows[-1]) == (["-", "-", "-"], ["Total", "400.5", "1"])


@pytest.mark.parametrize(
    "body",
    [
        "Shell,1\nBP,2\nTotal,3\n",
        "Shell,10\nBP,20\nEsso,5\nTotal,45\n",
        "Total,1\nBP,2\nEsso,4\nTotal,7\n",
    ],
    ids=["by chance", "above the sum", "met before"],
)
def test_a_short_file_may_end_in_a_brand_called_total(body, save, read):
    assert read(save(f"brand,litres\n{body}"))[0] == [line.split(",") for line in body.split()]


def test_totals_are_refused_in_a_file_of_one_block(save, read):
    with pytest.raises(SerrateError, match="line 5: this is a row of totals"):
        read(save("brand,litres\nShell,10\nBP,20\nEsso,5\nTotal,35\n"))
