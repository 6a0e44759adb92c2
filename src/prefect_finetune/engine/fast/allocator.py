"""glibc gives large freed blocks back to the system, and each step would then fault the same pages in again."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_MMAP_THRESHOLD, 2**28):
            mallopt(_MMAP_THRESHOLD, 2**25)  # the most that older versions take
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
