"""What each column is taken for, with no word from the user but the label."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from serrate.data.sources.source import HEAD_ROWS
from serrate.errors import SerrateError


def roles(prepared):
    return {column.name: column.role for column in prepared.summary.columns}


def test_roles_follow_from_names_and_values(fit):
    rng, size = np.random.default_rng(0), 4000
    shuffled = rng.permutation(900)
    slope, member = rng.integers(0, 500, (2, size))
    chance = 0.1 + 0.4 * slope / 500 + 0.4 * rng.integers(0, 2, 500)[member]
    columns = {
        "categorical": {
            "user_id": rng.integers(0, 300, size),
            "zip": rng.integers(10_000, 10_200, size),
            "f1": shuffled[rng.zipf(1.3, size) % 900],
            "f2": [f"{value:03d}" for value in rng.integers(0, 200, size)],
            "f3": member,
            "city": rng.choice(["New York", "Rio de Janeiro", "Oslo"], size),
            "flag": rng.random(size) < 0.5,
        },
        "numeric": {
            "age": rng.integers(18, 80, size),
            "f4": rng.normal(size=size),
            "f5": rng.geometric(0.2, size) - 1,
            "f6": slope,
        },
        "list": {
            "last_five": [",".join(map(str, ids)) for ids in rng.integers(0, 99, (size, 5))],
            "genres": rng.choice(["a|b", "b", "c|a|b"], size),
            "history": [
                " ".join(map(str, rng.integers(0, 99, n))) for n in rng.integers(1, 6, size)
            ],
        },
        "timestamp": {
            "ts": rng.integers(1_600_000_000, 1_700_000_000, size),
            "hour": rng.choice([14102100, 14102205, 14102323], size),
        },
        "left out": {
            "row": np.arange(size),
            "uuid": [f"{value:x}" for value in rng.integers(0, 2**62, size)],
            "version": ["v1"] * size,
            "nothing": [None] * size,
            "__index_level_0__": rng.permutation(10 * size)[:size],
        },
        "label": {"y": rng.random(size) < chance},
    }
    table = pa.table({name: values for kind in columns.values() for name, values in kind.items()})
    prepared = fit(table, label="y")
    assert roles(prepared) == {name: role for role, kind in columns.items() for name in kind}
    details = {column.name: column.detail for column in prepared.summary.columns}
    assert [details[name][:8] for name in columns["left out"]] == [
        "a row id", "a row id", "constant", "always e", "a data f"
    ]  # fmt: skip
    assert not prepared.summary.notes


def test_flags_override_what_is_inferred(log, fit):
    found = roles(fit(log, label="clicked", numeric="user_id", categorical="tags", ignore="price"))
    assert [found[name] for name in ("user_id", "tags", "price")] == [
        "numeric", "categorical", "left out"
    ]  # fmt: skip


def test_what_changes_below_the_first_rows_is_not_misread(save, fit, contents):
    early = "".join(f"{at % 50},,0\n" for at in range(HEAD_ROWS + 100))
    path = save("price,added,y\n" + early + "3.7,0.5,1\n3.7,1.5,1\n")
    prepared = fit(path, label="y", features={"price": {"scaling": "none"}})
    assert roles(prepared)["added"] == "numeric"
    dense, *_, labels, _, _ = contents(prepared.train)
    assert (dense[-1][1], labels[-1]) == (np.float32(3.7), [1])


@pytest.mark.parametrize(
    ("negative", "positive"),
    [(0, 1), (-1, 1), (False, True), ("no", "Yes"), ("0.0", "1.0"), (1, 2), ("<=50K", ">50K")],
)
def test_two_values_are_a_binary_label_and_the_positive_is_named(negative, positive, fit, contents):
    prepared = fit(pa.table({"x": list("aab"), "y": [negative, negative, positive]}), label="y")
    assert contents(prepared.train)[4] == [[0], [0], [1]]
    assert f"'{positive}' is positive".lower() in str(prepared.summary).lower()


@pytest.mark.parametrize(
    ("negative", "positive"),
    [("0", "click"), ("no", "si"), ("skipped", "yes"), ("nein", "ja"), ("NotPaid", "Paid")],
)
def test_a_denial_is_not_the_positive_however_rare(negative, positive, fit):
    table = pa.table({"x": list("aab"), "y": [positive, positive, negative]})
    assert fit(table, label="y").encoder.labels[0].positive == positive


def test_other_labels_need_a_positive_or_are_a_regression(fit, contents):
    table = pa.table({"x": list("aabb"), "pet": ["cat", "dog", "eel", "cat"], "n": [1, 2, 3.5, 9]})
    with pytest.raises(SerrateError, match=r"more than two values.*--positive"):
        fit(table, label="pet")
    prepared = fit(table, label=["pet", "n"], positive="cat")
    assert [label.kind for label in prepared.encoder.labels] == ["binary", "regression"]
    assert contents(prepared.train)[4] == [[1, 1], [0, 2], [0, 3.5], [1, 9]]


def test_a_column_that_gives_the_label_away_is_warned_of(log, fit):
    rows = [
        row | {"page": ["home", "thanks"][row["clicked"]], "paid": row["clicked"] * (at + 0.5)}
        for at, row in enumerate(log)
    ]
    notes = fit(rows, label="clicked").summary.notes
    assert [note.split()[2] for note in notes] == ["'page'", "'paid'"]
    assert all("gives the label 'clicked' away" in note for note in notes)


def test_two_spellings_of_a_word_are_kept_apart_and_warned_of(log, fit):
    [note] = fit([*log, log[0] | {"country": "FRANCE."}], label="clicked").summary.notes
    assert "'country' has both 'FRANCE.' and 'France'" in note


@pytest.mark.parametrize(
    ("file", "label", "rows", "numeric", "left_out"),
    [
        ("criteo/train.tsv", "c0", 7200, [f"c{at}" for at in range(1, 14)], []),
        ("avazu/train.csv.gz", "click", 9999, [], ["id", "hour"]),
        (
            "census-income/test.csv.gz",
            "c41",
            99762,
            ["c0", "c5", "c16", "c17", "c18", "c24", "c39"],
            [],
        ),
    ],
)
def test_public_data_needs_only_its_label(file, label, rows, numeric, left_out, real_data, fit):
    prepared = fit(real_data / file, label=label)
    assert len(prepared.train) == rows
    found = {name: role for name, role in roles(prepared).items() if role != "categorical"}
    expected = dict.fromkeys(numeric, "numeric") | dict.fromkeys(left_out, "left out")
    assert found == expected | {label: "label"}


def test_shares_and_durations_are_numbers_and_what_is_left_is_pointed_out(fit):
    random, words = np.random.default_rng(0), ["red", "hat", "for", "big", "men", "sale", "shoe"]
    rows = [
        {
            "off": f"{at % 4 * 100}%",
            "stay": str(timedelta(seconds=at % 7 * 30_000)),
            "clock": f"{at % 23}:{at % 60:02}",
            "query": " ".join(random.choice(words, 4)),
            "y": int(at % 100 == 0),
        }
        for at in range(1000)
    ]
    prepared = fit(rows, rows[:500], label="y")
    off, stay = prepared.encoder.schema.numbers
    assert (off.knots, stay.knots) == ([0, 1, 2, 3], [*range(0, 210_000, 30_000)])
    for note in ("looks like times", "looks like free text", "only 5.0 of the validation rows"):
        assert note in str(prepared.summary)


def test_free_text_that_is_left_out_is_not_said_to_be_read(fit):
    rows = [{"title": f"The film of {at}", "x": at / 7, "y": at % 2} for at in range(200)]
    prepared = fit(rows, label="y")
    assert roles(prepared)["title"] == "left out"
    assert "'title' is left out. It looks like free text; --text" in str(prepared.summary)


def test_what_only_resembles_dates_or_durations_is_not_read_as_such(fit):
    rows = [
        {
            **dict.fromkeys(["time_spent", "price_at_purchase", "salary"], 33_000.5 + 37 * at),
            "shelf_id": f"{at % 3}:1{at % 4}:00",
            "runtime": f"1:{at % 60:02}:00" if at % 20 else "55:10",
            "share": f"{at % 50}%" if at % 20 else "<1%",
            "y": at % 2,
        }
        for at in range(400)
    ]
    prepared = fit(rows, label="y")
    numeric = dict.fromkeys(["time_spent", "price_at_purchase", "salary"], "numeric")
    categorical = dict.fromkeys(["shelf_id", "runtime", "share"], "categorical")
    assert roles(prepared) == numeric | categorical | {"y": "label"}
    assert str(prepared.summary).count("some in another form") == 2
    assert "'salary' is read as" not in str(prepared.summary)
