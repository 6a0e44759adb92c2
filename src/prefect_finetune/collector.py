"""Python's garbage collector, in a process whose objects are nearly all those of its imports."""

import atexit
import gc


def collect_rarely() -> None:
    """Collecting would go over those objects again and again, and once more at the exit, and find nothing."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
