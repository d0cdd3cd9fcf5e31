"""Watching the processes that a test leaves."""

import time
from pathlib import Path

import psutil


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def daemons():
    return [pid for path in Path().glob("daemon-*") if psutil.pid_exists(pid := int(path.name.split("-")[1]))]
