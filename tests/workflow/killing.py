"""`python killing.py FOLDER STRIDE`: kill `serrate train` at every STRIDE-th moment, and resume it.

A moment is a step, an evaluated batch, or the instant before a change to the file system. Each
command is a process of its own, forked from this one so that torch is imported only once.
"""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from serrate import Hook
from serrate.cli import build_app

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir"}


class Tick(Hook):
    def on_step(self, task):
        sys.audit("tick", "training" if task.training else "evaluating")


def serrate(line):
    build_app()(line.split(), standalone_mode=False)


def train(name):
    os.environ["SERRATE_CACHE"] = f"{name}/cache"  # Each trial has to encode the data.
    serrate(f"train train.csv --recipe recipe.toml --out {name}/run --resume")


def watch(act):
    """Call `act(what)` at each moment."""

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in CHANGES or event == "tick":
            act(f"{event} {arguments[0]}")

    sys.addaudithook(audit)


def train_until_killed(name, moment):
    """What the process was about to do when it was killed, or None if it ran to its end."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        moments = itertools.count()

        def die(what):
            if next(moments) == moment:
                os.write(writer, what.encode())
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            watch(die)
            train(name)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writer)
    with open(reader) as pipe:
        what = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == (-signal.SIGKILL if what else 0), f"{name} ended with {status}"
    return what or None


def main(folder, stride):
    os.chdir(folder)
    train("unbroken")  # Here, so that the children inherit loaded kernels.
    kills = {}
    for moment in itertools.count(0, int(stride)):
        name = f"killed-{moment}"
        if not (what := train_until_killed(name, moment)):
            break
        # The first attempt to resume is killed too, unless it has little left to do.
        kills[name] = [what, train_until_killed(name, 5 + moment % 23)]
        train_until_killed(name, None)
    Path("kills.json").write_text(json.dumps(kills))


if __name__ == "__main__":
    main(*sys.argv[1:])
