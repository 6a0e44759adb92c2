"""Giving each CPU rank its own cores, on one socket where the numbers allow."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

Place = tuple[int, int]
"""A socket, and a core on it."""


def topology() -> dict[int, Place]:
    """The processors that this process may use. Empty where the system does not say."""
    places = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        folder, places[cpu] = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology"), (0, cpu)
        with suppress(OSError, ValueError):
            places[cpu] = int((folder / "physical_package_id").read_text()), int((folder / "core_id").read_text())
    return places


def share_cores(places: dict[int, Place], ranks: int) -> tuple[list[list[int]], int]:
    """Each rank's processors, or none if there are too few to bind; and the threads that a rank should run."""
    siblings = defaultdict(list)
    for cpu, place in sorted(places.items()):
        siblings[place].append(cpu)
    cores = [siblings[place] for place in sorted(siblings)]
    # Matrix products gain nothing from a core's second thread, but a small virtual machine reports one core.
    if len(cores) < max(ranks, 2):
        cores = [[cpu] for core in cores for cpu in core]
    if not (each := len(cores) // ranks):
        return [], 1 if places else max(1, (psutil.cpu_count(logical=False) or 1) // ranks)
    starts = (rank * len(cores) // ranks for rank in range(ranks))
    return [[cpu for core in cores[start : start + each] for cpu in core] for start in starts], each
