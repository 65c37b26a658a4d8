from pathlib import Path

import pytest

from serrate.errors import SerrateError
from serrate.recipe import read_recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[training]\nepoch = 3", "training.epoch is not a known key. Did you mean 'epochs'?"),
        ("[traning]\nepochs = 3", "Did you mean 'training'?"),
        ("epochs = 3", "Did you mean 'epochs' under [training]?"),
        ("[data]\nlable = 'y'", "Did you mean 'label'?"),
        ("[features.age]\nbukets = 3", "features.age.bukets is not a known key. Did you mean 'buc"),
        ("[features.role]\nrol = 'list'", "Did you mean 'role'?"),
        ("[tables.user]\nwidht = 3", "Did you mean 'width'?"),
        ("[optimizer.table]\nlr = 1", "Did you mean 'tables'?"),
        ("[optimizer]\nlr = 1", "Choose from tables, dense."),
        ("[training]\nepochs = 0", "training.epochs is 0, but it should be greater than 0."),
        ("[training]\nepochs = true", "training.epochs is True, but it should be a valid integer"),
        ("[training]\naverage = nan", "training.average is nan"),
        ("model = 'dlrm'", "model is 'dlrm', but it should be a [section]."),
        ("[[hooks]]\nskip = 1", "hooks.0.name is missing."),
        ("[training\n", "is not TOML"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(SerrateError) as error:
        read_recipe(tmp_path / "recipe.toml")
    assert message in str(error.value)
    assert "recipe.toml" in str(error.value)


def test_flags_win_over_the_file_key_by_key():
    file = {"data": {"label": "a", "ignore": ["x"]}, "training": {"epochs": 5, "seed": 7}}
    flags = {"data": {"ignore": ["y"]}, "training": {"epochs": 2, "seed": None}}
    recipe = read_recipe(file, flags)
    assert (recipe.data.label, recipe.data.ignore) == (["a"], ["y"])
    assert (recipe.training.epochs, recipe.training.seed) == (2, 7)


def test_code_is_looked_for_beside_the_recipe_and_a_flags_in_the_working_folder(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(
        "[model]\nname = 'm.py:M'\n[[hooks]]\nname = 'h.py:H'\n[[hooks]]\nname = 'p.q:H'"
    )
    recipe = read_recipe(path)
    assert recipe.model.name == f"{tmp_path / 'm.py'}:M"
    assert [hook.name for hook in recipe.hooks] == [f"{tmp_path / 'h.py'}:H", "p.q:H"]
    assert read_recipe(path, {"model": {"name": "n.py:N"}}).model.name == f"{Path.cwd()}/n.py:N"


def test_the_projects_own_recipes_are_valid():
    root = Path(__file__).parents[1]
    paths = [*root.glob("recipes/*.toml"), *root.glob("examples/*.toml")]
    assert paths
    assert all(read_recipe(path).given() for path in paths)
