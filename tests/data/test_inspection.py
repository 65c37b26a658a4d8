"""`serrate inspect`, and the recipe that it writes."""

import re
import subprocess
import sys
import tomllib

import numpy as np


def test_it_shows_the_dialect_roles_counts_and_memory(log, as_csv, save, cli):
    path = save("Clicks\n" + as_csv(log, delimiter=";"))
    printed, status = cli("inspect", path, "--label", "clicked")
    assert not status
    assert "separator ';', header, 1 line(s) skipped at the top" in printed
    assert "180 rows to train on, 20 to validate" in printed
    assert re.search(r"country +categorical +6\n", printed)
    assert re.search(r"Memory: \d+ table rows take [\d.]+ kB", printed)


def test_its_recipe_gives_the_same_encoder_and_is_never_overwritten(log, as_csv, save, cli, fit):
    path = save(as_csv([row | {'odd "name".1': row["item_id"], "same": 1} for row in log]))
    out = path.with_name("recipe.toml")
    assert not cli("inspect", path, "--label", "clicked", "--out", out)[1]
    recipe = tomllib.loads(out.read_text(encoding="utf-8"))
    spelled_out = fit(path, features=recipe["features"], **recipe["data"])
    np.testing.assert_equal(spelled_out.encoder.state(), fit(path, label="clicked").encoder.state())
    assert "may hold your edits" in cli("inspect", path, "--out", out)[1]


def test_a_bad_flag_is_named(save, cli):
    _, message = cli("inspect", save("a,b\n1,2\n"), "--encoding", "klingon")
    assert message.startswith("error: --encoding: 'klingon' is not an encoding")


def test_reading_data_needs_no_torch(log, as_csv, save):
    script = (
        "import sys; from serrate.data import DataSettings, prepare;"
        "prepare(sys.argv[1], data=DataSettings()); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, save(as_csv(log))], check=True, timeout=600)
