"""Python loads this at start-up in the tests' child processes. It hands the command to a fork server if one fits.

The process stays as a proxy: it passes signals on, ends as the forked process does, and takes it along if killed.
"""

import json
import os
import signal
import socket
import sys
import threading
import time

_WATCHER = "prefect_finetune.launch.watch_parent"


def _server_for(words):
    if "PYTHONPROFILEIMPORTTIME" in os.environ or any(map(os.isatty, range(3))):
        return None
    if words[:2] in (["-m", "prefect_finetune.engine"], ["-m", "torch.distributed.run"]):
        return "engine" if os.environ.get("ACCELERATE_USE_CPU") else None
    if words[1:2] == [_WATCHER]:  # not a worker, whose children must be found behind it
        return "prefect" if words[3:4] == ["server"] else None
    program = words[1].partition(".")[0] if words[:1] == ["-m"] else "".join(words[:1]).rpartition("/")[2]
    return "prefect" if program in ("prefect", "prefect-finetune") else None


def _follow(parent, forked):
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(forked, signal.SIGTERM)


def _hand_over(address, words):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {"words": words, "environment": dict(os.environ), "pid": os.getpid(), "safe_path": sys.flags.safe_path}
    connection.sendall(f"{json.dumps(request)}\n".encode())
    answers = connection.makefile()
    forked = int(answers.readline())
    if words[1:2] == [_WATCHER]:  # the forked process has another parent
        threading.Thread(target=_follow, args=(os.getppid(), forked), daemon=True).start()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(forked, number))
    if (status := int(answers.readline() or 1)) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


_words = [word for word in sys.orig_argv[1:] if word not in ("-P", "-u")]
if (_folder := os.environ.get("FINETUNE_TEST_FORK_SERVERS")) and (_name := _server_for(_words)):
    _hand_over(f"{_folder}/{_name}", _words)
