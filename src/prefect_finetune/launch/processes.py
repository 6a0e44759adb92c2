"""Starting long-lived child processes, and stopping them with all that they started."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import psutil


def start_child(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], output: IO[Any] | int | None = None
) -> "subprocess.Popen[bytes]":
    """Run a Python module that a terminal's Ctrl-C does not reach, and that ends if this process is killed."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "prefect_finetune.launch.watch_parent", module, *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )


def stop_trees(children: Sequence["subprocess.Popen[Any]"], grace: float) -> None:
    """SIGTERM the children, wait up to `grace` seconds, then SIGKILL them and their descendants.

    Descendants are listed by parentage, since torchrun and Prefect's workers start new process groups.
    """
    roots = []
    descendants = []
    for child in children:
        if child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                roots.append(psutil.Process(child.pid))
                descendants += roots[-1].children(recursive=True)
            child.terminate()
    _, survivors = psutil.wait_procs(roots, timeout=grace)
    for process in survivors:
        with suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
    for process in [*survivors, *descendants]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for child in children:
        child.wait()
