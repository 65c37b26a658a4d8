"""`python forking.py ARGUMENTS`: run that `serrate` command, then each that the pipe `ask` brings.

Those are processes of their own, forked from this one so that torch and the kernels load only once.
Each one's status goes to the pipe `answer`. If there is a file `doomed`, it is killed in training.
"""

import os
import signal
import sys
from pathlib import Path

import serrate.serving.exporting  # noqa: F401
from serrate.cli import build_app, main


def die_before_a_later_checkpoint(event, arguments):
    if event == "os.rename" and Path(arguments[1]).name.startswith("0003-step"):
        os.kill(os.getpid(), signal.SIGKILL)


build_app()(sys.argv[1:], standalone_mode=False)
while True:
    sys.argv[1:] = Path("ask").read_text().split()
    sys.stdout.flush()
    if not (child := os.fork()):
        if Path("doomed").exists():
            sys.addaudithook(die_before_a_later_checkpoint)
        status = 1
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
        finally:
            sys.stdout.flush()
            os._exit(status)
    Path("answer").write_text(f"{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256}\n")
