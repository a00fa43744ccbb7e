"""Jobs for the tests of ``WorkerPool``. They import nothing slow."""

import os
import signal
import time


def add(channel, left, right):
    with channel.hold_machine():
        channel.report(total=left + right)


def raise_error(channel):
    channel.report(total=1)
    raise ValueError("bad input")


def crash(channel):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(channel, holds_machine):
    if holds_machine:
        channel.acquire_machine()
    time.sleep(600)
