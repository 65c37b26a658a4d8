import pyarrow.csv
import pytest

from serrate.workflow import train
from serrate.workflow.click_log import generate_clicks


@pytest.fixture(scope="session")
def clicks():
    return generate_clicks(4000)[0]


@pytest.fixture(scope="session")
def files(clicks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicks")
    pyarrow.csv.write_csv(clicks[:3000], folder / "train.csv")
    pyarrow.csv.write_csv(clicks[3000:], folder / "test.csv")
    return folder


@pytest.fixture(scope="session")
def quick():
    """Make a recipe for a run of a few steps."""

    def recipe(**sections):
        training = {"epochs": 2, "batch_size": 256, **sections.pop("training", {})}
        data = {"label": "clicked", **sections.pop("data", {})}
        return {"data": data, "training": training, **sections}

    return recipe


@pytest.fixture(scope="session")
def run(files, quick):
    """A finished run, which no test may change."""
    train(files / "train.csv", files / "run", test=files / "test.csv", recipe=quick())
    return files / "run"


@pytest.fixture(scope="session")
def contents():
    """Every file under a folder, with its bytes."""
    return lambda folder: {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }
