"""Keeping libraries' warnings, reports and bars out of the output. A variable that the user has set wins."""

import os
import sys
import warnings

_QUIET = {
    "PYTHONWARNINGS": "ignore",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "critical",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def hush(verbose: bool) -> None:
    """For this process and those that it starts. Call it before the libraries are imported."""
    if not (verbose or sys.warnoptions):
        warnings.simplefilter("ignore")
    quiet = {} if verbose else dict(_QUIET)
    if not sys.stderr.isatty():
        quiet |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    os.environ.update(quiet | dict(os.environ))
