import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from serrate.cli.options import TrustCode
from serrate.errors import SerrateError
from serrate.processor import PORTABLE, portable_settings


def compile(
    runs: Annotated[
        list[Path] | None, typer.Argument(help="Runs or exports to serve.", metavar="[RUN]...")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Compile kernels ahead, as for an image: those that serve each RUN, or the defaults' own."""
    import subprocess

    runs = runs or []
    if levels := portable_settings():  # Numba compiles for one processor in a process.
        line = [sys.executable, "-m", "serrate", "compile", *["--trust-code"] * trust_code]
        for level in levels:
            print(f"For {level['NUMBA_CPU_NAME']}:", flush=True)
            environment = {**os.environ, **level, PORTABLE: "0"}
            if subprocess.call([*line, "--", *runs], env=environment):
                raise SerrateError("not all kernels were compiled. The message above says why.")
        return
    from serrate.workflow.compiling import compile_ahead

    for part in compile_ahead(runs, trust_code):
        print(f"Compiling for {part}", flush=True)
