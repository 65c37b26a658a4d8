"""Rows and line numbers, against Python's own CSV reader, wherever the blocks are cut."""

import csv
import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from serrate.data.sources import delimited
from serrate.data.sources.plain_text import split_plain
from serrate.data.sources.textfiles import Block, count_lines
from serrate.errors import SerrateError

STRICT = {"separator": ",", "header": True, "quote": '"', "skip_lines": 0}


@pytest.mark.parametrize("block_bytes", [7, 64, 1 << 22])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_rows_and_their_lines_equal_pythons_reader(block_bytes, end, save, read, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    cells = ["a", "", "é€", "x,y", 'say ""hi""', f"two{end}lines", "0" * 70, "7", '5" disk']
    rows = [["k", cells[at % 9], cells[at * at % 7]] for at in range(60)]
    quoted = [[f'"{c}"' if c in cells[3:6] else c for c in row] for row in rows]
    text = f"a,b,c{end}" + "".join(",".join(row) + end for row in quoted)
    oracle = csv.reader(io.StringIO(text, newline=""))
    _, *expected = found = [(row, oracle.line_num) for row in oracle]
    rows, lines = read(save(text), **STRICT)
    assert rows == [[cell or None for cell in row] for row, _ in expected]
    assert lines == [last + 1 for _, last in found[:-1]]


@settings(max_examples=300)
@given(st.lists(st.lists(st.text("ab \r", max_size=40), min_size=2, max_size=4), min_size=1))
@example([["a", "b", "c\r"], ["", "b", ""]])
@example([["a", "b"], ["a", "b", "c", "d"]])
def test_the_plain_splitter_agrees_with_split_or_declines(rows):
    data = "".join(",".join(row) + "\n" for row in rows).encode()
    expected = [line.decode().split(",") for line in data.splitlines()]
    assert count_lines(data) == len(expected)
    columns = split_plain(Block(1, len(expected), bytearray(data)), 3, ",")
    plain = len(expected) == len(rows) and all(len(r) == 3 and "".join(r).strip() for r in expected)
    assert (columns is not None) == plain
    if plain:
        found = zip(
            *(column.to_arrow().fill_null("").to_pylist() for column in columns), strict=True
        )
        assert list(map(list, found)) == expected


def test_a_stray_quote_in_a_tsv_never_merges_rows(save, read):
    path = save('id\ttitle\ty\n1\t"Big\t0\n2\tplain\t1\n3\tSmall"\t0\n4\tlast\t1\n', "log.tsv")
    with pytest.raises(SerrateError, match=r"line 2, column 'title'.*--quote ''"):
        read(path)
    assert [row[1] for row in read(path, quote="")[0]] == ['"Big', "plain", 'Small"', "last"]


@pytest.mark.parametrize("cell", ['1,"open,0', '1,a,"open'])
def test_a_quote_that_is_never_closed_is_an_error_even_when_skipping(cell, save, read):
    path = save("a,b,c\n" + "1,x,0\n" * 300 + f"{cell}\n" + "2,y,1\n" * 5)
    with pytest.raises(SerrateError, match=r"line 302.*--quote ''"):
        read(path, skip_bad_rows=True)


def test_an_apostrophe_or_a_hash_is_plain_text(save, read):
    rows = [["'tis", "1"], ["#1 hit", "2"], ["rock 'n'", "3"]]
    assert read(save("title,n\n" + "".join(",".join(row) + "\n" for row in rows)))[0] == rows
