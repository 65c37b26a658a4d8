import subprocess
import sys

import serrate


def test_help_and_shapes_load_no_heavy_package():
    script = """
import sys, serrate.shapes, serrate.cli
serrate.cli.build_app()(["--help"], standalone_mode=False)
print(sorted({"torch", "numba", "numpy", "duckdb", "pyarrow", "pydantic"} & set(sys.modules)))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "predict" in printed
    assert printed.endswith("[]\n")


def test_every_listed_name_loads():
    assert [
        getattr(serrate, name).__name__.removeprefix("serrate.") for name in dir(serrate)
    ] == dir(serrate)
    assert not hasattr(serrate, "nothing")
