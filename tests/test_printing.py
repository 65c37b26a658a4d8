from serrate.printing import format_table


def test_columns_line_up_by_their_width_on_a_screen():
    rows = [["user", "1,200", ""], ["商品", "7", "hashed"]]
    assert format_table(["column", "rows", ""], rows, right=[1]).splitlines() == [
        "column   rows",
        "user    1,200",
        "商品        7  hashed",
    ]


def test_a_users_text_is_neither_styled_nor_cut(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    cells = ["[bold]a[/x] :smile: 12", "word " * 500 + "end"]
    assert format_table(["[/]"], [[cell] for cell in cells]).splitlines() == ["[/]", *cells]


def test_control_characters_are_quoted_and_an_empty_header_is_left_out():
    assert format_table(["", ""], [["a\n\x1b[2J", "b"]]) == r"'a\n\x1b[2J'  b"
