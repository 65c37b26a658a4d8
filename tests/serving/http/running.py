"""A real server on loopback, and what it reports."""

import subprocess
import sys
import time
from contextlib import contextmanager

import httpx


@contextmanager
def serving(*arguments, **options):
    line = [sys.executable, "-m", "serrate", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + " "))
