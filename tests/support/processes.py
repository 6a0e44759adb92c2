"""Running the product as a person would, and servers that end with their fixture."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from prefect_finetune.launch.processes import stop_trees
from tests.support.environment import FORK_SERVERS

CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f]")


def _unused_ports():
    """Each worker has its own, below those that the kernel gives out, so none is taken before its server starts."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for port in itertools.count(12_000 + 500 * worker):
        with suppress(OSError):
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            yield port


_PORTS = _unused_ports()


def free_ports(count):
    return list(itertools.islice(_PORTS, count))


def wait_for(condition, what, seconds=240):
    """Poll until `condition` gives something, and return that. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A condition that asks a server takes the processor from what it waits for, so it is asked less often.
        time.sleep(min(1, max(0.1, 30 * (time.monotonic() - asked))))


def responds(url):
    try:
        return httpx.get(url, timeout=5, trust_env=False, verify=False).status_code < 500
    except httpx.HTTPError:
        return False


def environment(**changes):
    """This process's environment, changed. None removes a variable."""
    return {name: str(value) for name, value in (os.environ | changes).items() if value is not None}


@contextmanager
def running(command, log, grace=0, cwd=None, **changes):
    with log.open("a") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(**changes),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        stop_trees([process], grace)


@contextmanager
def fork_servers(folder):
    """Within this, child processes skip the seconds that importing torch or Prefect takes. See `warm`."""
    warm = Path(__file__).with_name("warm")
    with ExitStack() as stack:
        for name, settings in {"engine": {"HF_HUB_DISABLE_PROGRESS_BARS": 1}, "prefect": {}}.items():
            start = [sys.executable, warm / "fork_server.py", folder / name]
            stack.enter_context(running(start, folder / f"{name}.log", **settings))
            wait_for((folder / name).exists, "a fork server")
        path = os.pathsep.join(filter(None, [str(warm), os.environ.get("PYTHONPATH")]))
        yield {FORK_SERVERS: str(folder), "PYTHONPATH": path}


def process_tree(pid):
    """A process and its descendants, including those that a fork server runs for them."""
    found = set()
    with suppress(psutil.NoSuchProcess):
        found = {root := psutil.Process(pid), *root.children(recursive=True)}
    for process in list(found) if FORK_SERVERS in os.environ else ():
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            record = Path(os.environ[FORK_SERVERS], str(process.pid))
            if record.stat().st_mtime > process.create_time() - 2:  # or it is of an earlier process with that id
                found |= process_tree(int(record.read_text()))
    return found


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def params(values, flag="-p"):
    return [part for name, value in values.items() for part in (flag, f"{name}={value}")]


def command(*words, cwd=None, **changes):
    done = subprocess.run(
        list(map(str, words)), env=environment(**changes), cwd=cwd, capture_output=True, text=True, timeout=600
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def cli(*words, **options):
    return command("prefect-finetune", *words, **options)
