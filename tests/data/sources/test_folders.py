"""Folders and globs: every row and column is read, or is named."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from serrate.data.scan import Scan
from serrate.data.settings import Reading
from serrate.data.sources import dialect, expand, fingerprint, open_sources
from serrate.errors import SerrateError


@pytest.fixture
def learnt(fit, contents):
    """The rows that a model would get, and the notes."""

    def run(source, **settings):
        prepared = fit(source, label="clicked", **settings)
        return contents(prepared.train), "\n".join(prepared.summary.notes)

    return run


def without(records, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in records]


@pytest.fixture
def partitioned(log, tmp_path):
    """A folder as Arrow partitions one, and its rows in the order of their files."""
    rows = [
        row | {"day": at // 100 + 9, "country": row["country"] if at % 7 else None}
        for at, row in enumerate(log)
    ]
    options = {"partitioning": ["day", "country"], "partitioning_flavor": "hive"}
    table, folder = pa.Table.from_pylist(rows), tmp_path / "parts"
    ds.write_dataset(table, folder, format="parquet", use_threads=False, **options)
    return folder, sorted(rows, key=lambda row: (row["day"], (row["country"] or "_").lower()))


def test_folder_names_are_columns_however_the_files_are_named(partitioned, learnt):
    folder, rows = partitioned
    assert list(folder.glob("day=9/country=C%C3%B4te*")) and list(folder.glob("*/*HIVE_DEFAULT*"))
    files = [file.path for file in expand(folder)]
    for source in (folder, f"{folder}/*", f"{folder}/**/*.parquet", files, folder.as_uri()):
        assert learnt(source) == learnt(rows)


def test_a_renamed_partition_is_other_data(partitioned):
    folder, _ = partitioned
    before = [fingerprint(folder, rules) for rules in (1, 2)]
    (folder / "day=10").rename(folder / "day=11")
    assert [fingerprint(folder, 1) == before[0], fingerprint(folder) == before[1]] == [True, False]


def test_a_label_may_name_the_folders_of_files_without_a_header(save, fit, contents, tmp_path):
    save("a,1.5\nb,2.5\n" * 2, "log/clicked=0/000000_0")
    save("a,3.5\nb,4.5\n", "log/clicked=1/000000_0")
    prepared = fit(tmp_path / "log", label="clicked")
    assert contents(prepared.train)[4] == [[0]] * 4 + [[1]] * 2
    assert (list(prepared.encoder.inputs), prepared.encoder.schema.headerless_width) == (
        ["c0", "c1"],
        2,
    )


@pytest.mark.parametrize("name", ["country", "price", "tags", "seen_at"])
@pytest.mark.parametrize("lacking", [0, 1])
def test_a_column_that_some_files_lack_is_missing_there(name, lacking, log, as_csv, save, learnt):
    halves = [log[:100], log[100:]]
    files = [
        save(as_csv(without(half, name) if at == lacking else half), f"{at}.csv")
        for at, half in enumerate(halves)
    ]
    halves[lacking] = [row | {name: None} for row in halves[lacking]]
    rows, notes = learnt(files)
    assert rows == learnt(save(as_csv(halves[0] + halves[1])))[0]
    assert f"{name!r} is absent from 100 row(s), first in {files[lacking]}" in notes


def test_a_column_that_begins_past_the_first_million_rows_gets_its_role(fit):
    early = pa.table({"item": np.arange(1_100_000) % 7, "y": np.arange(1_100_000) % 2})
    late = early[:100].append_column("price", [np.linspace(0.5, 9, 100)])
    assert fit([early, late], label="y").encoder.inputs["price"] == "numeric"


def test_scoring_does_without_such_columns_and_no_others(partitioned, log, as_csv, save, fit):
    encoder = fit(partitioned[0], label="clicked").encoder
    bare = without(log, "country")
    expected = encoder.encode_arrays([row | {"country": None, "day": None} for row in bare])
    scan = Scan(encoder, save(as_csv(bare)))
    [(scanned, _, _)] = scan.arrays()
    for arrays in (scanned, *map(encoder.encode_arrays, (bare, pa.Table.from_pylist(bare)))):
        np.testing.assert_equal(tuple(arrays), tuple(expected))
    assert "'country' is absent from 200 row(s)" in " ".join(scan.notes)

    spelled = [row | {"Country": "France"} for row in bare]
    french = encoder.encode_arrays([row | {"country": "France"} for row in bare])
    np.testing.assert_equal(encoder.encode_arrays(spelled).values, french.values)
    with pytest.raises(SerrateError, match="no column 'price'"):
        Scan(encoder, save(as_csv(without(log, "price"))))
    with pytest.raises(SerrateError, match="'price': the field is absent"):
        encoder.encode_arrays(without(log, "price"))


@pytest.fixture
def mixed(log, as_csv, save, tmp_path):
    """The log in five forms, beside what is no part of it."""
    folder = tmp_path / "log"
    save(as_csv(log[:40]), "log/1.csv")
    save("\n".join(map(json.dumps, log[40:80])), "log/2.json")
    save(as_csv(log[80:120], delimiter="\t"), "log/3.txt")
    pq.write_table(pa.Table.from_pylist(log[120:160]), folder / "4-part")
    save(as_csv(log[160:]), "elsewhere/5.csv")
    (folder / "5").symlink_to(tmp_path / "elsewhere")
    others = {
        "README.txt": "These are the clicks of January.\nAsk us, if in doubt.\n",
        "LICENSE": "MIT\n",
        "schema.json": json.dumps({"columns": list(log[0])}, indent=1),
        "version.json": '{"version": 1}',
        "1.csv.bak": as_csv(log[:40]),
        "_SUCCESS": "",
        ".1.csv.crc": "crc",
    }
    for name, content in others.items():
        save(content, f"log/{name}")
    save(as_csv(log), "log/_temporary/0.csv")
    for name, target in {"again": folder, "0.csv": folder / "1.csv", "gone": "nowhere"}.items():
        (folder / name).symlink_to(target)
    return folder, [*others, "_temporary", "again", "0.csv", "gone"]


def test_a_folder_is_read_whole_and_the_rest_is_named(mixed, log, as_csv, save, fit, learnt):
    folder, others = mixed
    rows, notes = learnt(folder)
    assert rows == learnt(log)[0]
    scan = Scan(fit(log, label="clicked").encoder, folder)
    assert sum(len(arrays.dense) for arrays, _, _ in scan.arrays()) == len(log)
    for name in others:
        assert str(folder / name) in notes and str(folder / name) in " ".join(scan.notes)


def test_the_first_rules_read_what_they_did_and_say_so(mixed, partitioned, log, learnt, fit):
    folder, rows = partitioned
    found, notes = learnt(folder, rules=1)
    assert found == learnt(without(rows, "day", "country"), rules=1)[0]
    assert "'country'" in notes
    found, notes = learnt(mixed[0], rules=1)
    assert found == learnt(log[:40] * 2, rules=1)[0]
    assert all(str(mixed[0] / name) in notes for name in ("2.json", "3.txt", "4-part", "5"))
    assert "country" not in fit([log, without(log, "country")], rules=1).encoder.inputs


def test_empty_parts_are_passed_over(log, as_csv, save, learnt, tmp_path):
    contents = {
        "0.csv": "",
        "1.csv": "old,names\n",
        "2.csv.gz": gzip.compress(b""),
        "3.jsonl": "\n",
    }
    empty = [save(content, f"log/{name}") for name, content in contents.items()]
    empty += [save("", "log/4.parquet"), tmp_path / "log/5.parquet"]
    pq.write_table(pa.table({}), empty[-1])
    whole = save(as_csv(log), "log/6.csv")
    for source in (tmp_path / "log", f"{tmp_path}/log/*", [*empty, whole]):
        rows, notes = learnt(source)
        assert rows == learnt(whole)[0]
        assert all(str(path) in notes for path in empty)


def test_damaged_data_in_a_folder_is_an_error_whatever_its_suffix(mixed, save, fit):
    save('{"clicked": 1}\n{"clicked"', "log/6.json")
    with pytest.raises(SerrateError, match=r"6\.json, line 2"):
        fit(mixed[0], label="clicked")


@pytest.mark.parametrize("header", ["item;price;y\n", ""])
def test_files_like_the_first_are_not_sniffed_but_read_as_if(header, save, monkeypatch):
    bodies = ["a;1;0\nb;2;1\n", "a;1,5;0\nb;2;1\n", '"a;b";1.5;0\nc;2;1\n', "a;1;0\n"]
    files = [save(header + body, f"{at}.csv") for at, body in enumerate(bodies)]
    odd = [save(header + '"a\\"b";1;0\nc;2;1\n', "odd.csv"), save("x\ty\na\t1\nb\t0\n", "tab.csv")]

    def dialects(paths):
        return [part.reader._dialect for part in open_sources(paths, Reading())]

    assert dialects([*files, *odd]) == [dialects(path)[0] for path in (*files, *odd)]
    asked, ask = [], dialect._ask_duckdb
    monkeypatch.setattr(dialect, "_ask_duckdb", lambda *a, **k: asked.append(a) or ask(*a, **k))
    dialects(files[0])
    for_one = len(asked)
    dialects(files)
    assert len(asked) == 2 * for_one


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 3:0.5 7:1\n0 2:1\n-1\n", "libsvm format"),
        ("# made by a tool\n2 qid:1 1:0.5 2:1e-3 # one\n0 qid:1 1:1 2:0\n", "libsvm format"),
        ("1 0:3:1 1:7:0.5\n0 0:2:1 1:9:1\n", "libffm format"),
        (gzip.compress(b"x,y\na,1\n"), r"gzip.*Add \.gz"),
        (pa.compress(b"x,y\na,1\n", "zstd", asbytes=True), "zstd"),
        (b"ARROW1\0\0", "Feather"),
    ],
    ids=range(6),
)
def test_another_format_is_named(content, message, save, fit):
    with pytest.raises(SerrateError, match=message):
        fit(save(content), label="y")


@pytest.mark.parametrize("label", ["clicked", []])
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_of_items_is_not_more_data(label, order, log, as_csv, save, fit):
    files = [save(as_csv(log)), save("item_id,brand,weight\n1,a,2\n2,b,3\n", "items.csv")]
    with pytest.raises(SerrateError, match=r"items\.csv.*--items"):
        fit(files[::order], label=label)


def test_small_files_are_parsed_together_yet_a_bad_cell_is_placed(
    log, as_csv, save, fit, learnt, tmp_path
):
    plain = [row | {"country": "France"} if at % 40 < 20 else row for at, row in enumerate(log)]
    for at in range(0, len(log), 10):
        save(as_csv(plain[at : at + 10]), f"log/{at}.csv")
    assert learnt(tmp_path / "log")[0] == learnt(plain)[0]
    save(as_csv([plain[50], plain[51] | {"price": "?!"}, *plain[51:60]]), "log/50.csv")
    with pytest.raises(SerrateError, match=r"50\.csv, line 3, column 'price'"):
        fit(tmp_path / "log", label="clicked", numeric="price")
    rows, notes = learnt(tmp_path / "log", numeric="price", skip_bad_rows=True)
    assert rows == learnt(plain, numeric="price")[0]
    assert "Skipped 1 bad row(s)" in notes and "50.csv, line 3" in notes


def test_a_column_of_the_validation_data_alone_is_named(log, fit):
    notes = fit(without(log, "price"), log, label="clicked").summary.notes
    assert "Passed over the column 'price': only the validation data has it." in notes
