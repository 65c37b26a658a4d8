"""`make gpu-check`: run every check of the product on this machine's cards, and write one report.

It needs only Python to start, so that it can name what is missing. Each part runs in a process of
its own, since a fault on a card spoils its process, and is ended when its time is up.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
TESTS_SHARE = 0.75  # of the time; the benchmarks then have the cards to themselves
LINES = 150  # of one part's output in the report

CORE = "torch", "numpy", "numba", "safetensors", "rich"
TESTING = *CORE, "pytest", "hypothesis"
FILES = "duckdb", "pyarrow", "pydantic", "tomli_w", "typer", "filelock"
SERVING = "fastapi", "uvicorn", "prometheus_client"
PACKAGES = *TESTING, "triton", *FILES, *SERVING

FACTS = """
import torch
from serrate.kernels.devices import device_named
print("torch", torch.__version__, "CUDA", torch.version.cuda, "ROCm", torch.version.hip)
if device_named({device!r}).type == "cuda":
    print("NCCL", torch.distributed.is_nccl_available() and torch.cuda.nccl.version())
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        print(card.name, f"{{card.major}}.{{card.minor}}, {{card.total_memory / 1e9:.0f}} GB")
"""
VERSIONS = """
from importlib.metadata import packages_distributions, version
known = packages_distributions()
print(", ".join(f"{{p}} {{version(known[p][0])}}" for p in {packages} if p in known))
"""


class Part(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    needs: tuple[str, ...] = ()
    environment: dict[str, str] | None = None


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""


def tests(device):
    """The longest come first."""
    options = ["-m", "pytest", "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider", "-m"]
    interpreted = {"TRITON_INTERPRET": "1"} if device == "cpu" else {}

    def product(name, file, needs=()):
        return Part(name, [*options, "gpu", f"tests/gpu/{file}"], (*TESTING, *needs))

    def kernels(name, file):
        arguments = [*options, "triton" if interpreted else "gpu", f"tests/kernels/cuda/{file}"]
        return Part(name, arguments, (*TESTING, "triton"), interpreted)

    return [
        product("commands", "test_commands.py", FILES),
        kernels("kernels", "test_against_reference.py"),
        product("steps", "test_steps.py"),
        product("ranks", "test_ranks.py"),
        product("memory", "test_memory.py"),
        kernels("jagged operators", "test_jagged.py"),
        product("streams", "test_streams.py"),
        kernels("tables and row cache", "test_through_modules.py"),
    ]


def benchmarks(device):
    bench, needs = ["-m", "serrate", "bench"], (*CORE, "typer")
    tiny = ["--tables=2", "--rows=50", "--width=8", "--batch=4", "--rounds=1"] * (device == "cpu")
    return [
        Part("bench tables", [*bench, "tables", "--device", device, *tiny], needs),
        Part("bench ops", [*bench, "ops", "--device", device, "--small", "--rounds", "1"], needs),
    ]


def run(part, device, deadline):
    if missing := [package for package in part.needs if not find_spec(package)]:
        return Outcome(part.name, f"NOT RUN: it needs {', '.join(missing)}")
    if (started := time.monotonic()) >= deadline:
        return Outcome(part.name, "NOT RUN: the time was up")
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    own = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "SERRATE_DEVICE": device}
    with TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=ROOT,
            env=os.environ | own | (part.environment or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - started)
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "OUT OF TIME: run it again, as its kernels are now compiled"
        output.seek(0)
        outcome = Outcome(part.name, verdict, time.monotonic() - started, output.read())
    print(summary(outcome), flush=True)
    return outcome


def summary(outcome):
    return f"{outcome.name:<22}{outcome.seconds:4.0f} s  {outcome.verdict}"


def shortened(output):
    lines = [line for line in output.splitlines() if " PASSED " not in line]
    if len(lines) > LINES:
        lines[LINES // 2 : -LINES // 2] = [f"[{len(lines) - LINES} lines left out]"]
    return "\n".join(lines)


def check(device, seconds, report, side_by_side, alone):
    """Write the report, and say whether everything ran and passed."""
    start = time.monotonic()
    script = VERSIONS.format(packages=PACKAGES) + FACTS.format(device=device)
    outcomes = [run(Part("machine", ["-c", script], ("torch",)), device, start + seconds / 5)]
    if outcomes[0].verdict == "passed":  # With no card, every test would skip and so seem to pass.
        with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:
            deadline = start + seconds * TESTS_SHARE
            outcomes += pool.map(lambda part: run(part, device, deadline), side_by_side)
        outcomes += [run(part, device, start + seconds) for part in alone]
    missing = [package for package in PACKAGES if not find_spec(package)]
    head = [f"Serrate on {device}: Python {platform.python_version()}, {platform.platform()}"]
    head += [f"Missing: pip install {' '.join(missing)}"] * bool(missing)
    head += ["", *map(summary, outcomes)]
    bodies = [f"\n--- {each.name}\n{shortened(each.output)}" for each in outcomes if each.output]
    text = "\n".join([*head, *bodies, ""]).replace(str(ROOT), ".").replace(str(Path.home()), "~")
    report.write_text(text, encoding="utf-8")
    print("", *head, sep="\n")
    if outcomes[0].verdict != "passed":
        print(*outcomes[0].output.splitlines()[-1:])
    print(f"\nThe report is {report}.")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=570, help="the time for everything")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.txt"))
    given = parser.parse_args()
    parts = tests(given.device), benchmarks(given.device)
    sys.exit(0 if check(given.device, given.seconds, given.out, *parts) else 1)


if __name__ == "__main__":
    main()
