"""Python loads this at start-up. It takes from this package what Linux has and macOS lacks.

Libraries keep those things, since their builds for Linux cannot do without.
"""

import os
import platform
import sys
from pathlib import Path

for _name in ("sched_getaffinity", "sched_setaffinity", "pidfd_open", "posix_fallocate"):
    vars(os).pop(_name, None)
_libc_ver = platform.libc_ver


def _caller_is_ours():
    frame = sys._getframe(2)
    while frame and frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame and frame.f_globals["__name__"].startswith("prefect_finetune")


def _hide(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")) and _caller_is_ours():
        with Path(os.environ["HIDDEN_FILES"]).open("a") as log:
            print(arguments[0], file=log)
        raise FileNotFoundError(arguments[0])


platform.libc_ver = lambda *arguments: ("", "") if _caller_is_ours() else _libc_ver(*arguments)
sys.addaudithook(_hide)
