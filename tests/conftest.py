import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, where threads that spin while they wait would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks all that torch and the tests have imported.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which may not be redistributed."""
    folder = os.environ.get("SERRATE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set SERRATE_DATA to the folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def command():
    """Run `serrate ...` in a real process."""

    def run(*arguments, **options):
        line = [sys.executable, "-m", "serrate", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=600, **options)

    return run


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep encoded data out of the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SERRATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
