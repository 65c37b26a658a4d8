"""The `serrate` command. Each module here holds one command, as a function of the same name."""

import gc
import io
import os
import sys
import warnings
from importlib import import_module
from types import SimpleNamespace

import typer

from serrate.cores import follow_quota
from serrate.errors import FileError, SerrateError

COMMANDS = (
    "demo", "inspect", "train", "tune", "evaluate", "explain", "predict", "recommend",
    "similar", "export", "serve", "plan", "compile",
)  # fmt: skip
BENCHMARKS = ("tables", "ops", "train", "comms", "data", "serve")
_READ_FILES = set(COMMANDS) - {"plan", "compile"}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="From a raw click log to a trained, sharded, served recommendation model.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    bench = typer.Typer(help="Measure Serrate beside its peers.", no_args_is_help=True)
    for group, prefix, names in ((app, "", COMMANDS), (bench, "bench_", BENCHMARKS)):
        for name in names:
            module = import_module(f"serrate.cli.{prefix}{name}")
            group.command(name)(getattr(module, prefix + name))
    app.add_typer(bench, name="bench")
    return app


def _keep_arrow_from_pandas() -> None:
    """Arrow imports pandas, if it can, to ask whether a list is a Series. It tries only once."""
    import pyarrow

    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)

    sys.meta_path.insert(0, refusal := SimpleNamespace(find_spec=find_spec))
    pyarrow.array([0])
    sys.meta_path.remove(refusal)


def main() -> None:
    # Collecting among the objects that importing torch makes, then and at exit, takes 0.6 s.
    gc.set_threshold(200_000)
    follow_quota()
    if set(sys.argv[1:2]) <= _READ_FILES and sys.argv[2:] and "--help" not in sys.argv:
        _keep_arrow_from_pandas()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # A column's name may be beyond its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
        os.environ.setdefault("PYTHONIOENCODING", ":backslashreplace")  # for workers
    try:
        build_app()(prog_name="serrate")
    except SerrateError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {FileError.of(error)}")
    finally:
        if "triton" not in sys.modules:  # It would report its uncollected objects as leaks.
            gc.freeze()
