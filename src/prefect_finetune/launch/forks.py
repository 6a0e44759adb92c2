"""Starting engines as forks of one process that has done their imports, which take longer than many a job."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from prefect_finetune.launch.processes import stop_trees


class Fork:
    """A job's process, with what a launcher needs of `Popen`."""

    stdin = None

    def __init__(
        self, parent: "subprocess.Popen[bytes]", channel: socket.socket, job: Path, variables: Mapping[str, str]
    ) -> None:
        self.returncode: int | None = None
        self._parent = parent
        self._channel = channel
        (out, their_out), (errors, their_errors) = os.pipe(), os.pipe()
        self.stdout, self.stderr = (os.fdopen(each, errors="replace") for each in (out, errors))
        request = json.dumps({"job": str(job), "variables": dict(variables), "folder": str(Path.cwd())})
        with suppress(OSError):  # a parent that has died is found by `poll`
            socket.send_fds(channel, [b"."], [their_out, their_errors])
            channel.sendall(f"{request}\n".encode())
        os.close(their_out)
        os.close(their_errors)

    def _take_status(self, timeout: float | None) -> None:
        if self.returncode is not None or not select.select([self._channel], [], [], timeout)[0]:
            return
        status = b""
        with suppress(OSError):
            status = self._channel.recv(16)
        self.returncode = int(status) if status else self._parent.wait()

    def poll(self) -> int | None:
        self._take_status(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        self._take_status(timeout)
        return self.returncode


class ForkServer:
    """It serves one job at a time. A job that finds it busy starts as any process does."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self, variables: Mapping[str, str]) -> "tuple[subprocess.Popen[bytes], socket.socket]":
        if self._running and self._running[0].poll() is None:
            return self._running
        self._end()
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "prefect_finetune.engine"],
                env=variables,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._running = process, ours
        return self._running

    @contextmanager
    def fork(self, job: Path, variables: Mapping[str, str]) -> Iterator[Fork | None]:
        if not self._busy.acquire(blocking=False):
            yield None
            return
        try:
            fork = Fork(*self.start(variables), job, variables)
            try:
                yield fork
            finally:
                if fork.poll() is None:
                    self._end()
        finally:
            self._busy.release()

    def _end(self) -> None:
        if self._running:
            process, channel = self._running
            self._running = None
            stop_trees([process], grace=0)
            channel.close()

    def close(self) -> None:
        """Free its memory, unless a job is running. A later job starts it again."""
        if self._busy.acquire(blocking=False):
            self._end()
            self._busy.release()


fork_server: ContextVar[ForkServer | None] = ContextVar("fork_server", default=None)


@contextmanager
def forking_engines() -> Iterator[None]:
    """Within this, jobs of one process on the CPU are forked. Only Linux can safely fork a process that has torch."""
    if fork_server.get() or sys.platform != "linux":
        yield
        return
    server = ForkServer()
    token = fork_server.set(server)
    try:
        yield
    finally:
        fork_server.reset(token)
        server.close()
