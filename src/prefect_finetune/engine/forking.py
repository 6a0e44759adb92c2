"""The engine without a job: it does its imports once, and then forks for each job that comes on standard input."""

import gc
import json
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from prefect_finetune.kinds import REGISTRY
from prefect_finetune.spec.jobs import LAUNCHER_VARIABLE

_MODULES = ("check", "train", "evaluate", "predict")


def _import_all() -> None:
    gc.disable()
    with suppress(Exception):  # a job meets the same error, and can report it
        for name in _MODULES:
            import_module(f"prefect_finetune.engine.{name}")
        for parts in REGISTRY:
            parts.load_engine()
    gc.freeze()
    gc.enable()


def _become(wanted: dict[str, Any], streams: list[int]) -> None:
    """Take on what a process that was started for the job would have."""
    os.environ.clear()
    os.environ.update(wanted["variables"] | {LAUNCHER_VARIABLE: str(os.getppid())})
    os.chdir(wanted["folder"])
    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, number)
        os.close(stream)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    import_module("torch").set_num_threads(int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))


def _status_of(child: int, channel: socket.socket) -> int:
    """Wait for it. If the launcher goes first, so does this process, which the child then sees."""
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            return os.waitstatus_to_exitcode(status)
        if select.select([channel], [], [], 0.05)[0]:
            os._exit(0)


def next_job() -> Path:
    """Return a job's file, in a process that has been forked for it."""
    _import_all()
    channel = socket.socket(fileno=sys.stdin.fileno())
    while True:
        _, streams, _, _ = socket.recv_fds(channel, 1, 2)
        if not streams:
            os._exit(0)
        with channel.makefile() as lines:
            wanted = json.loads(lines.readline())
        child = os.fork()
        if not child:
            channel.detach()
            _become(wanted, streams)
            return Path(wanted["job"])
        for stream in streams:
            os.close(stream)
        channel.send(b"%d" % _status_of(child, channel))
